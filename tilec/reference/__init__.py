"""The `ref` backend: the tile dialect in NumPy, which defines what a program means."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilec.reference.elementwise import evaluate_map

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilec.dialects.types import Axis

__all__ = ["FIRST_TILING", "SECOND_TILING", "evaluate_map", "run"]

_ODD_SIZES = (13, 7, 11, 31, 17, 29, 37, 19)  # `k`, `m` and `n` get the largest, to keep products quick


def _large_tiles(axis: Axis) -> int:
    return 128


def _odd_tiles(axis: Axis) -> int:
    """Neighbouring letters get different sizes, and so do `n`, `n2` and `n3`."""
    return _ODD_SIZES[sum(axis.name.encode()) % len(_ODD_SIZES)]


FIRST_TILING: Callable[[Axis], int] = _large_tiles
SECOND_TILING: Callable[[Axis], int] = _odd_tiles  # shows up a program that depends on its tile sizes


def run(
    module: ModuleOp,
    arguments: Sequence[np.ndarray | int | float | bool],
    tile_size: Callable[[Axis], int] = FIRST_TILING,
    unwritten: Collection[str] = (),
) -> None:
    """Runs the module's function, which writes its tensors in place.

    `tile_size` sizes the axes that the IR leaves free. `unwritten` names the `out` tensors that hold nothing
    yet. A race, a failed `assert`, or reading or returning an element that nothing wrote is an
    ExecutionError; a failed `require` is an ArgumentError.
    """
    from tilec.reference.interpreter import Interpreter  # imports xDSL, which `evaluate_map` does not need

    Interpreter(module, tile_size).run(arguments, unwritten)
