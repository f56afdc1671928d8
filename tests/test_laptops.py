"""Little memory, two GPUs and Metal's limits, played by the mock loader."""

import pytest

START = """
import ctypes, os, sys, time, pytest, torch, torch_anygpu
torch_anygpu.enable()
anygpu, MIB, GIB = torch.anygpu, 1 << 20, 1 << 30
block = lambda size: torch.empty(size, dtype=torch.uint8, device="anygpu")
"""


def test_metals_timers_last_for_many_events_and_a_long_profile(run_python, mock_loader):
    code = """
x = torch.zeros(1, device="anygpu")
events = [anygpu.Event(enable_timing=True) for _ in range(100)]
for event in events:
    event.record()
    x.add_(1)
assert all(a.elapsed_time(b) >= 0 for a, b in zip(events, events[1:])) and x.item() == 100
torch.ops.anygpu.start_profile(0)
for _ in range(2500):
    x.add_(1)
_, _, starts, durations = torch.ops.anygpu.stop_profile(0)
assert len(starts) == 2500 and starts == sorted(starts) and min(durations) >= 0 and x.item() == 2600
"""
    variables = {"MOCK_TIMER_POOLS": "1", "ANYGPU_FUSION": "0", "ANYGPU_CHECK_KEYS": "0"}
    run_python("-c", START + code, **variables, **mock_loader)
