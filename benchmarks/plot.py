"""Draws the headline plot from what `run.py --json` wrote, and prints its tables in Markdown.

    python benchmarks/plot.py results.json docs/images/performance.svg

It needs matplotlib for the plot, and no GPU. Without the second path it only prints.
"""

from __future__ import annotations

import argparse
import io
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tilec.cli.output import write_output

Results = Mapping[str, Any]
_COLOURS = {"tilec": "#0b6bcb", "Triton": "#e8890c", "torch.compile": "#8a8f98"}


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(heading) - text_columns)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (heading, rule, *rows))


def _peers(group: Results, rows: Results) -> str:
    names = (rows[name].get("peer_name", "").split(",")[0] for name in group["rows"])
    return ", ".join(dict.fromkeys(filter(None, names)))


def _row_cells(name: str, row: Results, others: Sequence[str]) -> list[str]:
    if "error" in row:
        return [f"`{name}`", "failed", *[""] * (len(others) + 4)]
    rates = [row["tilec"], row["peer"], *map(row.get("others", {}).get, others)]
    figures = ["" if rate is None else f"{rate:.{int(rate < 100)}f}" for rate in rates]
    return [f"`{name}`", row["peer_name"], row["unit"], *figures, f"{row['ratio']:.2f}"]


def markdown(results: Results) -> str:
    rows, groups = results["rows"], results["groups"]
    summary = [
        [
            group["title"] + f" ({group['failed']} failed)" * (group["failed"] > 0),
            _peers(group, rows),
            str(len(group["rows"])),
            *(f"{group[key]:.2f}" if group[key] else "" for key in ("mean", "worst")),
        ]
        for group in groups
    ]
    parts = [
        f"{results['machine']}.",
        _table(["work", "peer", "rows", "geometric mean", "worst"], summary, 2),
    ]
    for group in groups:
        others = sorted({column for name in group["rows"] for column in rows[name].get("others", {})})
        lines = [_row_cells(name, rows[name], others) for name in group["rows"]]
        heading = ["row", "peer", "unit", "tilec", "peer's", *others, "ratio"]
        parts += [f"### {group['title']}", _table(heading, lines, 3)]
    return "\n\n".join(parts)


def _ratios(row: Results) -> dict[str, float]:
    others = {column: rate / row["peer"] for column, rate in row.get("others", {}).items()}
    return {} if "error" in row else {"tilec": row["ratio"], **others}


def svg(results: Results) -> bytes:
    """A line for each group: a bar to tilec's geometric mean, and a dot for every row, so losses show."""
    import matplotlib
    from matplotlib.figure import Figure

    rows, groups = results["rows"], results["groups"]
    figure = Figure(figsize=(11, 1.4 + 0.24 * len(groups)), layout="constrained")
    axes = figure.subplots()
    means = [group["mean"] for group in groups]
    gains = [mean and mean - 1 for mean in means]  # a group whose rows all failed has no bar
    axes.barh(range(len(groups)), gains, left=1, height=0.7, color=_COLOURS["tilec"], alpha=0.2)
    for (column, colour), offset in zip(_COLOURS.items(), (-0.17, 0.06, 0.22)):
        dots = [
            (ratios[column], line + offset)
            for line, group in enumerate(groups)
            for name in group["rows"]
            if column in (ratios := _ratios(rows[name]))
        ]
        if dots:
            axes.scatter(*zip(*dots), s=18 if column == "tilec" else 9, color=colour, label=column, zorder=3)
    axes.axvline(1, color="#333333", linewidth=1)
    axes.set_yticks(range(len(groups)), [f"{group['title']} / {_peers(group, rows)}" for group in groups])
    axes.secondary_yaxis("right").set_ticks(range(len(groups)), [f"{mean:.2f}" for mean in means])
    axes.set_xscale("log", base=2)  # a few rows are ten times as fast as their peers
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.set_xlabel("speed over the peer's; a dot is a shape, a bar their geometric mean")
    figure.suptitle(results["machine"], fontsize=10)
    figure.legend(loc="outside lower center", ncols=len(_COLOURS), frameon=False)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "tilec"}):  # equal results give an equal file
        figure.savefig(image, format="svg", metadata={"Date": None})
    return image.getvalue()


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=Path, help="a file from `run.py --json`")
    parser.add_argument("plot", type=Path, nargs="?", help="the SVG file to write")
    options = parser.parse_args(arguments)
    try:
        results = json.loads(options.results.read_bytes())
        tables = markdown(results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.exit(1, f"error: {options.results} holds no results of `run.py --json` ({error})\n")
    if options.plot:
        try:
            write_output(options.plot, svg(results))
        except ImportError:
            parser.exit(1, "error: the plot needs matplotlib: pip install matplotlib\n")
    print(tables)
    return 0


if __name__ == "__main__":
    sys.exit(main())
