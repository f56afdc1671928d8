"""Large models with random weights, in the memory of an 8 GB card: their peak memory and their time."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("ANYGPU_MEMORY_LIMIT", "8GB")

import gguf
import torch
from gguf import GGMLQuantizationType as Kind

import torch_anygpu


def blocks(kind: Kind, rows: int, columns: int, device: str) -> torch.Tensor:
    """Both types start with their scales, which are made small."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    drawn = torch.randint(256, (min(rows, 64), columns // elements, size), dtype=torch.uint8)
    scales = torch.tensor([2**-14, 2**-11] if kind == Kind.Q4_K else [2**-9], dtype=torch.float16)
    drawn[..., : scales.nbytes] = scales.view(torch.uint8)
    return drawn.to(device).flatten(1).repeat(rows // len(drawn), 1)


def report(name: str, work: Callable[[], torch.Tensor], calls: int = 2) -> int:
    for _ in range(calls):
        began = time.perf_counter()
        is_finite = bool(work().isfinite().all())
    anygpu = torch.get_device_module("anygpu")
    peak: int = anygpu.max_memory_allocated()
    reserved, seconds = anygpu.max_memory_reserved(), time.perf_counter() - began
    print(
        f"{name}: {seconds:.2f} s, {peak / 1e9:.2f} GB, {reserved / 1e9:.2f} GB reserved, finite: {is_finite}"
    )
    return peak


def write_llama(file: Path, vocabulary: int, width: int, inner: int, layers: int) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    numbers = {"context_length": 8192, "embedding_length": width, "feed_forward_length": inner}
    numbers |= {"block_count": layers, "head_count": width // 128, "head_count_kv": width // 512}
    for name, number in (numbers | {"vocab_size": vocabulary, "rope_dimension_count": 128}).items():
        getattr(writer, f"add_{name}")(number)
    writer.add_layer_norm_rms_eps(1e-5)
    square, narrow, wide = (width, width), (width // 4, width), (inner, width)
    layer = {"attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
    layer |= {"ffn_gate": wide, "ffn_up": wide, "ffn_down": (width, inner)}
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (vocabulary, width))
    weights = {shape: blocks(Kind.Q4_K, *shape, "cpu").numpy() for shape in set(shapes.values())}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", weights[shape], raw_dtype=Kind.Q4_K)
    for name in ["output", *(f"blk.{i}.{part}" for i in range(layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", torch.ones(width).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama(is_small: bool) -> None:
    from transformers import AutoModelForCausalLM

    sizes = (256, 512, 512, 1) if is_small else (128256, 4096, 14336, 32)
    length, context, tokens = (8, 32, 4) if is_small else (512, 2048, 64)
    with tempfile.TemporaryDirectory() as folder:
        write_llama(file := Path(folder, "llama.gguf"), *sizes)
        model: Any = AutoModelForCausalLM.from_pretrained(
            folder, gguf_file=file.name, device_map="anygpu", dtype=torch.bfloat16
        )
        stored = file.stat().st_size
    prompt = torch.randint(256, (1, length), device="anygpu")
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "max_cache_len": context}
    name = f"Llama in Q4_K, {tokens} tokens after {length}"
    peak = report(name, lambda: model.generate(prompt, cache_implementation="static", **options), calls=3)
    cache = sizes[3] * context * sizes[1]
    print(f"without its cache, that is {(peak - cache) / stored:.3f} times its file of {stored / 1e9:.2f} GB")


def flux(is_small: bool) -> None:
    from diffusers import FluxTransformer2DModel
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    few = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    with torch.device("meta"):
        model = FluxTransformer2DModel(**few if is_small else {}).bfloat16()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            packed = GGUFLinear(layer.in_features, layer.out_features, True, torch.bfloat16, device="meta")
            weight = blocks(Kind.Q4_0, layer.out_features, layer.in_features, "anygpu")
            packed.weight = GGUFParameter(weight, quant_type=Kind.Q4_0)
            packed.bias = torch.nn.Parameter(weight.new_zeros(len(weight), dtype=torch.bfloat16))
            model.set_submodule(name, packed)
        elif hasattr(layer, "weight") and layer.weight is not None:
            layer.weight = torch.nn.Parameter(torch.ones_like(layer.weight, device="anygpu"))
    patches, words = (16, 8) if is_small else (4096, 512)
    shapes = {"hidden_states": (1, patches, 64), "encoder_hidden_states": (1, words, 4096), "timestep": (1,)}
    shapes |= {"pooled_projections": (1, 768), "img_ids": (patches, 3), "txt_ids": (words, 3)}
    inputs = {name: torch.randn(shape, device="anygpu").bfloat16() for name, shape in shapes.items()}
    report("Flux in Q4_0, a step at 1024 x 1024", lambda: model(**inputs).sample)


def autoencoder(is_small: bool) -> None:
    from diffusers import AutoencoderKL

    stages = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    channels, side = ((32,) * 4, 4) if is_small else ((128, 256, 512, 512), 192)
    with torch.device("anygpu"):
        model = AutoencoderKL(block_out_channels=channels, layers_per_block=2, **stages).bfloat16()
        latent = torch.randn(1, 4, side, side).bfloat16()
    report("an autoencoder, decoding 1536 x 1536", lambda: model.decode(latent).sample)


if __name__ == "__main__":
    models = {model.__name__: model for model in (llama, flux, autoencoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("--small", action="store_true", help="sizes that suit a software driver")
    arguments = parser.parse_args()
    torch_anygpu.enable()
    with torch.no_grad():
        models[arguments.model](arguments.small)
