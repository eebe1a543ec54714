from foothill._torchair.passes.patterns import PatternPassManager as _PatternPassManager
from foothill._torchair.passes.patterns import is_on_one_stream as _check_pattern_stream
from foothill._torchair.passes.patterns import pattern_manager as _pattern_manager
from foothill._torchair.passes.patterns import register_replacement
