from foothill._graph.config import process_options as _process_kwargs_options
from foothill._graph.options import SavedOption as _NpuGraphExConfig
