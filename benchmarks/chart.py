"""The benchmark's ratios as bars on a logarithmic axis, in SVG."""

import math
from html import escape

WIDTH, ROW, EVEN, PER_DOUBLING = 820, 15, 490, 78


def x_of(ratio: float) -> float:
    return EVEN + PER_DOUBLING * math.log2(ratio)


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'
    )


def draw(ratios: dict[str, dict[str, float]], baseline: str) -> str:
    bars, y = [], 50
    for group, rows in ratios.items():
        bars.append(text(8, y + 11, group, weight="bold"))
        for name, ratio in rows.items():
            left, right = sorted([EVEN, x_of(ratio)])
            colour = "#2b7bba" if ratio >= 1 else "#d9722b"
            bars += [
                text(90, y + 11, name),
                f'<rect x="{left:.1f}" y="{y + 2}" width="{right - left:.1f}" height="11" fill="{colour}"/>',
                text(right + 4, y + 11, f"{ratio:.2f}"),
            ]
            y += ROW
        y += ROW // 2
    axis = [text(EVEN, 18, f"{baseline}'s time over anygpu's: above 1, anygpu is faster", "middle", "bold")]
    for tick in 0.25, 0.5, 1, 2, 4, 8:
        axis.append(f'<path d="M{x_of(tick):.0f} 44V{y}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        axis.append(text(x_of(tick), 39, f"{tick}x", "middle"))
    font = 'font-family="sans-serif" font-size="11"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 8}" {font}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *axis, *bars, "</svg>\n"])
