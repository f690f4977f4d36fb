"""A comparison as a picture: a panel of bars for each row that has a target."""

import matplotlib
from matplotlib.figure import Figure

from benchmarks.page import number
from benchmarks.rows import OURS, PEERS

_COLUMNS = 2


def draw(results, path):
    rows = [row for row in results.rows if row.target]
    lines = -(-len(rows) // _COLUMNS)
    # Text stays text, and ids are fixed, so that the file is small and changes only where the figures do.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure(figsize=(11, 2.3 * lines), layout="constrained")
        for index, row in enumerate(rows, 1):
            _panel(figure.add_subplot(lines, _COLUMNS, index), results, row)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _panel(axes, results, row):
    values = {peer: value for peer in results.peers if (value := results.median(row, peer)) is not None}
    peers = sorted(values, key=values.get, reverse=not row.more_is_better)
    bars = axes.barh(
        [("hpc-workers " if peer in OURS[1:] else "") + PEERS[peer] for peer in peers],
        [values[peer] for peer in peers],
        color=["#0b62a4" if peer == "workers" else "#7fb2d9" if peer in OURS else "#b5b5b5" for peer in peers],
    )
    axes.bar_label(bars, [number(values[peer]) for peer in peers], padding=3)
    better = "more" if row.more_is_better else "less"
    axes.set_title(f"{row.title}\n{row.unit}, {better} is better", loc="left", fontsize=10)
    axes.set_ylim(len(peers) - len(results.peers) - 0.5, len(peers) - 0.5)
    axes.margins(x=0.18)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
