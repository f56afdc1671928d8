"""Hugging Face's libraries on a laptop's GPUs, which the mock loader plays."""

from pathlib import Path

import pytest

START = f"""
import sys, torch, torch_anygpu
sys.path.insert(0, {str(Path(__file__).parent)!r})
import tiny, transformers, transformers.integrations.accelerate
torch_anygpu.enable()
anygpu, MIB = torch.anygpu, 1 << 20
"""
CARD = {"MOCK_HEAPS": "card", "MOCK_GPUS": "discrete:1"}


@pytest.mark.parametrize("autoload", ["1", "0"], ids=["enabled at import", "enabled later"])
def test_a_device_map_counts_the_cache_as_free_and_the_hosts_memory_once(
    run_python, mock_loader, tmp_path, autoload
):
    code = """
import accelerate, psutil, types
tiny.llama(intermediate_size=16384).save_pretrained(sys.argv[1])
torch.empty(60 * MIB, dtype=torch.uint8, device="anygpu")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
assert {x.device.type for x in model.parameters()} == {"anygpu"}

del model
for ask in (accelerate.utils.get_max_memory, transformers.integrations.accelerate.get_max_memory):
    for available in (100 * MIB, 10 * MIB):
        psutil.virtual_memory = lambda: types.SimpleNamespace(available=available)
        room = ask()
        assert room[0] >= 32 * MIB and 0.9 * max(0, available - room[0]) <= room["cpu"]
        assert room["cpu"] <= max(0, available - room[0])
    assert ask({0: MIB, "cpu": 99 * MIB}) == {0: MIB, "cpu": 99 * MIB}
"""
    mac = {"MOCK_HEAPS": "mac", "MOCK_GPUS": "integrated:1", "ANYGPU_MEMORY_LIMIT": "64MB"}
    run_python("-c", START + code, tmp_path, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, **mac, **mock_loader)


def test_continuous_batching_sizes_its_cache_for_the_gpu(run_python, mock_loader):
    code = """
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown
assert get_device_and_memory_breakdown()[0].type == "cpu"
model, prompt = tiny.llama(num_hidden_layers=1).eval(), [2, 5, 3]
greedy = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
expected = model.generate(torch.tensor([prompt]), greedy)[0, 3:].tolist()
model.to("anygpu")
_, total, reserved, used = get_device_and_memory_breakdown()
assert total - max(reserved, used) == anygpu.get_device_properties().max_tensor_bytes < total / 2

anygpu.set_per_process_memory_fraction(1 / 128)
small = transformers.ContinuousBatchingConfig(max_batch_tokens=16, max_requests_per_batch=2)
(result,) = model.generate_batch([prompt], greedy, continuous_batching_config=small).values()
assert result.generated_tokens == expected, result
"""
    run_python("-c", START + code, **CARD, **mock_loader)


def test_ddp_still_moves_inputs_to_an_integrated_gpu_beside_a_discrete_one(run_python, mock_loader):
    code = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
def ids_for(place):
    layer = torch.nn.Linear(2, 1).to(place)
    return torch.nn.parallel.DistributedDataParallel(layer, device_ids=[1]).device_ids
assert ids_for("anygpu:1") == [1] and ids_for("anygpu:0") is None
"""
    run_python("-c", "import accelerate, torch" + code, MOCK_GPUS="discrete:1 integrated:2", **mock_loader)
