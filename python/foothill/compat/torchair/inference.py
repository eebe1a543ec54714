from foothill._torchair.backend import torchair as _frontend
from foothill._torchair.gears import set_dim_gears
from foothill._torchair.graph_engine import readable_cache

cache_compile = _frontend.cache_compile
