"""What Triton loads as its `npu` backend: the modules `compiler` and `driver`.

Every `import triton` runs these, and Dynamo imports Triton. So they import little, and change
nothing until a kernel is compiled for an npu or one of Ascend's names is asked for.
"""

from foothill._triton import names

names.install()
