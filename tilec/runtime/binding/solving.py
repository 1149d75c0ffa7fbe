"""Finds the names in a kernel's dimensions from the lengths of its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tilec.abi.sizes import Size


@dataclass(frozen=True)
class Equation:
    tensor: str
    axis: int
    dimension: Size
    length: int


def solve(
    equations: Iterable[Equation], known: dict[str, int], wanted: Collection[str]
) -> dict[str, Equation]:
    """Adds to `known` each wanted name that follows from it, and returns the equation that gave each.

    An equation that has no whole solution is passed over; checking is left to the caller.
    """
    # Bare names go first, so that `N + 1` is blamed for disagreeing with `N`, and not the other way round.
    ordered = sorted(equations, key=lambda equation: not str(equation.dimension).isidentifier())
    sources: dict[str, Equation] = {}
    solved_before = -1
    while len(sources) > solved_before:
        solved_before = len(sources)
        for equation in ordered:
            unknown = [name for name in equation.dimension.symbols if name not in known]
            if len(unknown) == 1 and unknown[0] in wanted:
                value = _solution(equation, unknown[0], known)
                if value is not None:
                    known[unknown[0]], sources[unknown[0]] = value, equation
    return sources


def _solution(equation: Equation, name: str, known: dict[str, int]) -> int | None:
    line = equation.dimension.linear_in(name)
    if line is None:
        return None
    slope, rise = line[0].evaluate(known), equation.length - line[1].evaluate(known)
    return rise // slope if slope and rise % slope == 0 and rise // slope >= 0 else None
