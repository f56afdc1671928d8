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
from conformance import exceptions, judging, report, workers  # noqa: E402

DTYPES = [str(dtype).removeprefix("torch.") for dtype in judging.DTYPES]


def parse():
    parser = argparse.ArgumentParser(
        "make conformance ARGS=...", description=sys.modules[__package__].__doc__
    )
    parser.add_argument("entries", nargs="*", default=["*"], help="shell patterns for the entries' names")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES, metavar="DTYPE")
    parser.add_argument("--cap", type=int, help="samples an entry; by default 20, and all in float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="0/1", help="I/N runs the I-th of N seeded shares")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=Path("build/conformance.jsonl"))
    parser.add_argument("--resume", action="store_true", help="keep the verdicts in the results file")
    parser.add_argument("--table", type=Path, help="write the table of operators to this file")
    return parser.parse_args()


def chosen_tasks(options):
    tasks = [
        (name, dtype)
        for name, entry in judging.ENTRIES.items()
        for dtype, value in zip(DTYPES, judging.DTYPES, strict=True)
        if exceptions.matches(name, " ".join(options.entries))
        and dtype in options.dtypes
        and value in entry.supported_dtypes("cpu")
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
    for verdict in workers.run(pending, options.cap, options.seed, options.jobs, options.results):
        verdicts[verdict.entry, verdict.dtype] = verdict
        if sys.stderr.isatty():
            print(f"\r{len(verdicts)} of {len(tasks)}", end="", file=sys.stderr)
    found = [verdicts[task] for task in tasks]
    problems = [f"{v.entry} {v.dtype}: {failure}" for v in found for failure in v.failures]
    if (options.dtypes, options.cap, options.shard) == (DTYPES, None, "0/1"):
        problems += exceptions.unexpected(found)
    print("", *problems, report.counts(found, DTYPES), sep="\n")
    if options.table:
        torch_anygpu.enable()
        samples = sum(verdict.samples for verdict in found)
        run = f"{torch.anygpu.get_device_name()}, PyTorch {torch.__version__}, {samples:,} samples"
        options.table.write_text(report.page(found, DTYPES, run), encoding="utf-8")
    sys.exit(bool(problems))


main()
