from foothill._torchair.configs.option_groups import (
    ExportExperimentalOptions as _ExperimentalConfig,
)
from foothill._torchair.configs.option_groups import ExportOptions as _ExportConfig
