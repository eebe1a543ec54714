from foothill._graph.backend import torchair as _frontend
from foothill._graph.extras import readable_cache
from foothill._graph.gears import set_dim_gears

cache_compile = _frontend.cache_compile
