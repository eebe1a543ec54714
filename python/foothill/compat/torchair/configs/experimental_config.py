from foothill._torchair.configs.option_groups import (
    AclGraphExperimentalOptions as _AclGraphExperimentalConfig,
)
from foothill._torchair.configs.option_groups import ExperimentalOptions as _ExperimentalConfig
