"""Results as text: a line for each row, and a summary of each group beside its targets."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.case import TORCH_COMPILE, TRITON
from benchmarks.isolation import Result
from benchmarks.table import GROUPS, Group

_OTHERS = {TRITON: "Triton", TORCH_COMPILE: "t.comp"}


def heading(with_others: bool) -> str:
    others = "".join(f"{label:>7}" for label in _OTHERS.values()) * with_others
    return f"{'row':<40}{'tilec':>7}{'peer':>7}{others}  {'unit':<8}{'ratio':>5}{'µs':>8}{'regs':>5}  against"


def row_line(name: str, result: Result, with_others: bool) -> str:
    if "error" in result:
        return f"{name:<40}FAILED: {result['error']}"
    rates = [result["tilec"], result["peer"], *map(result.get("others", {}).get, list(_OTHERS) * with_others)]
    figures = "".join(f"{'-':>7}" if rate is None else f"{rate:>7.{int(rate < 100)}f}" for rate in rates)
    line = f"{name:<40}{figures}  {result['unit']:<8}{result['ratio']:>5.2f}"
    if "microseconds" not in result:
        return f"{line}{'':>13}  {result['peer_name']}"
    remarks = [result["peer_name"], *result["assembler_notes"]]
    remarks += [f"{result['launches']} launches"] * (result["launches"] > 1)
    remarks += [f"estimated {x:.1f} µs" for x in filter(None, [result.get("estimated_microseconds")])]
    remarks += [f"spills {result['spill_bytes']} bytes"] * (result["spill_bytes"] > 0)
    remarks += [f"{column} failed: {problem}" for column, problem in result["others_failed"].items()]
    return f"{line}{result['microseconds']:>8.1f}{result['registers']:>5}  {'; '.join(remarks)}"


def estimates_line(results: Mapping[str, Result]) -> str:
    timed = [result for result in results.values() if "microseconds" in result]
    ratios = [x["estimated_microseconds"] / x["microseconds"] for x in timed if "estimated_microseconds" in x]
    near, unknown = sum(0.5 <= ratio <= 2 for ratio in ratios), len(timed) - len(ratios)
    return f"explain is within a factor of 2 on {near} of {len(timed)} rows; {unknown} have no estimate"


def summaries(results: Mapping[str, Result], groups: Sequence[Group] = GROUPS) -> list[dict[str, Any]]:
    """One for each group with a row among the results. A failed row misses any target."""
    found = []
    for group in groups:
        names = [name for name in group.rows if name in results]
        ratios = {name: results[name]["ratio"] for name in names if "error" not in results[name]}
        if not names:
            continue
        mean = statistics.geometric_mean(ratios.values()) if ratios else 0
        worst = min(ratios.values(), default=0)
        tenth = sorted(ratios.values())[len(ratios) // 10] if ratios else 0  # nine in ten reach it
        found.append(
            {
                "title": group.title,
                "rows": names,
                "all_rows": len(group.rows),
                "failed": len(names) - len(ratios),
                "mean": mean,
                "tenth": tenth,
                "worst": worst,
                "tenth_target": group.tenth,
                "mean_target": group.mean,
                "worst_target": group.worst,
                "met": len(ratios) == len(names)
                and mean >= (group.mean or 0)
                and tenth >= (group.tenth or 0)
                and worst >= (group.worst or 0),
            }
        )
    return found


_FIGURES = ("mean", "tenth", "worst")
SUMMARY_HEADING = f"{'group':<24}{'rows':>8}" + "".join(f"{figure:>7}{'target':>7}" for figure in _FIGURES)


def summary_line(summary: Mapping[str, Any]) -> str:
    figures = [summary[key] for figure in _FIGURES for key in (figure, f"{figure}_target")]
    has_target = any(summary[f"{figure}_target"] for figure in _FIGURES)
    verdict = "" if not has_target else "met" if summary["met"] else "MISSED"
    failed = f" ({summary['failed']} failed)" * (summary["failed"] > 0)
    count = f"{len(summary['rows'])}/{summary['all_rows']}"
    columns = "".join(f"{figure:>7.2f}" if figure else f"{'-':>7}" for figure in figures)
    return f"{summary['title']:<24}{count:>8}{columns}  {verdict}{failed}".rstrip()
