from foothill._graph.config import FlatConfig as CompilerConfig
from foothill._graph.config import process_options as _process_kwargs_options
