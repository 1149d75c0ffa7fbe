"""The roofline: the least time that counted work takes at a card's peak rates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects import func

from tilec import dtypes
from tilec.cost.counting import Tally, bytes_once, count_work
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.types import TensorType, dtype_of
from tilec.dtypes import DType
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import MmaUnit


@dataclass(frozen=True)
class CallWork:
    operations: Mapping[DType, float]  # by the operands' type
    bytes_read: float  # of the arguments, each element at most once
    bytes_written: float
    is_exact: bool

    def most_operations_per_second(self, card: DataSheet) -> float | None:
        """With products of several types, the limit of their mixture."""
        least_seconds = 0.0
        for dtype, operations in self.operations.items():
            if (limit := card.most_operations_per_second(dtype)) is None:
                return None
            least_seconds += operations / limit
        return sum(self.operations.values()) / least_seconds if least_seconds else None


def work_of_call(
    kernel: func.FuncOp, values: Mapping[str, Any], inputs: Mapping[str, np.ndarray]
) -> CallWork:
    """Takes what `count_work` takes."""
    tallies = count_work(kernel, values, inputs).values()
    tensors = [argument for argument in kernel.args if isinstance(argument.type, TensorType)]
    read = sum(bytes_once(x, sum(t.read[x] for t in tallies), values) for x in tensors)
    written = sum(bytes_once(x, sum(t.written[x] for t in tallies), values) for x in tensors)
    operations = sum((tally.operations for tally in tallies), Counter())
    return CallWork(operations, read, written, all(tally.is_exact for tally in tallies))


def compute_seconds(stage: tile.StageOp, tally: Tally, card: DataSheet) -> float:
    """For all runs of a configured stage. Away from the tensor cores, operands are widened first."""
    on_tensor_cores = {
        dtypes.f4e2m1 if dot.holds_pairs else dtype_of(dot.a)
        for dot in ops_in(stage, tile.DotOp)
        if dot.runs_on not in (None, MmaUnit.FMA)
    }
    return sum(
        count / peak_rate(card, dtype if dtype in on_tensor_cores else dtype.wide)
        for dtype, count in tally.operations.items()
    )


def peak_rate(card: DataSheet, operands: DType) -> float:
    """Of a card whose rates are known. Wide integers have no published one, and at best match f32."""
    return next(filter(None, map(card.most_operations_per_second, (operands, dtypes.f32))))
