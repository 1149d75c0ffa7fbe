"""A tensor that is the sum of several jobs, and the stages that add them up in a fixed order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from xdsl.dialects.builtin import LocationAttr

from tilec import dtypes
from tilec.gradients import building as b
from tilec.gradients.costs import HEAVY
from tilec.gradients.graph import (
    Access,
    Buffer,
    Extent,
    Level,
    Node,
    Scope,
    Source,
    Task,
    Write,
    current,
    interned,
    level_of,
    reachable,
)
from tilec.gradients.memory import matching_axes
from tilec.gradients.positions import are_apart, length, own_level, value_of
from tilec.gradients.products import ONE, Product, total
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.tilings import mixes
from tilec.gradients.whole import everywhere


class Job(NamedTuple):
    """In each trip of the scope, adds the gradient's sum over the `summed` levels to some elements.

    `kind` is that of a write: `store` if no two trips add to the same element.
    """

    kind: str
    buffer: Buffer
    grid: Scope
    scope: Scope
    access: Access
    gradient: Product
    location: LocationAttr
    summed: Scope = ()
    is_covering: bool = False
    pins: Sequence[Source] = ()  # which matter if other jobs add to the same elements
    quick: tuple[Product, Node] | None = (
        None  # a cheaper gradient, and an integer that is 1 if that was wrong
    )
    alternative: Alternative | None = None

    def with_sum(self) -> Job:
        dtype = self.buffer.dtype.wide
        gradient = functools.reduce(
            lambda x, level: x.summed_over(level, dtype), reversed(self.summed), self.gradient
        )
        return self._replace(gradient=gradient, summed=())


class Alternative(NamedTuple):
    """A better job for a tensor that has no other, `when` a condition on the sizes holds."""

    when: Node
    job: Job


Addend = Callable[[Access], Product]  # of any elements


class Total:
    """Fills a buffer, when that is asked for."""

    def __init__(self, buffer: Buffer, when: Node | None = None) -> None:
        self.buffer, buffer.tasks = buffer, self._tasks
        self._when, self._location = when or b.truth(), current().location
        self._jobs: list[Callable[[], Sequence[Job]]] = []
        self._addends: list[Buffer | Addend] = []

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
        jobs = [job for jobs in self._jobs for job in jobs()]
        self.buffer.pins += [source for job in jobs for source in job.pins if len(jobs) > 1]
        sums = Buffer(f"{self.buffer.name}_sums", self.buffer.dtype.wide, self.buffer.shape, list)
        if len(jobs) == 1 and (alternative := jobs[0].alternative):
            cases = (alternative.when, [alternative.job]), (b.apply("not", alternative.when), jobs)
            return [
                x._replace(when=when)
                for when, own in cases
                if when.number != 0
                for x in self._chain(own, sums)
            ]
        exact, flags = self._chain(jobs, sums), {job.quick[1]: None for job in jobs if job.quick}
        if not flags:
            return [task._replace(when=self._when) for task in exact]
        quick = self._chain([job._replace(gradient=job.quick[0]) if job.quick else job for job in jobs], sums)
        are_stores = all(x.kind == "store" and x.buffer is self.buffer for task in exact for x in task.writes)
        again = [task for task in exact if not (are_stores and task in quick)]
        return quick + [
            _only_if(functools.reduce(lambda x, y: b.apply("max", x, y), flags), x) for x in again
        ]

    def _chain(self, jobs: Sequence[Job], sums: Buffer) -> list[Task]:
        """Several jobs on a narrow tensor add up in `sums`."""
        buffer, jobs = self.buffer, _merged([job.with_sum() for job in jobs])
        grid, access = everywhere(buffer.shape)
        whole = Job("store", buffer, grid, grid, access, ONE * 0, self._location, is_covering=True)
        covering, others = [x for x in jobs if x.is_covering], [x for x in jobs if not x.is_covering]
        # The jobs come in the order in which they can run, and a wide tensor's first one stores.
        last = covering.pop(0 if buffer.dtype is buffer.dtype.wide else -1) if covering else whole
        are_stores = all(job.kind == "store" for job in others) and last is whole and not self._addends
        if are_stores and all(are_apart(x.access, y.access) for x, y in itertools.combinations(others, 2)):
            return [_task(job, buffer, "store") for job in (whole, *others)]
        if buffer.dtype is buffer.dtype.wide or not covering + others:
            return [
                _task(last, buffer, "store", self._addends),
                *(_task(job, buffer) for job in covering + others),
            ]
        if last is not whole and not covering:
            covering, last = [last], whole
        # A factor of them all is applied once, to the sums.
        scales = {job.gradient.scale for job in covering + others}
        scale = (scales.pop() or 1) if len(scales) == 1 else 1
        first, *rest = (_unscaled(job, scale) for job in (covering or [whole]) + others)
        adding = [_task(first, sums, "store"), *(_task(job, sums) for job in rest)]
        addends = [lambda access: ONE * scale * b.load(sums, access), *self._addends]
        return [*adding, _task(last, buffer, "store", addends)]


def _unscaled(job: Job, scale: float) -> Job:
    return job._replace(gradient=replace(job.gradient, scale=job.gradient.scale / scale))


def _merged(jobs: Sequence[Job]) -> list[Job]:
    """Jobs on the same elements become one. An elementwise one can take any other's nest."""
    hosts: list[Job] = []
    for job in sorted(
        jobs, key=lambda x: not any(node.kind in HEAVY for node in reachable(x.gradient.nodes))
    ):
        for i, host in enumerate(hosts):
            is_same = (host.kind, host.grid, host.scope, host.access) == (
                job.kind,
                job.grid,
                job.scope,
                job.access,
            )
            if gradient := job.gradient if is_same else _moved(job, host):
                hosts[i] = host._replace(gradient=total([host.gradient, gradient], job.buffer.dtype.wide))
                break
        else:
            hosts.append(job)
    return hosts


def _moved(job: Job, host: Job) -> Product | None:
    """The gradient of a job whose levels are just the tensor's axes, at the host's elements."""
    if (
        not job.is_covering
        or not host.is_covering
        or any(x.kind in HEAVY for x in reachable(job.gradient.nodes))
    ):
        return None
    images: dict[Level, Image] = {}
    for own, other in zip(job.access.indices, host.access.indices):
        if level := own_level(own, job.access.extents):
            extent: Extent = host.access.extents[other.axis] if other.axis >= 0 else 1
            if level.is_tiles != (other.axis >= 0) or (level.is_tiles and mixes(level, job.gradient.nodes)):
                return None
            images[level] = Image(
                extent, other.start, b.add(other.start, value_of(length(extent))), other.start
            )
    if set(images) != set(job.scope):
        return None
    rewriter = Rewriter(images=images)
    axes = matching_axes(rewriter.access(job.access), host.access)
    return None if axes is None else job.gradient.map(rewriter.node).view(axes)


def _task(job: Job, buffer: Buffer, kind: str | None = None, addends: Sequence[Buffer | Addend] = ()) -> Task:
    current().location = job.location
    terms = [ONE * b.load(x, job.access) if isinstance(x, Buffer) else x(job.access) for x in addends]
    terms = [job.gradient, *terms] if job.gradient.scale or not terms else terms
    value = total(terms, buffer.dtype.wide).value(buffer.dtype, job.access.extents)
    kind = kind or ("add" if job.kind == "store" else job.kind)
    return Task(job.grid, (Write(kind, buffer, job.scope, job.access, value, job.location),))


def _only_if(flag: Node, task: Task) -> Task:
    """With one more axis, of that length."""
    source = interned("again", lambda: Source("again", False))
    again = level_of(source, b.constant(0), b.cast(flag, dtypes.i64))
    writes = tuple(write._replace(scope=(again, *write.scope)) for write in task.writes)
    return Task((again, *task.grid), writes, is_rare=True)
