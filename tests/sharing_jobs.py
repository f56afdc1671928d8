"""What the other processes of test_sharing.py do."""

import gc
import os

import torch

kept = {}


def keep(name, tensor):
    kept[name] = tensor


def call_on(name, method, *arguments):
    return getattr(kept[name], method)(*arguments)


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.arange(8.0, device=next(model.parameters()).device).view(4, 2)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()


def zero_first(tensors):
    assert tensors[0].is_shared()
    tensors[0].zero_()
    return tensors


def fill_and_send(parameters, pipe):
    made = torch.arange(3.0, device=parameters[0].device)
    pipe.send(made)
    pipe.recv()
    with torch.no_grad():
        parameters[0].add_(1)
        parameters[-1].add_(2)
    os._exit(0)


def resources():
    gc.collect()
    torch.anygpu.empty_cache()
    files = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
    # Connections come and go on a thread of multiprocessing.
    held = sum("memfd" in file or file.startswith("/dev/") for file in files)
    return held, torch.anygpu.memory_allocated(), torch.anygpu.memory_reserved()
