"""Which devices there are, and which one is current."""

from dataclasses import dataclass, field
from uuid import UUID

import torch

from torch_anygpu._choice import translated

Device = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    driver: str
    is_software: bool
    is_integrated: bool
    total_memory: int
    max_tensor_bytes: int
    multi_processor_count: int
    warp_size: int
    max_threads_per_block: int
    shared_memory_per_block: int
    uuid: str = field(kw_only=True)
    # Scripts compare CUDA's compute capability with 8.0 to learn whether there is bfloat16.
    major: int = 8
    minor: int = 0

    @property
    def gcnArchName(self) -> str:
        """As on CUDA. Where "cuda" stands for anygpu, Inductor reads it even to compile for the CPU."""
        return self.name


def index_of(which: Device) -> int:
    which = translated(which)
    if isinstance(which, str):
        which = torch.device(which)
    if isinstance(which, torch.device):
        if which.type != "anygpu":
            raise ValueError(f"Expected an anygpu device, but got: {which}")
        which = which.index
    return current_device() if which is None else which


def device_count() -> int:
    """The GPUs to spread work over. An integrated one beside a discrete one has an index past these."""
    return int(torch.ops.anygpu.preferred_device_count())


# What torch.compiler.assume_constant_result does, without loading Dynamo: asking must not break a graph.
device_count._dynamo_marked_constant = True  # type: ignore[attr-defined]


def all_indices() -> range:
    """Also those that `device_count` leaves out."""
    return range(torch.ops.anygpu.device_count())


def is_uncounted(which: object) -> bool:
    """Whether it is one of the GPUs that `device_count` leaves out."""
    which = translated(which)
    index = which.index if isinstance(which, torch.device) and which.type == "anygpu" else which
    return isinstance(index, int) and index in all_indices()[device_count() :]


def is_available() -> bool:
    return device_count() > 0


def is_initialized() -> bool:
    return bool(torch.ops.anygpu.is_initialized())


def init() -> None:
    synchronize()


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return is_available()


def current_device() -> int:
    return int(torch.ops.anygpu.current_device())


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(index_of(device))


class device:
    """Makes a device the current one inside a `with` block. A negative index changes nothing."""

    def __init__(self, device: Device) -> None:
        self._index = index_of(device)

    def __enter__(self) -> None:
        self._previous = current_device()
        set_device(self._index)

    def __exit__(self, *exception: object) -> None:
        set_device(self._previous)


class device_of(device):
    """Makes a tensor's device the current one inside a `with` block, if it is an anygpu device."""

    def __init__(self, obj: torch.Tensor) -> None:
        super().__init__(obj.device if obj.device.type == "anygpu" else -1)


def get_device_properties(device: Device = None) -> DeviceProperties:
    index = index_of(device)
    properties = torch.ops.anygpu.properties(index)
    return DeviceProperties(*properties, uuid=str(UUID(torch.ops.anygpu.identities()[index].split()[0])))


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def get_device_capability(device: Device = None) -> tuple[int, int]:
    properties = get_device_properties(device)
    return properties.major, properties.minor


def synchronize(device: Device = None) -> None:
    """Wait for all work on the device, and raise any error that a kernel met."""
    current_stream = torch.accelerator.current_stream(index_of(device))
    current_stream.synchronize()
