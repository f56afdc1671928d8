"""Quantized checkpoints that transformers would expand, or refuse, when it loads them for anygpu."""

from torch_anygpu._integrations.checkpoints import (  # noqa: F401
    compressed,
    float8,
    gguf,
    gptq,
    mxfp4,
    refusals,
)
