"""Opening a device, and what a report says about it."""

import platform
from typing import Any

import torch

import torch_anygpu
from torch_anygpu._info import kind_of


def _processor() -> str:
    known: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return str(known.get("cpu_name") or platform.processor() or platform.machine())


def _anygpu_facts() -> dict[str, Any]:
    anygpu = torch.get_device_module("anygpu")
    index, gpu = anygpu.current_device(), anygpu.get_device_properties()
    return {
        "name": gpu.name,
        "kind": kind_of(gpu),
        "driver": gpu.driver,
        "family": torch.ops.anygpu.family(index),
        "tuned": torch.ops.anygpu.settled_rows(index),
        "features": torch.ops.anygpu.features(index),
    }


def _gpu_facts(kind: str) -> dict[str, Any]:
    if kind == "mps":
        most = torch.mps.recommended_max_memory()
        facts, free, total = {"name": _processor()}, most - torch.mps.driver_allocated_memory(), most
    else:
        module = torch.get_device_module(kind)
        facts = _anygpu_facts() if kind == "anygpu" else {"name": module.get_device_name()}
        try:
            free, total = module.mem_get_info()
        except RuntimeError:  # Intel's integrated GPUs do not tell XPU what is free
            free = total = module.get_device_properties().total_memory
    if kind == "cuda":
        facts["runtime"] = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return facts | {"memory_mib": total >> 20, "free_mib": free >> 20}


def use(name: str) -> dict[str, Any]:
    """Makes the device this process's current one, and describes it."""
    if name == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return {"name": _processor(), "threads": torch.get_num_threads(), "vectors": vectors}
    if name.startswith("anygpu"):
        torch_anygpu.enable()
    device = torch.zeros(1, device=name).device
    if device.index:
        torch.accelerator.set_device_index(device.index)
    return _gpu_facts(device.type)
