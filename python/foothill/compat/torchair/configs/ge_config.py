from foothill._graph.option_groups import GeOptions as _GEConfig
