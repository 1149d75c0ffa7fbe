"""Puts operations into stages, and stages into kernels, within which the compiler's passes fuse them.

A kernel holds only stages that may fuse. Larger ones would save nothing, and layers could not share them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from tilec.torch_backend.loop_fusion import BufferFacts, grow
from tilec.torch_backend.operations import Buffer, Foreign, Gather, Operation, Piece, Pointwise, View
from tilec.torch_backend.stages.gemm import Gemm
from tilec.torch_backend.stages.loop_nest import LoopNest
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import KernelText, Stage, Writer

_MOST_STAGES = 6


def schedule(operations: Sequence[Operation]) -> list[Foreign | KernelText]:
    steps = _stages(_live(operations))
    pieced = {operation.results[0] for operation in operations if isinstance(operation, Piece)}
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for number, step in enumerate(steps):
        for view in step.reads if isinstance(step, Foreign) else step.loads:
            readers[view.buffer].add(number)
    kernels = _kernels(steps, readers, pieced)
    scheduled: list[Foreign | KernelText] = []
    for number, step in enumerate(steps):
        if isinstance(step, Foreign):
            scheduled.append(step)
        elif members := kernels.get(number):
            stages = list(members.values())
            written = {view.buffer for stage in stages for view in stage.stores}
            temps = {buffer for buffer in written if readers[buffer] and readers[buffer] <= members.keys()}
            scheduled.append(Writer(stages, temps).finish())
    return scheduled


def _live(operations: Sequence[Operation]) -> list[Operation]:
    """DCE: a decomposition computes all of its operator's results, used or not."""
    read: set[Buffer] = set()
    live = []
    for operation in reversed(operations):
        if isinstance(operation, Foreign) or not read.isdisjoint(operation.results):
            read.update(view.buffer for view in operation.reads)
            live.append(operation)
    return live[::-1]


def _stages(operations: Sequence[Operation]) -> list[Foreign | Stage]:
    """From the last to the first, so that what later stages read from memory is known."""
    needed = {view.buffer for op in operations if isinstance(op, Foreign | Standalone) for view in op.reads}
    needed |= {op.reads[0].buffer for op in operations if isinstance(op, Gather)}
    facts = BufferFacts(operations, needed)
    # A loop nest that keeps a GEMM's rows and columns apart can share a temp with it.
    matrices = [view for op in operations if isinstance(op, Gemm) for view in (*op.loads, *op.stores)]
    cuts = {(view.buffer, s) for view in matrices if view.is_complete for s in view.strides if s != 0}
    steps: list[Foreign | Stage] = []
    for number, operation in reversed(list(enumerate(operations))):
        if isinstance(operation, Foreign | Standalone):
            steps.append(operation)
            continue
        if isinstance(operation, Piece):
            growth = grow(operations[:number], operation.reads[0], operation.target, needed, facts)
        elif isinstance(operation, Pointwise) and operation.result in needed:
            whole = operation.result.whole
            growth = grow(operations[: number + 1], whole, whole, needed, facts)
        else:
            continue
        nest = LoopNest(growth, operation.origin, cuts)
        needed -= {view.buffer for view in nest.stores}
        needed |= {view.buffer for view in nest.loads}
        steps.append(nest)
    return steps[::-1]


def _kernels(
    steps: Sequence[Foreign | Stage], readers: dict[Buffer, set[int]], pieced: set[Buffer]
) -> dict[int, dict[int, Stage]]:
    """Each kernel's stages by their numbers. It runs in the place of its last."""
    kernels: dict[int, dict[int, Stage]] = {}
    writers: dict[Buffer, int] = {}
    for number, stage in enumerate(steps):
        if isinstance(stage, Foreign):
            continue
        members = {number: stage}
        for view in stage.loads:
            last = writers.get(view.buffer, -1)
            if last not in kernels:
                continue
            joined = dict(sorted((kernels[last] | members).items()))
            stores = [view for member in kernels[last].values() for view in member.stores]
            outside = {reader for view in stores for reader in readers[view.buffer]} - joined.keys()
            if (
                all(reader > number for reader in outside)
                and pieced.isdisjoint(view.buffer for view in stores)  # pieces keep their order
                and _may_fuse(list(kernels[last].values()), stage, is_only_reader=not outside)
                and _fit_one_kernel(list(joined.values()))
            ):
                members = joined
                del kernels[last]
        kernels[number] = members
        writers |= {view.buffer: number for view in stage.stores}
    return kernels


def _may_fuse(producers: Sequence[Stage], consumer: Stage, is_only_reader: bool) -> bool:
    last = producers[-1]
    if isinstance(last, Gemm):
        return isinstance(consumer, LoopNest)
    if not (isinstance(last, LoopNest) and isinstance(consumer, Gemm) and is_only_reader):
        return False
    if len(producers) == 1:  # a prologue pays if it reads less than it would write, as in dequantising
        return not last.reduces and _bytes(last.loads) < _bytes(last.stores)
    return last.reduces and sum(isinstance(stage, Gemm) for stage in producers) == 1  # as in attention


def _bytes(views: Sequence[View]) -> int:
    return sum(view.bytes for view in views)


def _fit_one_kernel(stages: Sequence[Stage]) -> bool:
    """A kernel can see a tensor that it writes in one shape only."""
    stores = {view.buffer: view for stage in stages for view in stage.stores}
    views = [view for stage in stages for view in (*stage.loads, *stage.stores)]
    return len(stages) <= _MOST_STAGES and all(stores.get(view.buffer, view) == view for view in views)
