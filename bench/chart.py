"""Draw the README's chart from the first CPU table in docs/performance.md: python -m bench.chart"""

import re
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"512-token prompt": "#0072b2", "Generation": "#e69f00", "16 sessions in all": "#009e73"}


def main() -> None:
    table = re.search(r"(?m)(^\|.*\n)+", (DOCS / "performance.md").read_text().partition("\n## CPU")[2])[0]
    rows = [[cell.strip(" `x") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]
    figure, places = Figure((8, 1 + 0.42 * len(rows)), layout="constrained"), np.arange(len(rows))
    axes = figure.subplots()
    for index, (title, colour) in enumerate(COLOURS.items()):
        bars = axes.barh(
            places + (index - 1) * 0.28, [float(row[3 + 3 * index]) for row in rows], 0.28, label=title, color=colour
        )
        axes.bar_label(bars, fmt="%.1fx", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(places, [row[0].replace(":", " ").replace("`", "") for row in rows])
    axes.set(xlabel="Times llama.cpp's tokens a second, on two AVX2 cores", ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "prism"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
