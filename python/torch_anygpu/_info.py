"""python -m torch_anygpu info"""

import platform
import sys
from importlib.metadata import distributions, version

import torch

import torch_anygpu
from torch_anygpu import _integrations

_DRIVERS = {
    "darwin": "brew install molten-vk vulkan-loader",
    "win32": "the graphics driver from the GPU's maker",
}
_LINUX_DRIVERS = (
    "apt install libvulkan1 mesa-vulkan-drivers (AMD, Intel and software), or NVIDIA's own driver"
)


def versions() -> dict[str, str]:
    return {
        "anygpu": version("torch-anygpu"),
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
    }


def _describe(index: int) -> str:
    gpu = torch.get_device_module("anygpu").get_device_properties(index)
    kind = "software" if gpu.is_software else "integrated" if gpu.is_integrated else "discrete"
    return (
        f"anygpu:{index}: {gpu.name}, {kind}\n"
        f"  driver: {gpu.driver}\n"
        f"  memory: {gpu.total_memory >> 20} MiB, at most {gpu.max_tensor_bytes >> 20} MiB a tensor\n"
        f"  tuned as: {torch.ops.anygpu.family(index)}\n"
        f"  features: {', '.join(torch.ops.anygpu.features(index))}"
    )


def _integrations_line() -> str:
    if not _integrations.are_on():
        return "integrations: off, by ANYGPU_INTEGRATIONS"
    libraries = []
    for library in _integrations.FILE_OF_LIBRARY:
        installed = next(iter(distributions(name=library)), None)
        libraries.append(
            f"{library.replace('_', '-')} ({installed.version if installed else 'not installed'})"
        )
    return f"integrations: {', '.join(libraries)}"


def main() -> int:
    """Fails if there is no anygpu device."""
    for name, text in versions().items():
        print(f"{name}: {text}")
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "anygpu":
        print(f"{other.type} is usable, so a program must call torch_anygpu.enable() to get anygpu")
    try:
        torch_anygpu.enable()
    except RuntimeError as error:
        print(error)
        return 1
    from torch_anygpu._device_module.devices import all_indices

    print(_integrations_line())
    anygpu = torch.get_device_module("anygpu")
    try:
        anygpu.get_device_properties(0)
    except RuntimeError as error:
        print(f"{error}\nOn this system: {_DRIVERS.get(sys.platform, _LINUX_DRIVERS)}")
        return 1
    for index in all_indices():
        print(_describe(index))
        if index >= anygpu.device_count():
            print("  used only by programs that name it, or if ANYGPU_VISIBLE_DEVICES lists it")
    for rejection in torch.ops.anygpu.rejections():
        print(rejection)
    if anygpu.get_device_properties(0).is_software:
        print("The driver is a software one, so libraries keep to the CPU until torch_anygpu.enable()")
    return 0
