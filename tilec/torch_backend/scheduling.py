"""Puts operations into stages, and stages into kernels, within which the compiler's passes fuse them.

It fuses nothing with a GEMM: `fuse-stages` does, but sees one kernel at a time. A kernel holds only stages
that may fuse or overlap, since layers could not share larger ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilec.torch_backend.layouts import follow_layouts
from tilec.torch_backend.loop_fusion import BufferFacts, grow
from tilec.torch_backend.operations import Buffer, Foreign, Gather, Operation, Piece, Pointwise, View
from tilec.torch_backend.parts import gather_operands, select_pieces, slice_maps
from tilec.torch_backend.placement import Step, place_updates, reuse_largest
from tilec.torch_backend.sharing import Calls
from tilec.torch_backend.sizes import times, typical
from tilec.torch_backend.stages.column_sums import join_column_sums
from tilec.torch_backend.stages.gemm import Gemm
from tilec.torch_backend.stages.loop_nest import LoopNest
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import KernelCall, Stage

_MOST_STAGES, _LONGEST_CHAIN = 6, 12
_FEW_ROWS = 64


class Schedule(NamedTuple):
    steps: list[Foreign | KernelCall]
    homes: dict[Buffer, Buffer]  # for a buffer that lies in the memory of an input, that input


def schedule(operations: Sequence[Operation], donated: Collection[Buffer]) -> Schedule:
    """It may overwrite the `donated` inputs."""
    operations = _live(gather_operands(operations, _read_whole(operations)))
    operations = follow_layouts(operations)
    for rewrite in (slice_maps, select_pieces):
        operations = rewrite(operations, BufferFacts(operations, _in_memory(operations)).cheap)
    steps = join_column_sums(_stages(operations))
    pieced = {operation.results[0] for operation in operations if isinstance(operation, Piece)}
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for number, step in enumerate(steps):
        for view in step.reads if isinstance(step, Foreign) else step.loads:
            readers[view.buffer].add(number)
    kernels = _kernels(steps, readers, pieced)
    temps = {
        view.buffer
        for members in kernels.values()
        for stage in members.values()
        for view in stage.stores
        if readers[view.buffer] and readers[view.buffer] <= members.keys()
    }
    grouped: list[Step] = [
        step if isinstance(step, Foreign) else list(kernels[number].values())
        for number, step in enumerate(steps)
        if isinstance(step, Foreign) or number in kernels
    ]
    grouped, homes = place_updates(grouped)
    homes = homes or reuse_largest(grouped, donated)
    calls = Calls(temps, homes)
    return Schedule([step if isinstance(step, Foreign) else calls.of(step) for step in grouped], homes)


def _live(operations: Sequence[Operation]) -> list[Operation]:
    """DCE: a decomposition computes all of its operator's results, used or not."""
    read: set[Buffer] = set()
    live = []
    for operation in reversed(operations):
        if isinstance(operation, Foreign) or not read.isdisjoint(operation.results):
            read.update(view.buffer for view in operation.reads)
            live.append(operation)
    return live[::-1]


def _read_whole(operations: Sequence[Operation]) -> set[Buffer]:
    return {view.buffer for op in operations if isinstance(op, Foreign | Standalone) for view in op.reads}


def _in_memory(operations: Sequence[Operation]) -> set[Buffer]:
    return _read_whole(operations) | {op.reads[0].buffer for op in operations if isinstance(op, Gather)}


def _stages(operations: Sequence[Operation]) -> list[Foreign | Stage]:
    """From the last to the first, so that what later stages read from memory is known."""
    needed = _in_memory(operations)
    facts = BufferFacts(operations, needed)
    # A loop nest that keeps a GEMM's rows and columns apart can share a temp with it.
    matrices = [view for op in operations if isinstance(op, Gemm) for view in (*op.loads, *op.stores)]
    matrices = [view for view in matrices if view.is_complete and len(view.shape) <= 3]  # not the images
    cuts = {(view.buffer, stride) for view in matrices for stride in view.strides if stride != 0}
    of_one_row = [op for op in operations if isinstance(op, Gemm) and op.stores[0].shape[:-1] == (1,)]
    rows = {buffer for op in of_one_row for buffer in (op.reads[0].buffer, *op.results)}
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
        nest = LoopNest(growth, operation.origin, cuts, rows)
        needed -= {view.buffer for view in nest.stores}
        needed |= {view.buffer for view in nest.loads}
        steps.append(nest)
    return steps[::-1]


def _kernels(
    steps: Sequence[Foreign | Stage], readers: dict[Buffer, set[int]], pieced: set[Buffer]
) -> dict[int, dict[int, Stage]]:
    """Each kernel's stages by their numbers, under the number of the stage in whose place it runs."""
    kernels: dict[int, dict[int, Stage]] = {}
    writers: dict[Buffer, int] = {}
    barrier = -1  # the last of PyTorch's nodes that may give a kernel a number

    def is_ready(stage: Stage, place: int) -> bool:
        return barrier <= place and all(writers.get(view.buffer, -1) <= place for view in stage.loads)

    for number, stage in enumerate(steps):
        if isinstance(stage, Foreign):
            writers |= dict.fromkeys(stage.results, number)
            barrier = barrier if stage.results else number
            continue
        members, place = {number: stage}, number
        before = max(kernels, default=-1)
        if (
            kernels
            and is_ready(stage, before)
            and _continues_chain(list(kernels[before].values()), stage, pieced)
        ):
            kernels[before] |= members
            writers |= {view.buffer: before for view in stage.stores}
            continue
        for view in stage.loads:
            last = writers.get(view.buffer, -1)
            if last not in kernels:
                continue
            producers = list(kernels[last].values())
            joined = dict(sorted((kernels[last] | members).items()))
            stores = [view for member in producers for view in member.stores]
            outside = {reader for view in stores for reader in readers[view.buffer]} - joined.keys()
            if not (
                pieced.isdisjoint(view.buffer for view in stores)  # pieces keep their order
                and _may_fuse(producers, stage, view.buffer, is_only_reader=not outside)
                and _fit_one_kernel(list(joined.values()))
            ):
                continue
            if all(reader > number for reader in outside):  # the producers wait for it
                members = joined
                del kernels[last]
            elif (
                len(members) == 1
                and is_ready(stage, last)
                and pieced.isdisjoint(view.buffer for view in stage.stores)
            ):
                members, place = joined, last
                break
        kernels[place] = members
        writers |= {view.buffer: place for member in members.values() for view in member.stores}
    return kernels


def _has_few_rows(stage: Stage) -> bool:
    return type(stage) is Gemm and typical(times(*stage.results[0].shape[:-1])) <= _FEW_ROWS


def _continues_chain(chain: Sequence[Stage], stage: Stage, pieced: set[Buffer]) -> bool:
    """Around GEMMs of few rows, launches are short. Those of one kernel overlap, even if they cannot fuse."""
    stages = [*chain, stage]
    if not any(map(_has_few_rows, stages)) or not all(
        isinstance(x, LoopNest) or _has_few_rows(x) for x in stages
    ):
        return False
    touched = {view.buffer for member in chain for view in member.stores}
    touched |= {
        member.reads[0].buffer for member in chain if isinstance(member, Gemm) and isinstance(stage, Gemm)
    }
    return (
        any(view.buffer in touched for view in stage.loads)
        and pieced.isdisjoint(view.buffer for member in stages for view in member.stores)
        and _fit_one_kernel(stages, _LONGEST_CHAIN)
    )


def _may_fuse(producers: Sequence[Stage], consumer: Stage, passed: Buffer, is_only_reader: bool) -> bool:
    last = producers[-1]
    if isinstance(consumer, LoopNest):
        products = [stage for stage in producers if isinstance(stage, Gemm)]
        return isinstance(last, Gemm) or (len(products) == 1 and passed in products[0].results)
    if not (isinstance(last, LoopNest) and isinstance(consumer, Gemm) and is_only_reader):
        return False
    if len(producers) == 1:  # a prologue pays if it reads less than it would write, as in dequantising
        return not last.reduces and _bytes(last.loads) < _bytes(last.stores)
    return last.reduces and sum(isinstance(stage, Gemm) for stage in producers) == 1  # as in attention


def _bytes(views: Sequence[View]) -> int:
    return sum(view.bytes for view in views)


def _fit_one_kernel(stages: Sequence[Stage], most: int = _MOST_STAGES) -> bool:
    """A kernel can see a tensor that it writes in one shape only."""
    stores = {view.buffer: view for stage in stages for view in stage.stores}
    views = [view for stage in stages for view in (*stage.loads, *stage.stores)]
    return len(stages) <= most and all(stores.get(view.buffer, view) == view for view in views)
