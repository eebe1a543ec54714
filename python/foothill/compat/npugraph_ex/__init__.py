"""Upstream's names for the graph compiler, with flat options."""

from foothill import _startup

_startup.require(__name__)

from . import configs, core, inference, patterns, scope
from .configs.compiler_config import CompilerConfig
from .core.utils import logger
from .npu_fx_compiler import compile_fx, get_compiler, get_npu_backend
from .patterns.pattern_pass_manager import register_replacement
