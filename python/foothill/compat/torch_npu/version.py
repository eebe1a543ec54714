from foothill._build import TORCH_RELEASE

__version__: str = TORCH_RELEASE
