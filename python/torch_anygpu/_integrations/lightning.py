"""Lightning and Fabric register added accelerators, but neither choose them nor tell their plugins."""

import importlib
import os
import sys
from typing import Any

import torch

from torch_anygpu._choice import is_ours, is_preferred
from torch_anygpu._device_module.devices import all_indices
from torch_anygpu._patching import Function, around, extend

anygpu = torch.get_device_module("anygpu")


class AnyGPUAccelerator:
    """Each of the four packages has a base class of its own, which is added on registration."""

    def setup_device(self, device: torch.device) -> None:
        anygpu.set_device(device)

    def teardown(self) -> None:
        anygpu.empty_cache()

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return dict(anygpu.memory_stats(device))

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        """A number of processes, which share the GPUs if they are more, or a list of GPUs."""
        if isinstance(devices, str):
            devices = (
                [int(index) for index in devices.split(",") if index] if "," in devices else int(devices)
            )
        count = anygpu.device_count()
        if isinstance(devices, int):
            if devices < -1:
                raise ValueError(
                    f"You requested {devices} devices, but the only negative number is -1, for all"
                )
            return [rank % count for rank in range(count if devices == -1 else devices)]
        if not all(index in all_indices() for index in devices):
            raise ValueError(f"You requested the devices {devices}, but anygpu has {list(all_indices())}")
        return list(devices)

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("anygpu", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        if "LOCAL_WORLD_SIZE" in os.environ:
            return int(os.environ["LOCAL_WORLD_SIZE"])
        if hasattr(sys, "ps1"):  # a notebook would fork, and a forked process cannot use the device
            return 1
        # A slower GPU would only hold the first one up.
        names = [anygpu.get_device_name(index) for index in range(anygpu.device_count())]
        return next((index for index, name in enumerate(names) if name != names[0]), len(names))

    @staticmethod
    def is_available() -> bool:
        return bool(anygpu.is_available())

    @staticmethod
    def name() -> str:
        return "anygpu"


def _automatic(original: Function) -> str:
    return "anygpu" if is_preferred() else str(original())


def _any_gpu(original: Function) -> str:
    return "anygpu" if anygpu.is_available() else str(original())


def _in_place_of_cuda(original: Function, connector: Any, *arguments: Any, **options: Any) -> Any:
    if is_ours(connector._accelerator_flag):
        connector._accelerator_flag = "anygpu"
    return original(connector, *arguments, **options)


def _strategy(original: Function, connector: Any) -> Any:
    strategy = original(connector)
    if isinstance(connector.accelerator, AnyGPUAccelerator) and not isinstance(strategy, str):
        return type(strategy)(device=connector._parallel_devices[0])
    return strategy


def _without_cuda_streams(original: Function, strategy: Any) -> Any:
    return None if is_ours(strategy.root_device) else original(strategy)


def _mixed_precision(
    original: Function, plugin: Any, precision: str, device: str, *rest: Any, **options: Any
) -> None:
    """The connectors say "cuda" for every accelerator that they do not list."""
    if device == "cuda" and anygpu.is_available():
        device = "anygpu"
    original(plugin, precision, device, *rest, **options)


def _is_out_of_memory(original: Function, exception: BaseException) -> bool:
    """The search for a batch size knows only the words of CUDA and the CPU."""
    return isinstance(exception, torch.OutOfMemoryError) or bool(original(exception))


def _collect_generators(original: Function, include_cuda: bool = True) -> Any:
    """Otherwise the sanity check and the search for a learning rate would change what training draws."""
    return original(include_cuda) | ({"torch.anygpu": anygpu.get_rng_state_all()} if include_cuda else {})


def _restore_generators(original: Function, rng_state_dict: dict[str, Any]) -> None:
    original(rng_state_dict)
    anygpu.set_rng_state_all(rng_state_dict.get("torch.anygpu", []))


def _integrate(package: str, registry: str, connector_module: str, connector: str, device_ids: str) -> None:
    @extend(f"{package}.accelerators", registry)
    def register(accelerators: Any) -> None:
        base = importlib.import_module(f"{package}.accelerators").Accelerator
        # Strategies that spawn processes pickle the accelerator, which finds its class by name.
        name = f"AnyGPUAccelerator_{package.replace('.', '_')}"
        globals()[name] = type(name, (AnyGPUAccelerator, base), {"__module__": __name__})
        accelerators.register("anygpu", globals()[name], description="Any Vulkan GPU", override=True)

    for method, wrapper in (
        ("_choose_auto_accelerator", _automatic),
        ("_choose_gpu_accelerator_backend", _any_gpu),
        ("_set_parallel_devices_and_init_accelerator", _in_place_of_cuda),
        ("_choose_strategy", _strategy),
    ):
        around(f"{package}.{connector_module}", f"{connector}.{method}")(wrapper)
    around(f"{package}.strategies.ddp", f"DDPStrategy.{device_ids}")(_without_cuda_streams)
    around(f"{package}.plugins.precision.amp", "MixedPrecision.__init__", "precision", "device")(
        _mixed_precision
    )


for _package in ("lightning.fabric", "lightning_fabric"):
    _integrate(_package, "ACCELERATOR_REGISTRY", "connector", "_Connector", "_determine_ddp_device_ids")
    around(f"{_package}.utilities.seed", "_collect_rng_states", "include_cuda")(_collect_generators)
    around(f"{_package}.utilities.seed", "_set_rng_states", "rng_state_dict")(_restore_generators)
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _integrate(
        _package,
        "AcceleratorRegistry",
        "trainer.connectors.accelerator_connector",
        "_AcceleratorConnector",
        "determine_ddp_device_ids",
    )
    around(f"{_package}.utilities.memory", "is_oom_error", "exception")(_is_out_of_memory)
