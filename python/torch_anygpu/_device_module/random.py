"""The devices' default generators. Seeding them starts no GPU."""

from collections.abc import Iterable

import torch

from .devices import Device, all_indices, index_of


def _generator(device: Device = None) -> torch.Generator:
    generator: torch.Generator = torch.ops.anygpu.default_generator(index_of(device))
    return generator


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for index in range(torch.ops.anygpu.max_devices()):
        _generator(index).manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in all_indices()]


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    # torch.load(map_location="anygpu") moves a saved state along with everything else.
    _generator(device).set_state(new_state.cpu())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
