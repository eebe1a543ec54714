from foothill._graph.backend import npugraph_ex as _frontend
from foothill._graph.extras import readable_cache

cache_compile = _frontend.cache_compile
