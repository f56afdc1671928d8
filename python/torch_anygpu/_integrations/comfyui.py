"""ComfyUI is a program for CUDA. It chooses its methods by PyTorch's build, which says nothing of anygpu."""

import importlib
from argparse import Namespace

import torch_anygpu
from torch_anygpu._patching import Function, around, extend


@extend("comfy.cli_args", "args")
def _choose_options(options: Namespace) -> None:
    """They are read when `comfy.model_management` is imported, which takes the device."""
    if options.cpu or options.directml is not None:
        return
    torch_anygpu.enable(as_cuda=True)
    if not options.use_split_cross_attention and not options.use_quad_cross_attention:
        options.use_pytorch_cross_attention = True
    importlib.import_module("torch_anygpu._integrations.comfyui_gguf")
    options.disable_xformers = True
    options.disable_pinned_memory = True  # it would pin memory that exists, which only CUDA can
    options.disable_async_offload = options.async_offload is None  # all streams share one queue


@around("comfy.model_management", "is_nvidia")
@around("comfy.model_management", "is_amd")
def _has_no_vendors_libraries(original: Function) -> bool:
    return False


@around("comfy.model_management", "pytorch_attention_flash_attention")
def _attention_keeps_no_scores(original: Function) -> bool:
    """Otherwise it leaves room for them, by offloading weights that would fit."""
    from comfy import model_management

    return bool(model_management.pytorch_attention_enabled())
