from foothill._torchair.configs.option_groups import AoeOptions as _AoeConfig
