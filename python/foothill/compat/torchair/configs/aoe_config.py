from foothill._graph.option_groups import AoeOptions as _AoeConfig
