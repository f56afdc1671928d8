"""Static folders that run anygpu's kernels in a browser, on WebGPU."""

from pathlib import Path

ASSETS = Path(__file__).parent.with_name("web")
