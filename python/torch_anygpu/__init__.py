"""A PyTorch device that runs on any GPU and gives the CPU's answers.

Importing this package changes nothing. `import torch` enables the device where no other accelerator is
usable, and `enable()` does anywhere.
"""

import sys
from pathlib import Path

__all__ = ["enable"]


def enable() -> None:
    """Register the `anygpu` device and `torch.anygpu`. It starts no GPU, and may be called again."""
    # torch imports this package while it loads, so it cannot be imported above.
    import torch
    from torch.utils import backend_registration

    if hasattr(torch, "anygpu"):
        return
    other = torch._C._get_privateuse1_backend_name()
    if other != "privateuseone":
        raise RuntimeError(f"PyTorch has room for one added device, and '{other}' has taken it")
    suffix = "dylib" if sys.platform == "darwin" else "so"
    torch.ops.load_library(Path(__file__).with_name(f"libanygpu.{suffix}"))

    from torch_anygpu import _compile, _device_module

    backend_registration.rename_privateuse1_backend("anygpu")
    torch._register_device_module("anygpu", _device_module)
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    _compile.install()
    if torch.distributed.is_available():
        from torch_anygpu import _distributed

        _distributed.install()


def _autoload() -> None:
    """An added device becomes the process's accelerator, so it must not displace a usable one."""
    import torch

    built_for = torch.accelerator.current_accelerator()
    if built_for is None or (
        torch._C._get_privateuse1_backend_name() == "privateuseone"
        and torch.get_device_module(built_for).device_count() == 0
    ):
        enable()
