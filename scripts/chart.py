#!/usr/bin/env python3
"""Draws the race's summary as an SVG chart.

    scripts/chart.py < docs/performance.md > docs/pictures/race.svg

The input is any text that holds what the race prints: its "CPU:" line and its summary tables.
A row that has a peer gets a bar from 1 to its ratio, on a log scale. A row that compares picache
with itself is neither a win nor a loss, so it gets its figures and no bar.
"""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass, field
from html import escape

WIDTH = 880
MARGIN = 20
PLOT_LEFT, PLOT_RIGHT = 380, 750
RATIO_COLUMN, WORST_COLUMN = 800, WIDTH - MARGIN
BAR_ROW_HEIGHT, PLAIN_ROW_HEIGHT = 34, 21
TITLE = "picache's time, divided by the time of its peer"

# The chart paints its own background, so it is legible even where a page's theme is not the one
# that the browser reports.
STYLE = """<style>
text { font-family: Helvetica, Arial, sans-serif; font-size: 13px; fill: #1f2328 }
.title { font-size: 18px } .bold { font-weight: bold } .small { font-size: 11.5px }
.end { text-anchor: end } .middle { text-anchor: middle }
.page { fill: #ffffff } .faint { fill: #59636e }
.faster { fill: #0969da } .slower { fill: #bc4c00 }
.grid { stroke: #d8dee4 } .ink { stroke: #1f2328 } .ring { fill: #ffffff }
@media (prefers-color-scheme: dark) {
text { fill: #f0f6fc } .page { fill: #0d1117 } .faint { fill: #9198a1 }
.faster { fill: #58a6ff } .slower { fill: #f0883e }
.grid { stroke: #30363d } .ink { stroke: #f0f6fc } .ring { fill: #0d1117 }
}
</style>"""


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    against: str
    ratio: float
    highest_cell: float


@dataclass
class Group:
    title: str
    has_peer: bool
    rows: list[Row] = field(default_factory=list)


@dataclass(frozen=True)
class Scale:
    """The log scale of the bars."""

    lowest: float
    highest: float

    @staticmethod
    def covering(rows: list[Row]) -> Scale:
        """Always reaches from a half to two, so that both sides have a label."""
        ratios = [0.5, 2.0] + [row.ratio for row in rows] + [row.highest_cell for row in rows]
        return Scale(min(ratios) / 1.2, max(ratios) * 1.2)

    def x(self, ratio: float) -> float:
        share = math.log(ratio / self.lowest) / math.log(self.highest / self.lowest)
        return PLOT_LEFT + share * (PLOT_RIGHT - PLOT_LEFT)

    def ticks(self) -> list[float]:
        first, last = math.ceil(math.log2(self.lowest)), math.floor(math.log2(self.highest))
        return [2.0**power for power in range(first, last + 1)]


def read_row(cells: dict[str, str], has_peer: bool) -> Row:
    against, highest = ("peer", "worst cell") if has_peer else ("baseline", "highest cell")
    try:
        words = cells["row"], cells["what is timed"], cells[against]
        row = Row(*words, float(cells["ratio"]), float(cells[highest]))
    except (KeyError, ValueError) as why:
        raise ValueError(f"cannot read the row {cells['row']}: {why}") from why
    if not (0 < row.ratio < math.inf and 0 < row.highest_cell < math.inf):
        raise ValueError(f"the row {row.name} has a ratio that a log scale cannot show")
    return row


def read_groups(lines: list[str]) -> list[Group]:
    """Each summary table, named by the heading above it, without the rows that were skipped."""
    groups: list[Group] = []
    heading = ""
    columns: list[str] = []  # Empty outside a summary table.
    for line in lines:
        values = [value.strip() for value in line.replace("`", "").strip().strip("|").split("|")]
        if not line.startswith("|"):
            columns = []
            if line.startswith("#"):
                heading = line.lstrip("# ")
        elif values[:2] == ["row", "what is timed"]:
            columns = values
            groups.append(Group(heading, has_peer="peer" in columns))
        elif columns and not line.startswith("|-") and "skipped" not in values:
            groups[-1].rows.append(read_row(dict(zip(columns, values)), groups[-1].has_peer))
    groups = [group for group in groups if group.rows]
    if not groups:
        raise ValueError("the input has no summary table with a ratio in it")
    return groups


class Chart:
    """Draws from the top down. `y` is the bottom of what has been drawn."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.parts: list[str] = []
        self.y = 0.0

    def text(self, x: float, y: float, words: str, style: str = "") -> None:
        self.parts.append(f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{escape(words)}</text>')

    def line(self, x1: float, y1: float, x2: float, y2: float, style: str) -> None:
        self.parts.append(f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" class="{style}"/>')

    def bar(self, x1: float, x2: float, y: float, style: str) -> None:
        place = f'x="{min(x1, x2):.1f}" y="{y - 8:.1f}" width="{abs(x2 - x1):.1f}" height="16"'
        self.parts.append(f'<rect {place} class="{style}"/>')

    def ring(self, x: float, y: float) -> None:
        self.parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" class="ring ink"/>')

    def header(self, cpu: str) -> None:
        self.text(MARGIN, 34, TITLE, "title bold")
        self.text(MARGIN, 54, f"The scale is logarithmic. {cpu}", "faint")
        self.bar(MARGIN, MARGIN + 16, 78, "faster")
        self.text(MARGIN + 22, 82, "picache is faster")
        self.bar(MARGIN + 140, MARGIN + 156, 78, "slower")
        self.text(MARGIN + 162, 82, "picache is slower")
        self.ring(MARGIN + 290, 78)
        legend = "the worst cell: the variant of that work in which picache does worst"
        self.text(MARGIN + 300, 82, legend)
        self.y = 86

    def heading(self, title: str, last_column: str) -> None:
        self.line(MARGIN, self.y + 12, WIDTH - MARGIN, self.y + 12, "grid")
        self.y += 34
        self.text(MARGIN, self.y, title, "bold")
        self.text(RATIO_COLUMN, self.y, "ratio", "faint small end")
        self.text(WORST_COLUMN, self.y, last_column, "faint small end")

    def figures(self, row: Row, y: float) -> None:
        self.text(RATIO_COLUMN, y, f"{row.ratio:.2f}", "bold end")
        self.text(WORST_COLUMN, y, f"{row.highest_cell:.2f}", "faint end")

    def group_with_bars(self, group: Group) -> None:
        self.heading(group.title, "worst")
        top = self.y + 6
        bottom = top + BAR_ROW_HEIGHT * len(group.rows)
        for tick in self.scale.ticks():
            x = self.scale.x(tick)
            self.text(x, self.y, f"{tick:g}", "bold middle" if tick == 1 else "faint small middle")
            self.line(x, top, x, bottom, "ink" if tick == 1 else "grid")
        for index, row in enumerate(group.rows):
            y = top + BAR_ROW_HEIGHT * (index + 0.5)
            self.text(MARGIN, y - 1, row.work)
            self.text(MARGIN, y + 12, f"against {row.against} ({row.name})", "faint small")
            end, worst = self.scale.x(row.ratio), self.scale.x(row.highest_cell)
            self.bar(self.scale.x(1), end, y, "faster" if row.ratio < 1 else "slower")
            self.line(end, y, worst, y, "ink")
            self.ring(worst, y)
            self.figures(row, y + 4)
        self.y = bottom

    def group_without_bars(self, group: Group) -> None:
        self.heading(f"{group.title}: there is no peer, so these are not wins or losses", "highest")
        for row in group.rows:
            self.y += PLAIN_ROW_HEIGHT
            self.text(MARGIN, self.y, row.work)
            self.text(PLOT_LEFT, self.y, f"against {row.against} ({row.name})", "faint small")
            self.figures(row, self.y)

    def svg(self) -> str:
        size = f'width="{WIDTH}" height="{self.y + MARGIN:.0f}"'
        view = f'viewBox="0 0 {WIDTH} {self.y + MARGIN:.0f}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {view} role="img">'
        page = f'<rect {size} rx="6" class="page"/>'
        title = f"<title>{escape(TITLE)}</title>"
        return "\n".join([opening, title, STYLE, page, *self.parts, "</svg>"])


def draw(groups: list[Group], cpu: str) -> str:
    chart = Chart(Scale.covering([row for group in groups if group.has_peer for row in group.rows]))
    chart.header(cpu)
    for group in groups:
        if group.has_peer:
            chart.group_with_bars(group)
        else:
            chart.group_without_bars(group)
    return chart.svg()


def main() -> None:
    lines = sys.stdin.read().splitlines()
    try:
        groups = read_groups(lines)
    except ValueError as why:
        sys.exit(f"scripts/chart.py: {why}")
    cpu = next((line for line in lines if line.startswith("CPU: ")), None)
    if cpu is None:
        sys.exit('scripts/chart.py: the input has no "CPU:" line')
    print(draw(groups, cpu))


if __name__ == "__main__":
    main()
