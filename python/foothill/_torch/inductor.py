"""Inductor's pattern matcher, whose types torchair hands to its users."""

from typing import Any

from torch._inductor import pattern_matcher
from torch._inductor.pattern_matcher import Match, PatternExpr, PatternMatcherPass, fwd_only

__all__ = ["Match", "PatternExpr", "PatternMatcherPass", "fwd_only", "register_replacement"]


def register_replacement(*args: Any, **options: Any) -> None:
    """Our graphs are not decomposed as Inductor's are, so neither are the patterns."""
    options["get_decomp_fn"] = dict
    pattern_matcher.register_replacement(*args, **options)
