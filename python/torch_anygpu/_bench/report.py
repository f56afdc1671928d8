"""What a run found, as JSON or Markdown. Both are ASCII, which any console can show."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .race import Cell, Result
from .worker import OUT_OF_MEMORY


@dataclass
class Report:
    versions: dict[str, str]
    settings: dict[str, str]
    devices: dict[str, dict[str, Any]] = field(default_factory=dict)  # anygpu first
    unusable: dict[str, str] = field(default_factory=dict)
    rows: list[Result] = field(default_factory=list)
    seconds: float = 0.0
    interrupted: bool = False

    def has_failed(self) -> bool:
        """By a wrong answer of anygpu's, or an error other than a lack of memory."""
        return any(row.ours.wrong_at or row.ours.problem not in (None, OUT_OF_MEMORY) for row in self.rows)


def _scaled(value: float, units: dict[str, float]) -> str:
    """To three digits, in the largest of the ascending `units` that it reaches."""
    value = float(f"{value:.3g}")
    unit = next((unit for unit in reversed(units) if value >= units[unit]), next(iter(units)))
    return f"{value / units[unit]:g} {unit}"


def _time(seconds: float) -> str:
    return _scaled(seconds, {"us": 1e-6, "ms": 1e-3, "s": 1})


def _rate(rate: float, unit: str) -> str:
    if unit in ("B", "FLOP"):
        return _scaled(rate, {f"M{unit}/s": 1e6, f"G{unit}/s": 1e9, f"T{unit}/s": 1e12})
    return f"{float(f'{rate:.3g}'):,.10g} {unit}s/s"


def _cell(cell: Cell, ours: Cell) -> str:
    text = _time(cell.seconds) if cell.seconds else str(cell.problem)
    if cell.wrong_at:
        return f"**WRONG** ({text})"
    if cell is not ours and cell.seconds and ours.seconds and not ours.wrong_at:
        return f"{text} ({float(f'{cell.seconds / ours.seconds:.2g}'):g}x)"
    return text


def _line(row: Result) -> list[str]:
    ours = row.ours
    rate = _rate(row.work / ours.seconds, row.unit) if ours.seconds and not ours.wrong_at else ""
    return [row.name, row.size, rate, *(_cell(cell, ours) for cell in row.cells.values())]


def _table(report: Report) -> list[str]:
    """Padded, so that it can be read in a terminal too."""
    lines = [["workload", "size", "anygpu's rate", *report.devices], *map(_line, report.rows)]
    widths = [max(4, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width if at < 2 else "-" * (width - 1) + ":" for at, width in enumerate(widths)])
    padded = (
        [text.ljust(widths[at]) if at < 2 else text.rjust(widths[at]) for at, text in enumerate(line)]
        for line in lines
    )
    return [f"| {' | '.join(line)} |" for line in padded]


def _notes(row: Result) -> list[str]:
    notes = []
    for name, cell in row.cells.items():
        where = f"- {row.name}, on {name}:"
        if cell.reason:
            notes.append(f"{where} `{cell.reason.replace('`', '')}`")
        if cell.wrong_at:
            notes.append(f"{where} differs from the CPU at {cell.wrong_at}")
        elif cell.seconds and name != "cpu" and cell.checked_at != row.size:
            extent = f"only up to {cell.checked_at}" if cell.checked_at else "at no size"
            notes.append(f"{where} compared with the CPU {extent}")
    return notes


def _device(name: str, facts: dict[str, Any]) -> list[str]:
    details = dict(facts)
    if "features" in details:
        details["features"] = ", ".join(details["features"])
        details["tuned"] = "; ".join(f"{kind} as {row}" for kind, row in details["tuned"].items()) or "no"
    if "memory_mib" in details:
        details["memory"] = f"{details.pop('memory_mib')} MiB, {details.pop('free_mib')} free"
    return [f"- **{name}**: {details.pop('name')}", *(f"  - {key}: {text}" for key, text in details.items())]


def as_markdown(report: Report) -> str:
    lines = [line for name, facts in report.devices.items() for line in _device(name, facts)]
    lines += [f"- **{name}** cannot be used: {reason}" for name, reason in report.unusable.items()]
    lines.append("- " + ", ".join(f"{name} {text}" for name, text in report.versions.items()))
    lines += [f"- `{name}={text}`" for name, text in report.settings.items()]
    lines += ["", *_table(report), ""]
    ending = "Interrupted after" if report.interrupted else "The run took"
    first = _time(max(row.ours.slowest_first_seconds for row in report.rows))
    lines.append("Times are for one call. Above 1x, anygpu is the faster.")
    lines.append(
        f"{ending} {report.seconds:.0f} s. anygpu's slowest first call, with compiling, took {first}."
    )
    if notes := [note for row in report.rows for note in _notes(row)]:
        lines += ["", *notes]
    return "\n".join(lines).encode("ascii", "backslashreplace").decode()


def as_json(report: Report) -> str:
    return json.dumps(asdict(report), indent=2)
