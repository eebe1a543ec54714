from foothill._torchair.configs.option_groups import GeOptions as _GEConfig
