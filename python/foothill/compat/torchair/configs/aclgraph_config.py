from foothill._torchair.configs.option_groups import AclGraphOptions as _AclGraphConfig
