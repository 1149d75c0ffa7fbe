"""Short formulas for a binary's time, fitted to the cost model, by which a call from C picks one.

The model is too long to repeat in C. For one configuration, though, it is nearly a weighted sum of a few
counts: of waves, of blocks, of the trips of each, and of bytes.
"""

from __future__ import annotations

import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tilec.abi.menu import Menu, Workload
from tilec.abi.sizes import Size
from tilec.abi.variant import Choices
from tilec.cost import timing
from tilec.export import text
from tilec.hardware.cards import DataSheet

Estimate = tuple[tuple[float, Size], ...]  # each count, with its weight in microseconds

_IN_C = {
    "add": "{a} + {b}",
    "mul": "{a} * {b}",
    "min": "{a} < {b} ? {a} : {b}",
    "max": "{a} > {b} ? {a} : {b}",
    "mod": "{a} - floor({a} / {b}) * {b}",
    "floordiv": "floor({a} / {b})",
    "cdiv": "ceil({a} / {b})",
}
_SECTOR_AND_LINE_BYTES = 32, 128
_FOCUS = 4  # an error counts less where another binary is quicker anyway, by this power of the loss


def fitted(
    menus: Sequence[Menu],
    picked: Choices,
    card: DataSheet,
    sizes: timing.Table,
    seconds: np.ndarray,
    least: np.ndarray,
) -> Estimate:
    """To its `seconds` at these sizes, where the quickest binary takes `least`.

    No weight is negative, or the estimate could go anywhere at other sizes.
    """
    each = (_counts(menu.workload, timing.USUAL | dict(x), card) for menu, (_, x) in zip(menus, picked))
    counts = list(dict.fromkeys(count for found in each for count in found))
    importance = (least / seconds) ** _FOCUS
    columns = np.stack([_value(x, sizes) * importance / (seconds * 1e6) for x in counts], axis=1)
    scales, kept = np.maximum(columns.max(axis=0), 1e-300), list(range(len(counts)))
    while (weights := np.linalg.lstsq(columns[:, kept] / scales[kept], importance, rcond=1e-6)[0]).min() < 0:
        del kept[weights.argmin()]
    # Four digits, so that the file does not depend on the machine's linear algebra.
    return tuple((float(f"{x / scales[i]:.3e}"), counts[i]) for x, i in zip(weights, kept))


def picking_in_c(estimates: Sequence[Estimate], size_names: Sequence[str]) -> list[str]:
    """Statements that set `best` to the number of the least. They work in doubles, as sizes may be huge."""
    names: dict[str, str] = {}  # of the parts, which most estimates share

    def named(expression: str) -> str:
        return names.setdefault(expression, f"x{len(names)}")

    def leaf(x: str | int) -> str:
        return named(f"(double)sizes[{size_names.index(x)}]") if isinstance(x, str) else f"{x}.0"

    def apply(kind: str, a: str, b: str) -> str:
        if "/" in _IN_C[kind] and not re.fullmatch(r"[1-9]\d*\.0", b):
            b = apply("max", b, "1.0")
        expression = _IN_C[kind].format(a=a, b=b)
        return expression if kind == "mul" else named(expression)

    sums = [" + ".join(f"{weight} * {x.fold(leaf, apply)}" for weight, x in each) for each in estimates]
    lines = (line for x in sums for line in _wrapped(f"{x},"))
    return [
        *(f"const double {name} = {expression};" for expression, name in names.items()),
        *text.block("const double times[] =", lines, "};"),
        "int best = 0;",
        f"for (int i = 1; i < {len(estimates)}; i++) best = times[i] < times[best] ? i : best;",
    ]


def _wrapped(line: str) -> list[str]:
    return textwrap.wrap(line, text.WIDTH - 8, subsequent_indent="    ", break_on_hyphens=False)


def _value(count: Size, sizes: timing.Table) -> timing.Column:
    return timing.evaluated(count, lambda x: np.float64(sizes[x] if isinstance(x, str) else x))


def _counts(work: Workload, choice: Mapping[str, int], card: DataSheet) -> Iterator[Size]:
    multicast, split = choice["multicast"], choice["split_k"]
    line = work.column_tiles if choice["swapped"] != choice["multicast_a"] else work.row_tiles
    clusters = work.tiles
    if multicast > 1:
        clusters = Size.call("floordiv", work.tiles, line) * Size.call("cdiv", line, multicast)
    at_once = (
        card.multiprocessors // split
        if choice["bundled"]
        else timing.clusters_at_once(card, multicast * split)
    )
    waves = Size.call("cdiv", clusters, int(at_once))
    is_paired = work.is_paired and not choice["queued"] and split == 1
    together = max(choice["resident"], 1 + choice["ping_pong"], 1 + is_paired)
    transfers = (x for body in (*work.loops, work.epilogue) for x in body.transfers)
    counts = [Size.of(1), sum((x.total_bytes for x in transfers), Size.of(0))]
    for tiles in (clusters, waves, Size.call("cdiv", waves, together)):
        counts += [tiles, *(tiles * Size.call("cdiv", x.trips_of_two, 2 * split) for x in work.loops)]
    for loop in work.loops:  # rows that start within a sector, or within a line, cost more to fetch
        trips = Size.call("cdiv", loop.trips_of_two, 2 * split)
        for transfer, unit in itertools.product(loop.transfers, _SECTOR_AND_LINE_BYTES):
            straddles = Size.call("min", Size.call("mod", transfer.pitch_bytes, unit), 1)
            counts += [tiles * trips * straddles for tiles in (clusters, waves)]
    sides = {key: x for key, x in choice.items() if key.startswith("@")}
    return (count.substitute(sides) for count in counts)
