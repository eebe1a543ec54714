from foothill._support.aliases import lazy_names

__getattr__ = lazy_names("npugraph_ex.scope", "deterministic", "limit_core_num")
