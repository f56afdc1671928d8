"""Counts of verdicts, and the manual's table of operators."""

import collections

STATUSES = ["pass", "refereed", "excepted", "fallback", "refused", "wrong"]
MARKS = dict(zip(STATUSES, ["✓", "≈", "\\*", "CPU", "error", "**differs**"], strict=True))

PREFACE = """\
# Operators

`make conformance ARGS="--table docs/operators.md"` writes this page. [Conformance](conformance.md) has the
method. This run: {run}.

| mark | verdict | meaning |
| --- | --- | --- |
| ✓ | pass | on the GPU, with the CPU's answers |
| ≈ | refereed | on the GPU; somewhere outside the default tolerance, and accepted by the referee |
| \\* | excepted | on the GPU; differs as listed under [Exceptions](#exceptions) |
| CPU | fallback | right, but computed on the host for at least one sample |
| error | refused | raises `NotImplementedError` |
| **differs** | wrong | differs, with no exception for it |

An empty cell is a dtype that the CPU does not support.

## Counts

"On the GPU" is pass and refereed together.
"""


def table(header, rows):
    return "\n".join(
        "| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]
    )


def counts(verdicts, dtypes):
    rows = []
    for dtype in dtypes:
        tally = collections.Counter(v.status for v in verdicts if v.dtype == dtype)
        if tally:
            shares = [f"{n / tally.total():.1%}" for n in (tally["pass"] + tally["refereed"], tally["pass"])]
            rows.append([dtype, tally.total(), *(tally[status] for status in STATUSES), *shares])
    return table(["dtype", "entries", *STATUSES, "on the GPU", "without the referee"], rows)


def page(verdicts, dtypes, run):
    marks, excused = collections.defaultdict(dict), collections.defaultdict(set)
    for verdict in verdicts:
        marks[verdict.entry][verdict.dtype] = MARKS[verdict.status]
        for reason in verdict.excused:
            excused[reason].add(verdict.entry)
    reasons = [[", ".join(f"`{name}`" for name in sorted(excused[why])), why] for why in sorted(excused)]
    rows = [[f"`{name}`", *(marks[name].get(dtype, "") for dtype in dtypes)] for name in sorted(marks)]
    parts = [
        PREFACE.format(run=run),
        counts(verdicts, dtypes),
        "\n## Exceptions\n",
        table(["entries", "reason"], reasons),
        "\n## Entries\n",
        table(["entry", *dtypes], rows),
    ]
    return "\n".join(parts) + "\n"
