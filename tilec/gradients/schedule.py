"""The tasks that the results need, in an order that works, and as few stages as their grids allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilec.gradients.graph import Buffer, Task, reachable


@dataclass(eq=False)
class _Waiting:
    task: Task
    after: list[_Waiting]


def buffers_read(task: Task) -> list[Buffer]:
    nodes = reachable(node for write in task.writes for node in write.nodes)
    return list(dict.fromkeys(x.detail[0] for x in nodes if x.kind == "load"))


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
        later = {x.task.grid for x in left.difference(ready)}
        grid = next((x.task.grid for x in ready if x.task.grid not in later), ready[0].task.grid)
        # Those in loops come first, so that the others' sums can share the loops.
        chosen = sorted(
            (x for x in ready if x.task.grid == grid), key=lambda x: x.task.writes[0].scope == grid
        )
        stages.append(Task(grid, tuple(write for x in chosen for write in x.task.writes)))
        waiting = [x for x in waiting if x not in chosen]
    return stages, list(last)
