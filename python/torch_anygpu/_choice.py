"""Whether code that names no device should get anygpu, and which devices mean it."""

from typing import Any

import torch

# Set by enable(), but not when `import torch` enables the device.
asked_for = False

# Set by enable(as_cuda=True), or when a library is first told that there is CUDA.
stands_for_cuda = False


def is_preferred() -> bool:
    """A software driver is slower than the CPU that it runs on."""
    anygpu = torch.get_device_module("anygpu")
    return bool(anygpu.is_available() and (asked_for or not anygpu.get_device_properties(0).is_software))


def translated(device: Any) -> Any:
    """`device`, with anygpu in place of CUDA while it stands for that. Anything else comes back unchanged."""
    if stands_for_cuda:
        if isinstance(device, str) and device.partition(":")[0] == "cuda":
            return device.replace("cuda", "anygpu")
        if isinstance(device, torch.device) and device.type == "cuda":
            return torch.device("anygpu", device.index)
    return device


def is_ours(device: object) -> bool:
    return str(translated(device)).partition(":")[0] == "anygpu"


def on_other_devices(device_map: dict[str, Any]) -> dict[str, Any]:
    """In Hugging Face's device maps, a number is an index of the accelerator."""
    return {name: at for name, at in device_map.items() if not isinstance(at, int) and not is_ours(at)}


def is_in_device_map(device_map: Any) -> bool:
    """Whether one of Hugging Face's device maps, or its word for making one, puts anything on anygpu."""
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return is_preferred()
    places = device_map if isinstance(device_map, dict) else {"": device_map}
    return len(on_other_devices(places)) < len(places)
