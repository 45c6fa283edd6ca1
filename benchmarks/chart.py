"""Draws reports of `compare.py --json` as ratios to the best peer: chart.py LABEL=REPORT ... > chart.svg"""

import json
import sys
from html import escape
from pathlib import Path

LEFT, TOP, ROW, BAR, UNIT = 270, 62, 40, 14, 170
COLORS = {"prompt": "#2563eb", "decode": "#d97706"}


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(content)}</text>'


def main() -> None:
    named = [argument.rpartition("=") for argument in sys.argv[1:]]
    reports = {label: json.loads(Path(path).read_text()) for label, _, path in named}
    if not reports:
        sys.exit(__doc__)
    title = "Speed against the fastest peer: {cpu}, {instruction_set}, {threads} threads"
    shapes = [text(12, 24, title.format_map(next(iter(reports.values()))), 'font-weight="bold"')]
    shapes += [text(12 + 84 * index, 44, f"■ {test}", f'fill="{COLORS[test]}"') for index, test in enumerate(COLORS)]
    width, height = 0.0, TOP + ROW * len(reports)
    for row, (label, report) in enumerate(reports.items()):
        y = TOP + ROW * row
        shapes.append(text(LEFT - 10, y + BAR * len(report["cells"]) / 2 + 5, label, 'text-anchor="end"'))
        for cell in report["cells"]:
            ratio = cell["ratios"][cell["best_peer"]]["median"]
            length, color = ratio * UNIT, COLORS[cell["test"]]
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="{BAR - 1}" fill="{color}"/>')
            shapes.append(text(LEFT + length + 6, y + BAR - 3, f"{ratio:.2f}×"))
            width, y = max(width, LEFT + length + 60), y + BAR
    shapes.append(f'<path d="M{LEFT + UNIT} {TOP - 10}V{height - 8}" stroke="black" stroke-dasharray="3"/>')
    shapes.append(text(LEFT + UNIT, TOP - 16, "fastest peer", 'text-anchor="middle"'))

    style = f'width="{width:.0f}" height="{height}" font-family="sans-serif" font-size="13"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {style}>')
    print('<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
