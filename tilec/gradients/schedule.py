"""The tasks that the results need, in an order that works, and as few stages as their grids allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.gradients.graph import Buffer, Node, Recurrence, Scope, Task, reachable, within


@dataclass(eq=False)
class _Waiting:
    task: Task
    after: list[_Waiting]


def buffers_read(task: Task) -> list[Buffer]:
    nodes = reachable(node for write in task.writes for node in write.nodes)
    return list(dict.fromkeys(x.detail[0] for x in nodes if x.kind == "load"))


def _key(task: Task) -> tuple[Scope, Node | None]:
    return task.grid, None if task.when is None or task.when.number == 1 else task.when


def _loops_of_products(task: Task) -> set[Recurrence]:
    """Each has a stage of its own, since the buffers of its operands last as long as that."""
    loops = {x.detail[0] for x in reachable(x.value for x in task.writes) if x.kind == "carried"}
    return {loop for loop in loops if any(x.kind == "dot" for x in within(loop.level, loop.following))}


def stages_for(results: Sequence[Buffer]) -> tuple[list[Task], list[Buffer]]:
    """The stages, and every buffer that they touch."""
    last: dict[Buffer, list[_Waiting]] = {}
    waiting: list[_Waiting] = []

    def need(buffer: Buffer) -> list[_Waiting]:
        if buffer not in last:
            before: list[_Waiting] = []
            for task in buffer.tasks() if buffer.tasks else ():
                before = [_Waiting(task, before + [x for read in buffers_read(task) for x in need(read)])]
                waiting.extend(before)
            last[buffer] = before
        return last[buffer]

    for result in results:
        need(result)
    stages: list[Task] = []
    while waiting:
        left = set(waiting)
        ready = [x for x in waiting if left.isdisjoint(x.after)]
        later = {_key(x.task) for x in left.difference(ready)}
        when = stages[-1].when if stages else None
        tasks = [x.task for x in ready]
        first: Task = min(tasks, key=lambda x: (x.is_rare, _key(x) in later, _key(x)[1] is not when))
        # Those in loops come first, so that the others' sums can share the loops.
        chosen = [x for x in ready if _key(x.task) == _key(first)]
        loops = next(filter(None, (_loops_of_products(x.task) for x in chosen)), None)
        chosen = [x for x in chosen if _loops_of_products(x.task) in (set(), loops)]
        chosen.sort(key=lambda x: x.task.writes[0].scope == first.grid)
        writes = tuple(write for x in chosen for write in x.task.writes)
        stages.append(first._replace(writes=writes, when=_key(first)[1]))
        waiting = [x for x in waiting if x not in chosen]
    return stages, list(last)
