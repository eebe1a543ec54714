"""Users' own patterns, on Inductor's pattern matcher."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Graph, GraphModule

from foothill._torch import release
from foothill._torch.inductor import Match, PatternExpr, PatternMatcherPass, fwd_only
from foothill._torchair.logger import logger


def is_on_one_stream(match: Match, operator_name: str = "a pattern") -> bool:
    """Nodes without a label are on the default stream, which counts as one."""
    streams = {n.meta.get("stream_label") for n in match.nodes if n.op == "call_function"}
    if len(streams) > 1:
        logger.debug("Not fusing %s: it crosses the streams %s", operator_name, streams)
    return len(streams) <= 1


class PatternPassManager:
    def __init__(self) -> None:
        self.pass_dict = PatternMatcherPass(pass_name="torchair_generic_pattern_pass")

    def register_pattern(
        self,
        search_fn: Any,
        replace_fn: Any,
        example_inputs: Iterable[Any],
        trace_fn: Any = fwd_only,
        extra_check: Callable[[Match], bool] = lambda match: True,
        search_fn_pattern: PatternExpr | None = None,
        scalar_workaround: dict[str, float | int] | None = None,
        skip_duplicates: bool = False,
    ) -> None:
        """Replaces what `search_fn` computes on one stream, if `extra_check` agrees.

        With a `search_fn_pattern`, `search_fn` only names the arguments.
        """
        release.register_replacement(
            search_fn,
            replace_fn,
            list(example_inputs),
            trace_fn,
            self.pass_dict,
            extra_check=lambda match: is_on_one_stream(match) and extra_check(match),
            scalar_workaround=scalar_workaround,
            search_fn_pattern=search_fn_pattern,
            skip_duplicates=skip_duplicates,
        )

    def apply_pass(self, fx_graph: Graph | GraphModule) -> None:
        self.pass_dict.apply(fx_graph)


_MANAGER = PatternPassManager()
register_replacement = _MANAGER.register_pattern


def pattern_manager() -> PatternPassManager:
    """The one whose patterns every compilation applies."""
    return _MANAGER
