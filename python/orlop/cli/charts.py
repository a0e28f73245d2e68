"""Line charts as SVG, with no script and nothing to fetch."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from ..errors import printable

COLOURS = ("#2a78d6", "#d9662b", "#1b9e77", "#9467bd", "#c2417f")
WIDTH, HEIGHT = 640, 320
LEFT, RIGHT, TOP, BOTTOM = 56, 24, 52, 44

Point = tuple[float, float]


def safe(text: object) -> str:
    """Names come from files that anyone may have written."""
    return escape(printable(str(text)))


def line_chart(
    lines: Mapping[str, Sequence[Point]],
    x_label: str,
    y_label: str,
    marks: Mapping[str, float] | None = None,
) -> str:
    """Both axes start at zero. Each of `marks` is a labelled upright line."""
    marks = marks or {}
    points = [point for line in lines.values() for point in line]
    x_ticks = _ticks(max([x for x, _ in points] + list(marks.values()), default=1))
    y_ticks = _ticks(max((y for _, y in points), default=1))
    floor = HEIGHT - BOTTOM

    def across(x: float) -> float:
        return round(LEFT + x / x_ticks[-1] * (WIDTH - LEFT - RIGHT), 1)

    def up(y: float) -> float:
        return round(floor - y / y_ticks[-1] * (floor - TOP), 1)

    shapes = [
        svg_text((LEFT + WIDTH - RIGHT) / 2, HEIGHT - 6, x_label),
        svg_text(0, 36, y_label, "start"),
    ]
    for y in y_ticks:
        shapes.append(f'<path d="M{LEFT} {up(y)}H{WIDTH - RIGHT}" stroke="#8884"/>')
        shapes.append(svg_text(LEFT - 8, up(y) + 4, f"{y:g}", "end"))
    shapes += [svg_text(across(x), floor + 18, f"{x:.9g}") for x in x_ticks]
    for row, (name, x) in enumerate(marks.items()):
        shapes.append(f'<path d="M{across(x)} {TOP}V{floor}" stroke="#888" stroke-dasharray="4"/>')
        side, anchor = (-5, "end") if across(x) > WIDTH / 2 else (5, "start")
        shapes.append(svg_text(across(x) + side, floor - 8 - 15 * row, name, anchor))
    for index, (name, line) in enumerate(lines.items()):
        colour = COLOURS[index % len(COLOURS)]
        path = " ".join(f"{across(x)},{up(y)}" for x, y in line)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [
            f'<circle cx="{across(x)}" cy="{up(y)}" r="2.5" fill="{colour}">'
            f"<title>{x:.9g}: {y:.4g}</title></circle>"
            for x, y in line
        ]
        if len(lines) > 1:
            shapes.append(svg_text(index * WIDTH // len(lines), 14, f"● {name}", "start", colour))
    return svg(shapes, HEIGHT, f"{y_label} against {x_label}")


def svg_text(x: float, y: float, words: str, anchor: str = "middle", fill: str = "#777") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{safe(words)}</text>'


def svg(shapes: Sequence[str], height: int, label: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
        f'aria-label="{safe(label)}" font-family="sans-serif" '
        f'font-size="13">{"".join(shapes)}</svg>\n'
    )


def _ticks(largest: float) -> list[float]:
    """Round steps from zero to just past `largest`."""
    largest = largest or 1
    unit = 10.0 ** math.floor(math.log10(largest / 7))
    step = next(unit * n for n in (1, 2, 5, 10) if largest / (unit * n) <= 7)
    return [step * n for n in range(math.ceil(largest / step) + 1)]
