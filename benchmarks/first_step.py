"""Time GPT-2's first training step in a new process: with empty kernel caches, and then with full ones."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from models import training_steps

import torch_anygpu


def first_step(cache: str) -> float:
    # NVIDIA's and Mesa's drivers keep caches of their own.
    for variable in "ANYGPU_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR":
        os.environ[variable] = cache
    torch_anygpu.enable()
    step = next(training_steps("anygpu", mixed=False))
    torch.accelerator.synchronize()
    began = time.perf_counter()
    step.run(*step.inputs)
    torch.accelerator.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for state in "cold", "warm":
            print(f"{state} cache: {pool.submit(first_step, directory).result():.2f} s")
