"""`triton.backends.ascend.runtime`. As upstream's does, its import replaces `triton.autotune`."""

from typing import Any

import triton
from triton.runtime import autotuner


def autotune(
    configs: list[Any],
    key: Any,
    *args: Any,
    auto_prof_dir: str | None = None,
    hints: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Takes the configs that are given. Nothing is profiled, so `auto_prof_dir` stays empty."""
    if not configs or hints:
        raise NotImplementedError(
            "autotune: generating configs, from hints or for an empty list, is not implemented"
        )
    return autotuner.autotune(configs, key, *args, **kwargs)


triton.autotune = autotune
