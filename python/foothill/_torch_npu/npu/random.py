"""Each device's default random number generator."""

from collections.abc import Iterable

import torch

from foothill import _C
from foothill._torch_npu.npu.utils import Device, _get_device_index, device_count

__all__ = [
    "default_generators",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

default_generators = tuple(_C.default_generator(index) for index in range(device_count()))


def _generator(device: Device = None) -> torch.Generator:
    return default_generators[_get_device_index(device)]


def get_rng_state(device: Device = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "npu") -> None:
    _generator(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in default_generators:
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def _get_rng_state_offset(device: Device = "npu") -> int:
    return _generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: Device = "npu") -> None:
    _generator(device).set_offset(offset)
