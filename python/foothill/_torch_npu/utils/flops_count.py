"""Counts the floating-point operations of matmuls, convolutions and attention on an npu."""

from foothill._pickles.upstream_paths import defined_in
from foothill._torch.flop_counter import CountingMode


@defined_in("torch_npu.utils.flops_count")
class FlopsCounter:
    """Counts on the thread that starts it."""

    def __init__(self) -> None:
        self._counting: CountingMode | None = None

    def start(self) -> None:
        if self._counting is None:
            self._counting = CountingMode().__enter__()

    def stop(self) -> None:
        """Also clears the counts."""
        if self._counting is not None:
            self._counting.__exit__(None, None, None)
            self._counting = None

    def pause(self) -> None:
        if self._counting is not None:
            self._counting.is_paused = True

    def resume(self) -> None:
        if self._counting is not None:
            self._counting.is_paused = False

    def get_flops(self) -> list[int]:
        """The count without what ran during pauses, and the count with it."""
        counting = self._counting
        return [0, 0] if counting is None else [counting.recorded, counting.traversed]
