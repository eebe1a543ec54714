from foothill._graph.scopes import deterministic, limit_core_num
