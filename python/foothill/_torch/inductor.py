"""Inductor's pattern matcher, whose types torchair hands to its users."""

from torch._inductor.pattern_matcher import Match, PatternExpr, PatternMatcherPass, fwd_only

__all__ = ["Match", "PatternExpr", "PatternMatcherPass", "fwd_only"]
