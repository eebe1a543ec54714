"""What PyTorch's profiler offers only under private names."""

import torch


def config_with_stacks() -> object:
    """An `experimental_config`. Without it, events have no stacks to export."""
    return torch._C._profiler._ExperimentalConfig(verbose=True)


class Profile(torch.profiler.profile):
    """Lets a subclass decide what becomes of an error in `on_trace_ready`."""

    def _handler_failed(self, error: Exception) -> None:
        raise error

    def _trace_ready(self) -> None:
        try:
            super()._trace_ready()
        except Exception as error:
            self._handler_failed(error)
