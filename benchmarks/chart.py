"""Results as a chart: for each row, a bar from parity to the ratio against the best peer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Results
from benchmarks.row import DIRECTIONS, Direction

_AHEAD, _BEHIND, _INK, _FAINT = "#2a78b8", "#d9722b", "#24292f", "#6e7781"


def draw(results: Results, backend: str, path: Path) -> None:
    """Writes the chart in the format that the path's suffix names."""
    directions = [direction for direction in DIRECTIONS if results.races_in(direction)]
    rows = list(dict.fromkeys(race.row for race in results.races if race.board in DIRECTIONS))
    ratios = [1.0, *(ratio for direction in directions for ratio in results.ratios(direction, backend))]
    margin = 0.18 * max(max(ratios) - min(ratios), 0.2)  # Room for the labels.
    # Text stays text and ids are fixed, so that an SVG is small and the same results give the same file.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "jaxflash"}):
        figure = Figure(figsize=(9, 1.3 + 0.22 * len(rows)), layout="constrained")
        panels = figure.subplots(1, len(directions), sharex=True, sharey=True, squeeze=False)[0]
        for panel, direction in zip(panels, directions, strict=True):
            _draw_panel(panel, results, backend, direction, rows)
        panels[0].set_xlim(min(ratios) - margin, max(ratios) + margin)
        panels[0].set_ylim(len(rows) - 0.4, -0.6)
        panels[0].set_yticks(range(len(rows)), rows)
        title = f"jaxflash ({backend}): speed relative to the fastest peer on each row"
        figure.suptitle(title, color=_INK, fontsize=12, fontweight="bold")
        caption = f"{results.device}, bf16. Above 1, jaxflash is faster. The fastest peer is named in grey."
        figure.supxlabel(caption, color=_FAINT, fontsize=9)
        figure.savefig(path, dpi=120, metadata={"Date": None})


def _draw_panel(panel: Axes, results: Results, backend: str, direction: Direction, rows: list[str]) -> None:
    for race in results.races_in(direction):
        y, ratio = rows.index(race.row), results.ratio(race, backend)
        if ratio is None:
            _label(
                panel, "failed" if race.outcomes[backend].failed else "no peer", 1, y, side=1, color=_BEHIND
            )
            continue
        side = 1 if ratio >= 1 else -1
        panel.barh(y, ratio - 1, left=1, height=0.7, color=_AHEAD if side > 0 else _BEHIND)
        _label(panel, f"{ratio:.2f}", ratio, y, side, _INK)
        _label(panel, results.best_peer(race) or "", 1, y, -side, _FAINT)
    mean = results.geometric_mean(direction, backend)
    panel.set_title(direction.capitalize() + (f": geometric mean {mean:.2f}" if mean else ""), color=_INK)
    panel.axvline(1, color=_INK, linewidth=0.8)
    panel.grid(color="#eef0f2")
    panel.set_axisbelow(True)
    panel.tick_params(length=0, colors=_INK)
    panel.spines[:].set_visible(False)


def _label(panel: Axes, text: str, x: float, y: float, side: int, color: str) -> None:
    align = "left" if side > 0 else "right"
    panel.annotate(
        text, (x, y), (3 * side, 0), textcoords="offset points", ha=align, va="center", color=color
    )
