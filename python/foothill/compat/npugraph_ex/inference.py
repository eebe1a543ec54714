from foothill._torchair.backend import npugraph_ex as _frontend
from foothill._torchair.graph_engine import readable_cache

cache_compile = _frontend.cache_compile
