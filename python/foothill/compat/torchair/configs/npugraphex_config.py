from foothill._torchair.configs.compiler_config import process_options as _process_kwargs_options
from foothill._torchair.configs.options import SavedOption as _NpuGraphExConfig
