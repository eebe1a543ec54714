"""Notices what would go wrong with upstream's flat buffers, which Foothill does not need.

Upstream moves the parameters that have gradients, and those gradients, into buffers at an
optimiser's first use. From then on it reads and writes only the buffers.
"""

from collections.abc import Iterable

from torch import Tensor, UntypedStorage

Fault = tuple[str, str]  # A reason and a remedy.


class Buffers:
    def __init__(self) -> None:
        # For each parameter, its storage and its gradient's. Upstream too keeps them alive.
        self._held: dict[Tensor, tuple[UntypedStorage, UntypedStorage]] = {}

    def __bool__(self) -> bool:
        return bool(self._held)

    def fill(self, params: Iterable[Tensor]) -> None:
        self._held = {p: (p.untyped_storage(), p.grad.untyped_storage()) for p in params}  # type: ignore[union-attr]

    def use(self, trained: list[Tensor]) -> Fault | None:
        """Takes the parameters that have gradients now, and holds those from here on."""
        before = self._held
        self.fill(trained)
        if not before:
            if all(p.is_contiguous() and p.grad.is_contiguous() for p in trained):  # type: ignore[union-attr]
                return None
            return (
                "upstream refuses a parameter or a gradient that is not contiguous",
                "Keep the model in the contiguous memory format.",
            )
        for param, (data, grad) in before.items():
            if param not in self._held or self._held[param][1] is not grad:
                return (
                    "a gradient was replaced or set to None, and upstream reads only the one "
                    "that it saw first",
                    "Clear gradients with this optimiser's zero_grad(), and write them in place.",
                )
            if self._held[param][0] is not data:
                return (
                    "a parameter's data was replaced, and upstream updates only the old data",
                    "Write parameters in place, or make a new optimiser.",
                )
        if len(self._held) > len(before):
            return (
                "a parameter got its first gradient after the optimiser's first use, and upstream "
                "fails at it or never updates it",
                "Give every parameter a gradient before the first step.",
            )
        return None
