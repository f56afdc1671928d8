"""MoltenVK translates SPIR-V to Metal with SPIRV-Cross. No Metal compiler sees the result here."""

import os
import re
import shutil
import subprocess

import pytest


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("spirv-cross") and "CI" not in os.environ, reason="needs spirv-cross on PATH"
)
def test_the_kernels_of_every_check_translate_to_metal(run_python, mock_loader, tmp_path):
    apple = {
        "ANYGPU_DISABLE": "float64,matrices,float_atomics",
        "MOCK_DRIVER": "14",  # MoltenVK
        "VK_INSTANCE_LAYERS": "",
        "ANYGPU_CHECK_KEYS": "0",
    }
    run_python(
        "-m",
        "torch_anygpu",
        "check",
        "--device",
        "anygpu",
        MOCK_KEEP_SHADERS=str(tmp_path),
        **apple,
        **mock_loader,
    )
    shaders = list(tmp_path.iterdir())
    assert len(shaders) > 500
    # Debian 12's, from January 2023, has no atomics on device addresses at all.
    is_old = "1.3.239" in subprocess.getoutput("dpkg-query --show spirv-cross")
    for shader in shaders:
        done = subprocess.run(
            ["spirv-cross", "--msl", "--msl-version", "30000", shader], capture_output=True, text=True
        )
        if is_old and "No backing variable for atomic operation" in done.stderr:
            continue
        assert "kernel void main0" in done.stdout, done.stderr
        # It prints these for bare pointers, and Metal would refuse them.
        assert not re.search(r"as_type<device|\*\)&\(reinterpret_cast<device [a-z]", done.stdout)
        assert "optnone" not in done.stdout
