import shutil

import pytest
import transformers
from huggingface_hub import hf_hub_download

NAME = "distilbert/distilgpt2"
DEFAULT_LIMITS = """<script>
const request = GPUAdapter.prototype.requestDevice;
GPUAdapter.prototype.requestDevice = async function () { return (window.device = await request.call(this)); };
history.replaceState(null, "", "?model=model");
</script>"""


@pytest.mark.slow
def test_the_example_gives_pytorchs_tokens_within_the_default_limits(project, page, pytestconfig):
    ignored = shutil.ignore_patterns("tsconfig.json", "node_modules")
    for example in "gpt2", "generation":
        shutil.copytree(
            pytestconfig.rootpath / "examples" / example, project.folder / example, ignore=ignored
        )
    project.shell("npx", "vite", "build", "gpt2")
    site = project.folder / "gpt2/dist"
    (site / "index.html").write_text(DEFAULT_LIMITS + (site / "index.html").read_text())
    (site / "model").mkdir()
    for file in "config.json", "tokenizer.json", "model.safetensors":
        (site / "model" / file).symlink_to(hf_hub_download(NAME, file))

    # The last of its tokens lies in the second part of the embedding.
    prompt, words = "In a nutshell", transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    tokens = model.generate(**words(prompt, return_tensors="pt"), max_new_tokens=3, do_sample=False)
    with page.showing(site):
        page.wait_for("!document.querySelector('#status').textContent.startsWith('Loading')")
        assert page.text("#status") == "Ready"
        assert page.run("return device.limits.maxStorageBufferBindingSize") == 2**27
        code = "const [f] = document.forms; f.prompt.value = text; f.count.value = 3; f.requestSubmit()"
        page.run(code, text=prompt)
        page.wait_for("!document.querySelector('button').disabled")
        page.screenshot("gpt2", 400)
        assert page.text("#text") == words.decode(tokens[0]), page.text("#status")
