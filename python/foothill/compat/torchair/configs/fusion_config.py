from foothill._torchair.configs.option_groups import FusionOptions as _FusionConfig
