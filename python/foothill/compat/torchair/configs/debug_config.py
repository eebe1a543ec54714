from foothill._torchair.configs.option_groups import AclGraphDebugOptions as _AclGraphDebugConfig
from foothill._torchair.configs.option_groups import DataDumpOptions as _DataDump
from foothill._torchair.configs.option_groups import DebugOptions as _DebugConfig
from foothill._torchair.configs.option_groups import GraphDumpOptions as _Dump
from foothill._torchair.configs.option_groups import SummaryOptions as _FxSummary
