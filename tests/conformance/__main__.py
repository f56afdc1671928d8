import argparse
import os
import random
import sys
from pathlib import Path

# Where the CPU's vector and scalar paths disagree, the scalar one rules.
os.environ["ATEN_CPU_CAPABILITY"] = "default"
# NVIDIA's driver cannot be used after a fork once it is loaded, so each worker enables the device itself.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
# The samples are tiny, so lavapipe's time goes into compiling and into waking its threads.
for variable, value in {
    "GALLIVM_PERF": "nopt",
    "LP_NUM_THREADS": "0",
    "MESA_SHADER_CACHE_MAX_SIZE": "8G",
}.items():
    os.environ.setdefault(variable, value)

import torch  # noqa: E402

import torch_anygpu  # noqa: E402
from conformance import exceptions, judging, other_dtypes, report, workers  # noqa: E402

DTYPES, ALL_DTYPES = (
    [str(dtype).removeprefix("torch.") for dtype in module.DTYPES] for module in (judging, other_dtypes)
)


def parse():
    parser = argparse.ArgumentParser(
        "make conformance ARGS=...", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("entries", nargs="*", default=["*"], help="shell patterns for the entries' names")
    parser.add_argument("--dtypes", nargs="+", default=ALL_DTYPES, choices=ALL_DTYPES, metavar="DTYPE")
    parser.add_argument("--other-dtypes", action="store_true", help="try those that the CPU lacks instead")
    parser.add_argument("--cap", type=int, help="samples an entry; by default 20, and all in float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="0/1", help="I/N runs the I-th of N seeded shares")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=Path("build/conformance.jsonl"))
    parser.add_argument("--resume", action="store_true", help="keep the verdicts in the results file")
    parser.add_argument("--table", type=Path, help="write the table of operators to this file")
    options = parser.parse_args()
    if options.other_dtypes and options.table:
        parser.error("the table of operators has only the CPU's dtypes")
    return options


def chosen_tasks(options):
    is_tried = other_dtypes.is_tried if options.other_dtypes else judging.is_tried
    tasks = [
        (name, dtype)
        for name, entry in judging.ENTRIES.items()
        if exceptions.matches(name, " ".join(options.entries))
        for dtype in ALL_DTYPES
        if dtype in options.dtypes and is_tried(entry, getattr(torch, dtype))
    ]
    share, shares = map(int, options.shard.split("/"))
    order = random.Random(options.seed).sample(range(len(tasks)), len(tasks))
    return [tasks[i] for i in sorted(order[share::shares])]


def main():
    options = parse()
    tasks = chosen_tasks(options)
    if not tasks:
        sys.exit("no entry matches")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    if not options.resume:
        options.results.unlink(missing_ok=True)
    verdicts = workers.load(options.results)
    pending = [task for task in tasks if task not in verdicts]
    judge = other_dtypes.judge if options.other_dtypes else judging.judge
    for verdict in workers.run(judge, pending, options.cap, options.seed, options.jobs, options.results):
        verdicts[verdict.entry, verdict.dtype] = verdict
        if sys.stderr.isatty():
            print(f"\r{len(verdicts)} of {len(tasks)}", end="", file=sys.stderr)
    found = [verdicts[task] for task in tasks]
    problems = [f"{v.entry} {v.dtype}: {failure}" for v in found for failure in v.failures]
    if set(DTYPES) <= set(options.dtypes) and (options.cap, options.shard, options.other_dtypes) == (
        None,
        "0/1",
        False,
    ):
        problems += exceptions.unexpected(found)
    print("", *problems, report.counts(found, ALL_DTYPES), sep="\n")
    if options.table:
        torch_anygpu.enable()
        samples = sum(verdict.samples for verdict in found)
        run = f"{torch.anygpu.get_device_name()}, PyTorch {torch.__version__}, {samples:,} samples"
        options.table.write_text(report.page(found, DTYPES, run), encoding="utf-8")
    sys.exit(bool(problems))


main()
