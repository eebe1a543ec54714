from . import pattern_pass_manager
