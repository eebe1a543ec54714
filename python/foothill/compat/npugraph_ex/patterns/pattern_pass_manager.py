from foothill._graph.patterns import PatternPassManager as _PatternPassManager
from foothill._graph.patterns import is_on_one_stream as _check_pattern_stream
from foothill._graph.patterns import pattern_manager as _pattern_manager
from foothill._graph.patterns import register_replacement
