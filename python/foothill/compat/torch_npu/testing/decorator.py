from foothill._torch_npu.testing.decorator import Dtypes, Formats, instantiate_tests
