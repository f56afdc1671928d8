"""Firefox compiles WGSL with naga, which the `wgpu` wheel contains."""

import sys

COMPILE = """
import json, sys
sys.path.insert(0, "wgpu")
import wgpu
device = wgpu.gpu.request_adapter_sync().request_device_sync(required_features=["shader-f16"])
for code in json.load(open("kernels.json")):
    device.create_shader_module(code=code)
"""


def test_kernels_with_float16_pass_naga(project):
    script = """
        const device = await (await gpu.requestAdapter()).requestDevice({ requiredFeatures: ["shader-f16"] });
        const kernels = [], make = device.createShaderModule.bind(device);
        device.createShaderModule = (module) => (kernels.push(module.code), make(module));
        await torch.init({ device });
        const x = torch.randn([1, 2, 8, 8]).half(), places = torch.tensor([1n, 1n]);
        for (const result of [
          x.matmul(x), x.index("...", "1::2").exp(), x.softmax(-1), x.sum(0), x.sort().values,
          x.index_add(1, places, x), F.conv2d(x, x), F.scaled_dot_product_attention(x, x, x),
        ]) assert.equal(result.dtype, "float16");
        await torch.synchronize();
        assert(kernels.some((code) => code.includes("enable f16")));
        writeFileSync("kernels.json", JSON.stringify(kernels));
    """
    project.run(script, opens=False)
    project.shell(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target=wgpu", "wgpu")
    project.shell(sys.executable, "-c", COMPILE)
