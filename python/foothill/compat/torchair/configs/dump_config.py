from foothill._torchair.configs.option_groups import DumpOptions as _DataDumpConfig
