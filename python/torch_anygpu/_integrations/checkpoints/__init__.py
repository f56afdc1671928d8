"""Quantized checkpoints that transformers would expand, or refuse, when it loads them for anygpu."""

from torch_anygpu._integrations.checkpoints import compressed, float8, gguf, mxfp4, refusals  # noqa: F401
