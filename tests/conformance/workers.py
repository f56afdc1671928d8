"""Runs the tasks in child processes, so that a crash or a hang costs one verdict and not the run."""

import dataclasses
import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import sys
import warnings

import torch

import torch_anygpu
from conformance.judging import Verdict

BATCH = 48  # a process keeps every kernel that it has compiled
PATIENCE = 900  # seconds for one task


def load(path):
    """The verdicts so far, by (entry, dtype)."""
    verdicts = (
        (Verdict(**json.loads(line)) for line in path.read_text().splitlines()) if path.exists() else []
    )
    return {(verdict.entry, verdict.dtype): verdict for verdict in verdicts}


def _work(judge, tasks, cap, seed, pipe):
    torch_anygpu.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name, dtype in tasks:
        torch.ops.anygpu.forget_history()  # or later entries would run unfused
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        pipe.send(judge(name, getattr(torch, dtype), cap or (None if dtype == "float32" else 20), seed))


def run(judge, tasks, cap, seed, jobs, path):
    """Yields each verdict, once it is appended to `path`."""
    # Importing the database is slow, but in a CUDA build it loads a driver that does not survive a fork.
    context = multiprocessing.get_context(
        "fork" if sys.platform == "linux" and not torch.version.cuda else "spawn"
    )
    size = max(1, min(BATCH, len(tasks) // (2 * jobs)))
    batches = [tasks[i : i + size] for i in range(0, len(tasks), size)]
    running = {}
    while batches or running:
        while batches and len(running) < jobs:
            batch, (ours, theirs) = batches.pop(0), context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(judge, batch, cap, seed, theirs), daemon=True)
            process.start()
            theirs.close()
            running[ours] = process, batch
        for pipe in multiprocessing.connection.wait(running):
            process, batch = running[pipe]
            try:
                verdict = pipe.recv()
            except EOFError:
                process.join()
                del running[pipe]
                if not batch:
                    continue
                verdict = Verdict(*batch[0], failures=[f"the process ended with status {process.exitcode}"])
                batches.insert(0, batch[1:])
            del batch[0]
            with path.open("a") as file:
                print(json.dumps(dataclasses.asdict(verdict)), file=file)
            yield verdict
