"""Keeps images channels-last from one convolution to the next, whatever strides PyTorch promised.

Only a tensor that PyTorch sees needs those strides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tilec.torch_backend.elements import identity
from tilec.torch_backend.operations import (
    Buffer,
    Foreign,
    Gather,
    Map,
    Operation,
    Piece,
    Pointwise,
    Scatter,
    View,
)
from tilec.torch_backend.sizes import Sizes, same_strides
from tilec.torch_backend.stages.gradient import Gradient
from tilec.torch_backend.windows import window_of

_CONVOLUTIONS = ("convolution", "convolution_backward")


def follow_layouts(operations: Sequence[Operation]) -> list[Operation]:
    readers = defaultdict[Buffer, list[Operation]](list)
    for operation in operations:
        for buffer in dict.fromkeys(view.buffer for view in operation.reads):
            readers[buffer].append(operation)
    leaders: set[Buffer] = set()  # the results of convolutions, and what has followed them
    kept = []
    for operation in operations:
        if not isinstance(operation, Map | Gather) or isinstance(operation, Scatter):
            leaders.update(operation.results if operation.origin in _CONVOLUTIONS else ())
            kept.append(operation)
            continue
        result, users = operation.result, readers[operation.result]
        leader = next(filter(None, (_leader(operation, view, leaders) for view in operation.reads)), None)
        if not leader or any(isinstance(user, Foreign) for user in users):
            kept.append(operation)
            continue
        laid_out = leader.dense(result.dtype).whole
        is_copy = isinstance(operation, Map) and operation.formula is identity and _is_alike(leader, laid_out)
        moved = [_reading(user, result, leader if is_copy else laid_out) for user in users]
        if not all(moved):
            kept.append(operation)
            continue
        for user, (reads, strides) in zip(users, filter(None, moved)):
            user.reads = reads
            if isinstance(user, Gather):
                user.strides = strides
        if is_copy:
            readers[leader.buffer] += users
        else:
            operation.results = (laid_out.buffer,)
            leaders.add(laid_out.buffer)
            kept.append(operation)
    return kept


def _leader(operation: Map | Gather, view: View, leaders: set[Buffer]) -> View | None:
    """A view of the result's shape, whose order in memory the result should have."""
    if view.buffer not in leaders:
        return None
    steps = iter(operation.strides if isinstance(operation, Gather) and view is operation.reads[0] else ())
    # The dimensions that a pooling indexes stand where the result has those that it does not walk.
    pairs = zip(view.shape, view.strides)
    strides = tuple(
        next(steps, stride) if stride == 0 and length != 1 else stride for length, stride in pairs
    )
    is_whole = all(length == 1 or stride != 0 for length, stride in zip(view.shape, strides))
    return replace(view, strides=strides) if is_whole else None


def _is_alike(a: View, b: View) -> bool:
    return a.offset == 0 and same_strides(a.strides, b.strides, a.shape)


def _reading(user: Operation, old: Buffer, new: View) -> tuple[tuple[View, ...], Sizes] | None:
    """Its reads, and a gather's strides, with `new` for `old`. None if it needs the old layout."""
    reads, strides = list(user.reads), user.strides if isinstance(user, Gather) else ()
    for number, view in enumerate(reads):
        if view.buffer is not old:
            continue
        if isinstance(user, Gradient):  # which holds its views apart from its reads too
            return None
        if not isinstance(user, Pointwise | Piece):  # it has chosen its operands' layouts
            if not _is_alike(old.whole, new) or new.offset != 0:
                return None
            reads[number] = replace(view, buffer=new.buffer)
            continue
        lengths = user.lengths if isinstance(user, Gather) and number == 0 else ()
        count, shape = len(lengths), (*lengths, *view.shape)
        if not (window := window_of(View(old, shape, (*strides[:count], *view.strides), view.offset))):
            return None
        own = window.through(new, shape)
        reads[number], strides = own.dims(range(count, len(shape))), own.strides[:count] or strides
    return tuple(reads), strides
