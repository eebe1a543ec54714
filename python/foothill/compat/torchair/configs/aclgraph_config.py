from foothill._graph.option_groups import AclGraphOptions as _AclGraphConfig
