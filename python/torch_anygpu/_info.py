"""python -m torch_anygpu info"""

import importlib
import io
import os
import pkgutil
import platform
import sys
from importlib.metadata import distributions, version
from typing import Any

import torch

import torch_anygpu
from torch_anygpu import _integrations, _patching

# For each family of distributions: Vulkan's loader, and Mesa's drivers for AMD, Intel and the CPU.
_LINUX_COMMANDS = {
    "debian": "sudo apt install libvulkan1 mesa-vulkan-drivers",
    "fedora": "sudo dnf install vulkan-loader mesa-vulkan-drivers",
    "arch": "sudo pacman -S vulkan-icd-loader vulkan-radeon vulkan-intel vulkan-swrast",
    "suse": "sudo zypper install libvulkan1 libvulkan_radeon libvulkan_intel libvulkan_lvp",
}
_DRIVER_VARIABLES = (
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
    "VK_LOADER_DRIVERS_SELECT",
    "VK_LOADER_DRIVERS_DISABLE",
)


def _linux_command() -> str | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    families = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    return next((_LINUX_COMMANDS[family] for family in families if family in _LINUX_COMMANDS), None)


def _what_to_install() -> str:
    if sys.platform == "win32":
        return "install the latest graphics driver from AMD, Intel or NVIDIA, which brings Vulkan with it."
    if sys.platform == "darwin":
        return "install torch-anygpu from a wheel, which carries MoltenVK, or run `brew install molten-vk`."
    command = _linux_command()
    mesa = f"run `{command}`" if command else "install Vulkan's loader and Mesa's Vulkan drivers"
    return (
        f"{mesa}, and for an NVIDIA GPU also install NVIDIA's own driver, which a container gets with "
        "NVIDIA_DRIVER_CAPABILITIES=all."
    )


def _advice() -> str:
    overrides = " and ".join(name for name in _DRIVER_VARIABLES if os.environ.get(name))
    first = f"unset {overrides}, which can hide the installed drivers, or else " if overrides else ""
    return f"On this system: {first}{_what_to_install()}"


def versions() -> dict[str, str]:
    return {
        "anygpu": version("torch-anygpu"),
        "PyTorch": torch.__version__,
        "Python": platform.python_version(),
        "system": platform.platform(),
    }


def tolerate_any_name() -> None:
    """Windows writes to a file or a pipe in its code page, which may lack a GPU's ® or a folder's letters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _settings_line() -> str:
    """A forgotten variable looks like a GPU that is missing, small or slow."""
    names = sorted(name for name in os.environ if name.startswith("ANYGPU_") or name in _DRIVER_VARIABLES)
    return "variables: " + (", ".join(f"{name}='{os.environ[name]}'" for name in names) or "none set")


def kind_of(gpu: Any) -> str:
    return "software" if gpu.is_software else "integrated" if gpu.is_integrated else "discrete"


def _describe(index: int) -> str:
    gpu = torch.get_device_module("anygpu").get_device_properties(index)
    return (
        f"anygpu:{index}: {gpu.name}, {kind_of(gpu)}\n"
        f"  driver: {gpu.driver}\n"
        f"  UUID: GPU-{gpu.uuid}\n"
        f"  memory: {gpu.total_memory >> 20} MiB, at most {gpu.max_tensor_bytes >> 20} MiB a tensor\n"
        f"  tuned as: {torch.ops.anygpu.family(index)}"
    )


def _print_device(index: int) -> bool:
    """Whether it opens. Its description comes first, since a faulty driver may also crash there."""
    print(_describe(index), flush=True)
    try:
        print(f"  features: {', '.join(torch.ops.anygpu.features(index))}")
    except RuntimeError as error:
        print(f"  cannot be opened: {error}")
        return False
    if settled := torch.ops.anygpu.settled_rows(index):
        print(f"  kinds of problem that `tune` has improved: {len(settled)}")
    if index >= torch.get_device_module("anygpu").device_count():
        print("  used only by programs that name it, or if ANYGPU_VISIBLE_DEVICES lists it")
    return True


def _advice_for_no_gpu() -> str:
    if not torch.ops.anygpu.rejections():
        return _advice()
    return f"{_advice()}\nIf that is installed already, upgrade it. If it is the latest, the GPU is too old."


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


def list_patches() -> int:
    """All that any program could get. No library is imported, so the places in those are still waiting."""
    torch_anygpu.enable(as_cuda=True)
    importlib.import_module("torch_anygpu._web.export")
    if _integrations.are_on():
        for module in pkgutil.iter_modules(_integrations.__path__):
            importlib.import_module(f"{_integrations.__name__}.{module.name}")
    for patch in sorted(_patching.PATCHES, key=lambda patch: patch.by):
        file = patch.by.removeprefix("torch_anygpu.").replace(".", "/")
        print(f"{file}.py {patch.kind} {patch.module}.{patch.name} ({patch.state})")
    return 0


def main() -> int:
    """Fails if there is no anygpu device, or if one cannot be opened."""
    tolerate_any_name()
    for name, text in versions().items():
        print(f"{name}: {text}")
    print(_settings_line())
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "anygpu":
        print(f"{other.type} is usable, so a program must call torch_anygpu.enable() to get anygpu")
    try:
        torch_anygpu.enable()
    except (RuntimeError, OSError) as error:
        print(error)
        return 1
    from torch_anygpu._device_module.devices import all_indices

    print(_integrations_line())
    anygpu = torch.get_device_module("anygpu")
    try:
        anygpu.get_device_properties(0)
    except RuntimeError as error:
        print(error if "_VISIBLE_DEVICES" in str(error) else f"{error}\n{_advice_for_no_gpu()}")
        return 1
    opened = [_print_device(index) for index in all_indices()]
    for rejection in torch.ops.anygpu.rejections():
        print(rejection)
    if anygpu.get_device_properties(0).is_software:
        print("The driver is a software one, so libraries keep to the CPU until torch_anygpu.enable()")
        print(f"If this computer has a GPU, its driver is missing or too old. {_advice_for_no_gpu()}")
    return int(not all(opened))
