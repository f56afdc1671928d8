"""Which device the libraries take, in a new process. pytest runs this file as a script."""

import json
import sys
import tempfile
import warnings


def choices():
    # Before torch, so that the device is enabled while a library is halfway through its import.
    from transformers import AutoModel, TrainingArguments, pipeline  # isort: skip

    import lightning
    import peft
    import sentence_transformers
    import tiny
    import torch
    from diffusers import DDIMPipeline
    from diffusers.utils.torch_utils import get_device

    folder, named = tempfile.mkdtemp(), {"device": "cuda"} if torch.cuda.is_available() else {}
    tiny.llama().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    run = tiny.trainer(peft.get_peft_model(tiny.llama(), peft.LoraConfig(target_modules=["q_proj"])), folder)
    run.train()
    run.model.save_pretrained(f"{folder}/adapter")
    peft.PeftModel.from_pretrained(tiny.llama(), f"{folder}/adapter")
    tiny.save_diffusion_pipeline(f"{folder}/diffusion")
    device_map = named.get("device", get_device())
    return {
        "places": sorted(
            {
                TrainingArguments(folder).device.type,
                tiny.place_of(run.model),
                tiny.place_of(pipeline("text-generation", folder, **named).model),
                tiny.fit(lightning, accelerator=named.get("device", "auto")).computed[0],
                sentence_transformers.SentenceTransformer(folder, **named).device.type,
                tiny.place_of(AutoModel.from_pretrained(folder, device_map=device_map)),
                DDIMPipeline.from_pretrained(f"{folder}/diffusion", device_map=device_map).device.type,
            }
        ),
        "opened": torch.anygpu.is_initialized(),
    }


def choose(run_python, *launcher, **variables):
    done = run_python(*launcher, __file__, PYTHONPATH=":".join(sys.path), **variables)
    return json.loads(done.stdout.splitlines()[-1])


def test_only_a_real_gpu_is_taken_unasked(run_python):
    import torch

    is_real = not torch.anygpu.get_device_properties().is_software
    expected = {"places": ["anygpu" if is_real else "cpu"], "opened": is_real}
    assert choose(run_python, CUDA_VISIBLE_DEVICES="") == expected


def test_cuda_by_name_means_the_device_under_run(run_python):
    assert choose(run_python, "-m", "torch_anygpu", "run") == {"places": ["cuda"], "opened": True}


if __name__ == "__main__":
    warnings.filterwarnings("error", ".*torch-anygpu knows it")
    print(json.dumps(choices()))
