"""Bar charts, drawn like the line charts of a plan's page."""

from collections.abc import Mapping

from orlop.cli.charts import COLOURS, TOP, WIDTH, svg, svg_text

BAR_MARGIN = 80


def bar_chart(bars: Mapping[str, Mapping[str, float]], label: str) -> str:
    """For each name, a bar in each group that it has a value for. All share one scale."""
    groups = dict.fromkeys(group for values in bars.values() for group in values)
    largest = max((value for values in bars.values() for value in values.values()), default=0)
    scale = (WIDTH - 2 * BAR_MARGIN) / (largest or 1)
    shapes, y = [svg_text(0, 36, label, "start")], TOP
    for index, name in enumerate(bars):
        colour = COLOURS[index % len(COLOURS)]
        shapes.append(svg_text(index * WIDTH // len(bars), 14, f"● {name}", "start", colour))
    for group in groups:
        shapes.append(svg_text(BAR_MARGIN - 8, y + 10, group, "end"))
        for index, values in enumerate(bars.values()):
            if group in values:
                width, colour = round(values[group] * scale, 1), COLOURS[index % len(COLOURS)]
                shapes += [
                    f'<path d="M{BAR_MARGIN} {y}h{width}v11h-{width}z" fill="{colour}"/>',
                    svg_text(round(BAR_MARGIN + width + 5), y + 10, figure(values[group]), "start"),
                ]
                y += 13
        y += 9
    return svg(shapes, y, label)


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"
