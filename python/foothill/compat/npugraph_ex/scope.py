from foothill._torchair.scope import deterministic, limit_core_num
