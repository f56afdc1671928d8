"""Static folders that run anygpu's kernels in a browser, on WebGPU."""

from pathlib import Path

ASSETS = Path(__file__).parent.with_name("web")
# What any page needs to replay recorded kernels.
RUNTIME = "buffers.js", "gpu.js", "program.js", "safetensors.js", "sources.js"
