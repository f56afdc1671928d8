import copy
import gc
import warnings

import accelerate
import diffusers
import peft
import pytest
import sentence_transformers
import tiny
import torch
import transformers
from parity import DEVICE, assert_same
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import place_of

TOKENS = torch.arange(2, 9)[None]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture
def saved(tmp_path):
    tiny.llama().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    return str(tmp_path)


def test_trainer_takes_the_device_unless_told_to_use_the_cpu(tmp_path):
    models = []
    for use_cpu in (False, True):
        run = tiny.trainer(tiny.llama(), tmp_path, use_cpu=use_cpu)
        run.train()
        models.append(run.model)
    assert list(map(place_of, models)) == [DEVICE, "cpu"]
    assert_same(*(list(model.parameters()) for model in models), **CLOSE)


@pytest.mark.parametrize(("option", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_trainer_in_mixed_precision_resumes_exactly(tmp_path, option, dtype):
    seen = set()

    def train(**resume):
        run = tiny.trainer(
            tiny.llama(attention_dropout=0.5), tmp_path, save_strategy="steps", save_steps=2, **{option: True}
        )
        run.model.lm_head.register_forward_hook(lambda module, inputs, y: seen.add((y.device.type, y.dtype)))
        run.train(**resume)
        return run.model.lm_head.weight.cpu()

    whole = train()
    assert not torch.equal(whole, tiny.llama().lm_head.weight) and seen == {(DEVICE, dtype)}
    torch.testing.assert_close(train(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole, **CLOSE)


@pytest.mark.parametrize("device_map", [DEVICE, "auto", 0, {"": f"{DEVICE}:0"}])
def test_a_model_loads_on_the_device_a_tensor_at_a_time(saved, device_map, monkeypatch):
    sizes, empty = [0], torch.empty

    def noting(*arguments, **options):
        made = empty(*arguments, **options)
        sizes.append(made.nbytes * (made.device.type == DEVICE))
        return made

    monkeypatch.setattr(torch, "empty", noting)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, device_map=device_map).train()
    assert max(sizes) <= max(x.nbytes for x in model.parameters())
    assert_same(model(TOKENS.to(DEVICE)).logits, tiny.llama()(TOKENS).logits, **CLOSE)


def test_a_model_is_split_between_the_device_and_the_host(saved):
    layers = {"model.layers.0": 0, "model.layers.1": "cpu"}
    rest = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), 0)
    generate = transformers.pipeline("text-generation", saved, device_map=rest | layers)
    assert generate.device.type == DEVICE
    assert_same(generate.model(TOKENS.to(DEVICE)).logits, tiny.llama()(TOKENS).logits, **CLOSE)


@torch.no_grad()
def test_what_does_not_fit_under_a_limit_stays_on_the_host(tmp_path):
    model = tiny.llama(intermediate_size=1 << 15, num_hidden_layers=8).eval()  # 12 MiB a layer
    model.save_pretrained(tmp_path)
    gc.collect()
    torch.anygpu.empty_cache()
    limit = torch.anygpu.memory_reserved() + (72 << 20)
    torch.anygpu.set_per_process_memory_fraction(limit / torch.anygpu.get_device_properties().total_memory)
    try:
        split = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")
        assert set(split.hf_device_map.values()) == {0, "cpu"}
        assert_same(split(TOKENS.to(DEVICE)).logits, model(TOKENS).logits, **CLOSE)
    finally:
        torch.anygpu.set_per_process_memory_fraction(1.0)


def test_a_cache_is_offloaded():
    model, options = tiny.llama(), {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True}
    expected = model.generate(TOKENS, **options).sequences
    got = model.to(DEVICE).generate(TOKENS.to(DEVICE), cache_implementation="offloaded", **options)
    assert_same(got.sequences, expected)
    assert got.past_key_values.layers[-1].keys.is_cpu


class Tokens(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.filterwarnings("error:.*without replay")
def test_a_static_cache_stops_where_the_cpu_does_without_waiting_for_each_token(monkeypatch):
    reference, model = tiny.llama(initializer_range=0.5), tiny.llama(initializer_range=0.5).to(DEVICE)
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, "return_dict_in_generate": True}
    answer = reference.generate(TOKENS, eos_token_id=None, **options).sequences[0, -6:].tolist()

    def generate(model, end, **cache):
        streamed, prompt = Tokens(), TOKENS.to(model.device)
        result = model.generate(
            prompt, eos_token_id=end, streamer=streamed, output_scores=True, **options, **cache
        )
        return (result.sequences.tolist(), streamed, int(result.cache.get_seq_length())), result.scores

    checks, finish = [], transformers.generation.utils.DeferredStopCheck.finish
    monkeypatch.setattr(
        transformers.generation.utils.DeferredStopCheck, "finish", lambda it: checks.append(it) or finish(it)
    )
    for end in *answer, None:
        got, scores = generate(model, end, cache_implementation="static")
        want, wanted_scores = generate(reference, end)
        assert got == want
        assert_same(scores, wanted_scores, rtol=1e-3, atol=1e-3)
    assert len(checks) == 7 and all(flag.is_pinned() for check in checks for flag, *_ in check.slots)


@pytest.mark.filterwarnings("error:.*without replay")
def test_a_sliding_window_is_replayed_before_and_after_it_fills(replays):
    torch.manual_seed(0)
    sizes = {"vocab_size": 28, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config = transformers.MistralConfig(
        **sizes, num_attention_heads=2, num_key_value_heads=1, sliding_window=14, initializer_range=0.5
    )
    model = transformers.MistralForCausalLM(config)
    options = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}
    want = model.generate(TOKENS, **options)
    assert_same(model.to(DEVICE).generate(TOKENS.to(DEVICE), cache_implementation="static", **options), want)
    assert len(replays) >= 12 and len(set(replays)) == 2


def test_a_static_cache_heeds_hooks_that_come_after_its_first_call():
    def answers(device):
        config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.llama(num_hidden_layers=1), config).eval().to(device)

        def generate(**more):
            options = {"max_new_tokens": 4, "eos_token_id": None, "cache_implementation": "static"}
            result = model.generate(
                TOKENS.to(device), output_logits=True, return_dict_in_generate=True, **options, **more
            )
            return [*result.logits, *(step[-1] for step in result.hidden_states or ())]

        found = generate() + generate(adapter_names=["__base__"]) + generate(output_hidden_states=True)
        model.get_decoder().layers[0].register_forward_hook(lambda layer, inputs, output: output + 1)
        return found + generate()

    assert_same(answers(DEVICE), answers("cpu"), **CLOSE)


def test_a_copy_of_a_model_that_has_generated_uses_its_own_weights(tmp_path, replays):
    def generate(model):
        options = {"max_new_tokens": 5, "eos_token_id": None, "cache_implementation": "static"}
        return model.generate(TOKENS.to(model.device), **options)

    model = tiny.llama(initializer_range=0.5).to(DEVICE)
    generate(model)
    torch.save(model, tmp_path / "whole.pt")
    for other in copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False):
        other.lm_head.weight.data.neg_()
        replays.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            got = generate(other)
        assert replays
        assert_same(got, generate(other.cpu()))


def test_pipelines_take_the_device_unless_told_otherwise(saved):
    texts = []
    for device, expected in ((None, DEVICE), (0, DEVICE), (DEVICE, DEVICE), (-1, "cpu"), ("cpu", "cpu")):
        generate = transformers.pipeline("text-generation", saved, device=device)
        assert place_of(generate.model) == expected
        texts.append(generate("a b c", max_new_tokens=4, do_sample=False)[0]["generated_text"])
    assert len(set(texts)) == 1


def test_accelerate_restores_the_generator(tmp_path):
    accelerator = accelerate.Accelerator()
    assert place_of(accelerator.prepare(torch.nn.Linear(2, 2))) == DEVICE
    accelerator.save_state(tmp_path)
    drawn = torch.rand(4, device=DEVICE)
    accelerator.load_state(tmp_path)
    assert torch.equal(torch.rand(4, device=DEVICE), drawn)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_an_adapter_is_saved_and_loaded(tmp_path, device):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.llama(), config)
    expected = model(TOKENS).logits
    model.to(DEVICE).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(tiny.llama().to(device), tmp_path)
    assert place_of(loaded) == device
    torch.testing.assert_close(loaded(TOKENS.to(device)).logits.cpu(), expected, **CLOSE)


@pytest.mark.parametrize("device", [DEVICE, f"{DEVICE}:0", torch.device(DEVICE)])
def test_safetensors_loads_on_the_device(tmp_path, device):
    tensors = {str(dtype): torch.arange(12).view(3, 4).to(dtype) for dtype in (torch.bfloat16, torch.uint16)}
    save_file(tensors, tmp_path / "file")
    loaded = load_file(tmp_path / "file", device=device)
    assert_same([loaded[name] for name in tensors], list(tensors.values()))
    with safe_open(tmp_path / "file", "pt", device) as file:
        assert isinstance(file, safe_open)
        assert_same(file.get_slice("torch.bfloat16")[1:], tensors["torch.bfloat16"][1:])


def test_sentence_transformers_takes_the_device(saved):
    ours, plain = (sentence_transformers.SentenceTransformer(saved, device=at) for at in (None, "cpu"))
    assert (ours.device.type, plain.device.type) == (DEVICE, "cpu")
    assert_same(*(model.encode(["a b", "c d e"], convert_to_tensor=True) for model in (ours, plain)), **CLOSE)


def test_diffusers_loads_offloads_and_samples(tmp_path):
    tiny.save_diffusion_pipeline(tmp_path)
    assert place_of(diffusers.UNet2DModel.from_pretrained(tmp_path / "unet", device_map=DEVICE)) == DEVICE

    def sample(pipeline):
        generator = torch.Generator().manual_seed(1)
        return pipeline(num_inference_steps=2, generator=generator, output_type="np").images

    pipeline, places = diffusers.DDIMPipeline.from_pretrained(tmp_path), set()
    expected = sample(pipeline)
    pipeline.unet.conv_in.register_forward_hook(lambda module, inputs, y: places.add(y.device.type))
    pipeline.enable_model_cpu_offload()
    torch.testing.assert_close(sample(pipeline), expected, rtol=1e-3, atol=1e-3)
    assert places == {DEVICE}


def test_flex_attention_trains_and_generates_with_padding(saved):
    tokens, padding = torch.cat([TOKENS, TOKENS.flip(1)]), torch.tensor([[1] * 7, [0, 0] + [1] * 5])

    def run(device, attention):
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, attn_implementation=attention)
        model, inputs = (
            model.to(device),
            {"input_ids": tokens.to(device), "attention_mask": padding.to(device)},
        )
        logits = model(**inputs).logits[:, 2:]
        gradients = torch.autograd.grad(logits.square().sum(), list(model.parameters()))
        return logits, gradients, model.generate(**inputs, max_new_tokens=3, do_sample=False)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flex_attention holds")
        assert_same(run(DEVICE, "flex_attention"), run("cpu", "sdpa"), **CLOSE)
