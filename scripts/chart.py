#!/usr/bin/env python3
"""Draws the race's summary table as an SVG chart.

    cargo bench --bench race | scripts/chart.py > docs/race.svg

Any text will do that holds the race's "CPU:" line and its summary, such as a page of the manual.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from html import escape

WIDTH = 760
LEFT, RIGHT, TOP, ROW_HEIGHT = 150, 190, 92, 24
PLOT_WIDTH = WIDTH - LEFT - RIGHT
MET, MISSED, INK, FAINT = "#2b7bba", "#d9730d", "#24292f", "#57606a"
# In targets. One row that is far off must not squeeze all the others.
LONGEST_BAR = 2.0
COLUMNS = ("row", "ratio", "target", "worst cell", "result", "hand-emitted ratio")


@dataclass(frozen=True)
class Row:
    name: str
    ratio: float
    target: float
    worst_cell: float
    met: bool
    hand_emitted: float | None


def cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().strip("|").split("|")]


def read_summary(lines: list[str]) -> list[Row]:
    """The rows that have a target and were not skipped."""
    starts = (index for index, line in enumerate(lines) if set(COLUMNS) <= set(cells(line)))
    start = next(starts, len(lines))
    rows = []
    for line in lines[start + 2 :]:
        if not line.startswith("|"):
            break
        row = dict(zip(cells(lines[start]), cells(line)))
        name, ratio, target, worst, result, hand = (row.get(column, "") for column in COLUMNS)
        if target and result != "skipped":
            hand_emitted = float(hand) if hand else None
            met = result == "met"
            rows.append(Row(name, float(ratio), float(target), float(worst), met, hand_emitted))
    if not rows:
        raise ValueError("the input has no summary table with a ratio in it")
    if any(row.target <= 0 for row in rows):
        raise ValueError("a target is not positive")
    return rows


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y - 8:.1f}" width="{width:.1f}" height="16" fill="{colour}"/>'


def diamond(x: float, y: float) -> str:
    return f'<path d="M{x:.1f} {y - 6:.1f}l6 6l-6 6l-6 -6z" fill="white" stroke="{INK}"/>'


def cut(x: float, y: float) -> str:
    """A gap in a bar that is longer than it is drawn."""
    return f'<path d="M{x:.1f} {y - 9:.1f}h5l-6 18h-5z" fill="white"/>'


def draw(rows: list[Row], cpu: str) -> str:
    """Targets run from 0.25 to 12, so each bar is drawn as a share of its own."""
    longest = max(max(row.ratio, row.hand_emitted or 0, row.target) / row.target for row in rows)
    target_width = PLOT_WIDTH / min(longest, LONGEST_BAR)
    bottom = TOP + ROW_HEIGHT * len(rows)
    height, legend = bottom + 48, bottom + 26
    title = "picache's time divided by its peer's, scaled to the target: shorter is better"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img" '
        f'font-family="sans-serif" font-size="13" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        text(16, 28, title, 'font-size="16" font-weight="bold"'),
        text(16, 48, cpu, f'fill="{FAINT}"'),
        text(LEFT + target_width, TOP - 12, "each row's target", 'text-anchor="end"'),
        text(WIDTH - 16, TOP - 12, "ratio / target (worst cell)", 'text-anchor="end"'),
    ]
    for index, row in enumerate(rows):
        y, scale = TOP + ROW_HEIGHT * (index + 0.5), target_width / row.target
        figures = f"{row.ratio:.2f} / {row.target:.2f} ({row.worst_cell:.2f})"
        parts += [
            text(LEFT - 10, y + 4, row.name, 'text-anchor="end"'),
            bar(LEFT, y, min(row.ratio * scale, PLOT_WIDTH), MET if row.met else MISSED),
            text(WIDTH - 16, y + 4, figures, 'text-anchor="end"'),
        ]
        if row.ratio > LONGEST_BAR * row.target:
            parts.append(cut(LEFT + PLOT_WIDTH - 16, y))
        if row.hand_emitted is not None:
            parts.append(diamond(LEFT + min(row.hand_emitted * scale, PLOT_WIDTH), y))
    parts += [
        f'<path d="M{LEFT + target_width:.1f} {TOP - 4}V{bottom + 4}" stroke="{INK}" '
        'stroke-dasharray="4 3"/>',
        bar(LEFT, legend, 16, MET),
        text(LEFT + 22, legend + 4, "met"),
        bar(LEFT + 80, legend, 16, MISSED),
        text(LEFT + 102, legend + 4, "missed"),
        diamond(LEFT + 186, legend),
        text(LEFT + 200, legend + 4, "hand-emitted code of the best shape"),
        "</svg>",
    ]
    return "\n".join(parts)


def main() -> None:
    lines = sys.stdin.read().splitlines()
    try:
        rows = read_summary(lines)
    except ValueError as why:
        sys.exit(f"scripts/chart.py: {why}")
    cpu = next((line for line in lines if line.startswith("CPU: ")), None)
    if cpu is None:
        sys.exit('scripts/chart.py: the input has no "CPU:" line')
    print(draw(rows, cpu))


if __name__ == "__main__":
    main()
