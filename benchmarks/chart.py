"""Draws docs/performance.svg from the first table in docs/performance.md."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
RIVALS = {"eager": "eager", "tuned": "eager, tuned malloc", "compile": "torch.compile"}


def first_table(page: Path) -> list[dict[str, str]]:
    rest = itertools.dropwhile(lambda line: not line.startswith("|"), page.read_text().splitlines())
    lines = itertools.takewhile(lambda line: line.startswith("|"), rest)
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def main() -> None:
    rows = first_table(DOCS / "performance.md")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortt"})
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    axes.grouped_bar(
        {label: [float(row[f"{rival} ÷ ortt"]) for row in rows] for rival, label in RIVALS.items()},
        tick_labels=[row["workload"].replace(" ", "\n") for row in rows],
    )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_ylabel("its time ÷ ORTModule's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
