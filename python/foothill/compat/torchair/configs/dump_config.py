from foothill._graph.option_groups import DumpOptions as _DataDumpConfig
