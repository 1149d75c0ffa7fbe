"""Puts the new value of a mutated input into the input's own memory, where nothing needs the old one.

AOTAutograd writes `cache[i] = x` as a new tensor, a copy with one piece overwritten, and copies that back at
the graph's end. If the three share their memory, only the piece remains.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from tilec.torch_backend.operations import Buffer, Foreign, View
from tilec.torch_backend.sizes import same_strides
from tilec.torch_backend.stages.loop_nest import LoopNest
from tilec.torch_backend.writer import Stage

Step = Foreign | list[Stage]  # the stages of one kernel
_WORTH_REUSING = 1 << 20  # bytes


def _is_copy_back(step: Step) -> bool:
    return isinstance(step, Foreign) and step.node.target is torch.ops.aten.copy_.default


def place_updates(steps: Sequence[Step]) -> tuple[list[Step], dict[Buffer, Buffer]]:
    """The steps that remain, and for each buffer that moves, the input in whose memory it lies."""
    readers, writers = _users(steps)
    homes: dict[Buffer, Buffer] = {}
    dropped: set[int] = set()
    for last, step in enumerate(steps):
        if not (isinstance(step, Foreign) and _is_copy_back(step) and len(step.reads) == 2):
            continue
        home, new = (view.buffer for view in step.reads)
        if step.reads != (home.whole, new.whole) or not _is_alike(home, new) or not writers[new]:
            continue
        if readers[home][-1] == len(steps) - 1:  # the graph returns it as it is at the end
            readers[home].pop()
        chain, copies = [new], {last}
        while chain[-1] is not home:
            first = writers[chain[-1]][0]
            source = _copied(steps[first], chain[-1])
            if (
                not source
                or not (writers[source] or source is home)
                or _read_after(readers[source], first, last)
            ):
                break
            chain.append(source)
            copies.add(first)
        if chain[-1] is not home:
            first = writers[chain[-1]][0]
            if _read_after(readers[home], first, last):
                continue
            if first in readers[home] and not _updates_each_element(steps[first], home, chain[-1]):
                continue
        seen = [steps[number] for buffer in {*chain, home} for number in readers[buffer] if number != last]
        if homes.keys().isdisjoint(chain) and not any(map(_may_keep_a_view, seen)):
            homes |= {buffer: home for buffer in chain if buffer is not home}
            dropped |= copies
    return [step for number, step in enumerate(steps) if number not in dropped], homes


def reuse_largest(steps: Sequence[Step], donated: Collection[Buffer]) -> dict[Buffer, Buffer]:
    """A backward pass starts with all activations in memory. A loss's gradient can overwrite its logits."""
    readers, writers = _users(steps)
    old = max(donated, key=lambda buffer: buffer.whole.bytes, default=None)
    if not old or old.whole.bytes < _WORTH_REUSING or not readers[old]:
        return {}
    step = steps[last := readers[old][-1]]
    if (nest := _only_nest(step)) and not any(_may_keep_a_view(steps[number]) for number in readers[old]):
        for new in (view.buffer for view in nest.stores if view.is_complete):
            is_ours = writers[new] == [last] and not any(isinstance(steps[n], Foreign) for n in readers[new])
            if (
                is_ours
                and (new.dtype, new.count) == (old.dtype, old.count)
                and _updates_each_element(step, old, new)
            ):
                return {new: old}
    return {}


def _users(steps: Sequence[Step]) -> tuple[dict[Buffer, list[int]], ...]:
    """The steps that read each buffer, and those that write it."""
    readers, writers = defaultdict[Buffer, list[int]](list), defaultdict[Buffer, list[int]](list)
    for number, step in enumerate(steps):
        for buffer in {view.buffer for view in _loads(step)}:
            readers[buffer].append(number)
        for stage in () if isinstance(step, Foreign) else step:
            for view in stage.stores:
                writers[view.buffer].append(number)
    return readers, writers


def _loads(step: Step) -> list[View]:
    return list(step.reads) if isinstance(step, Foreign) else [view for stage in step for view in stage.loads]


def _read_after(readers: Sequence[int], step: int, copy_back: int) -> bool:
    return any(reader > step and reader != copy_back for reader in readers)


def _is_alike(a: Buffer, b: Buffer) -> bool:
    same_steps = same_strides(a.strides, b.strides, a.shape)
    return (a.dtype, a.device, a.shape) == (b.dtype, b.device, b.shape) and same_steps


def _only_nest(step: Step) -> LoopNest | None:
    return step[0] if isinstance(step, list) and len(step) == 1 and isinstance(step[0], LoopNest) else None


def _copied(step: Step, target: Buffer) -> Buffer | None:
    """The buffer of which this step makes `target` a copy, if that is all that it does."""
    nest = _only_nest(step)
    if not nest or nest.members or len(nest.stores) != 1 or not nest.stores[0].is_complete:
        return None
    source = nest.loads[0].buffer
    return source if _is_alike(source, target) and _updates_each_element(step, source, target) else None


def _updates_each_element(step: Step, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is read only for the element of `new` in its place."""
    nest = _only_nest(step)
    if not nest or old in nest.tables or new in nest.tables:
        return False
    accesses = [*nest.growth.loads, *(target for _, target in nest.growth.stores)]
    return len({(x.strides, x.offset) for x in accesses if x.buffer in (old, new)}) == 1


def _may_keep_a_view(step: Step) -> bool:
    """As the graph's output does, and any operator whose result may share its operand's memory."""
    if not isinstance(step, Foreign):
        return False
    target = step.node.target
    return not isinstance(target, torch._ops.OpOverload) or any(x.alias_info for x in target._schema.returns)
