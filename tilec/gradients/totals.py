"""A tensor that is the sum of several writes, and the stages that add them up in a fixed order."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr

from tilec.gradients import building as b
from tilec.gradients.graph import Access, Buffer, Node, Scope, Source, Task, Write, current
from tilec.gradients.positions import are_apart
from tilec.gradients.products import ONE, Product, total
from tilec.gradients.whole import everywhere


class Job(NamedTuple):
    """What is to be added to some elements. `kind` is `store` if it is just once to each."""

    kind: str
    buffer: Buffer
    grid: Scope
    scope: Scope
    access: Access
    gradient: Product
    is_covering: bool
    location: LocationAttr
    pins: Sequence[Source] = ()  # which matter if other jobs add to the same elements


Addend = Callable[[Access], Product]  # of any elements


class Total:
    """Fills a buffer, when that is asked for."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, buffer.tasks = buffer, self._tasks
        self._jobs: list[Callable[[], Sequence[Job]]] = []
        self._addends: list[Buffer | Addend] = []
        self._location = current().location

    @property
    def is_zero(self) -> bool:
        return not self._jobs and not self._addends

    def add(self, jobs: Callable[[], Sequence[Job]]) -> None:
        self._jobs.append(jobs)

    def add_everywhere(self, addend: Buffer | Addend) -> None:
        self._addends.append(addend)

    @property
    def source(self) -> Buffer:
        """Where to read it, once everything is added."""
        match self._addends:
            case [Buffer() as only] if not self._jobs:
                return only
            case _:
                return self.buffer

    def _tasks(self) -> list[Task]:
        buffer, jobs = self.buffer, self._merged()
        buffer.pins += [source for job in jobs for source in job.pins if len(jobs) > 1]
        grid, access = everywhere(buffer.shape)
        whole = Job("store", buffer, grid, grid, access, ONE * 0, True, self._location)
        covering, others = [x for x in jobs if x.is_covering], [x for x in jobs if not x.is_covering]
        last = covering.pop() if covering else whole
        are_stores = all(job.kind == "store" for job in others) and last is whole and not self._addends
        if are_stores and all(are_apart(x.access, y.access) for x, y in itertools.combinations(others, 2)):
            return [_task(job, buffer, "store") for job in (whole, *others)]
        if buffer.dtype is buffer.dtype.wide or not covering + others:
            return [
                _task(last, buffer, "store", self._addends),
                *(_task(job, buffer) for job in covering + others),
            ]
        sums = Buffer(f"{buffer.name}_sums", buffer.dtype.wide, buffer.shape)
        if last is not whole and not covering:
            covering, last = [last], whole
        first, *rest = covering or [whole]
        sums.tasks = lambda: [_task(first, sums, "store"), *(_task(job, sums) for job in rest + others)]
        return [_task(last, buffer, "store", [sums, *self._addends])]

    def _merged(self) -> list[Job]:
        groups: dict[object, list[Job]] = {}
        for job in (job for jobs in self._jobs for job in jobs()):
            groups.setdefault((job.kind, job.grid, job.scope, job.access), []).append(job)
        return [
            first._replace(
                gradient=total([job.gradient for job in (first, *others)], self.buffer.dtype.wide),
                pins=[source for job in (first, *others) for source in job.pins],
            )
            for first, *others in groups.values()
        ]


def _task(job: Job, buffer: Buffer, kind: str | None = None, addends: Sequence[Buffer | Addend] = ()) -> Task:
    current().location = job.location
    terms = [ONE * b.load(x, job.access) if isinstance(x, Buffer) else x(job.access) for x in addends]
    terms = [job.gradient, *terms] if job.gradient.scale or not terms else terms
    value: Node = total(terms, buffer.dtype.wide).value(buffer.dtype, job.access.extents)
    kind = kind or ("add" if job.kind == "store" else job.kind)
    return Task(job.grid, (Write(kind, buffer, job.scope, job.access, value, job.location),))
