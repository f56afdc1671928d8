"""A fault is reported even if nothing reads its result."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity import DEVICE

START = """
import multiprocessing, sys, threading, torch, torch_anygpu
torch_anygpu.enable()
def fail():
    torch.arange(3, device="anygpu")[torch.tensor([7], device="anygpu")]
"""


def fail():
    torch.arange(3, device=DEVICE)[torch.tensor([7], device=DEVICE)]


@pytest.mark.parametrize("ending", ["fail()", "fail(), sys.exit(0)", "threading.Thread(target=fail).start()"])
def test_the_process_fails_after_its_cleanup(run_python, ending):
    code = f"import atexit\natexit.register(print, 'cleaned up')\n{START}{ending}"
    done = run_python("-c", code, status=1)
    assert "index 7 " in done.stderr and done.stdout == "cleaned up\n"


def test_a_fault_that_was_handled_is_not_reported_again(run_python):
    code = "fail()\ntry: torch.anygpu.synchronize()\nexcept IndexError: print('handled')"
    assert run_python("-c", START + code).stdout == "handled\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_fails(run_python):
    code = """
worker = multiprocessing.get_context("fork").Process(target=fail)
worker.start(), worker.join()
print(worker.exitcode)
"""
    done = run_python("-c", START + code)
    assert "index 7 " in done.stderr and done.stdout == "1\n"


def poll(query):
    while not query():
        pass


def test_polling_a_stream_raises():
    fail()
    with pytest.raises(IndexError, match="index 7 "):
        poll(torch.anygpu.current_stream().query)


@pytest.mark.parametrize("wait", [lambda event: poll(event.query), torch.Event.synchronize])
def test_an_event_raises_in_any_thread_that_sees_it(wait):
    for in_thread in False, True:
        fail()
        event = torch.Event(DEVICE)
        event.record()
        with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError, match="index 7 "):
            pool.submit(wait, event).result() if in_thread else wait(event)
    with pytest.raises(IndexError, match="index 7 "):
        torch.anygpu.synchronize()  # the thread that made the fault hears of it too
    assert event.query()
