"""What `import torch` calls, through the `torch.backends` entry point."""


def autoload() -> None:
    from foothill import _npu

    _npu.register()
