"""A small gradient that every iteration of a grid adds to, as a norm's weights have, from partial sums.

    grid p in range(P):
        for m in tiles(share p of M):              grid n in tiles(N):
            dx[m, :] = …                               dw[n] = sum(parts[:, n], axis=0)
            acc += …
        parts[p, :] = acc

The stage's other jobs join that nest, so the rows are read once. On an H200 an RMS norm's backward pass takes
65 µs so, for 8192 rows of 4096, and 91 µs in two passes. A whole row must fit on the chip for that.

A small gradient that is summed from products, as a slope for each head of an attention is, has a nest of
its own. Without shares a few blocks would compute all the scores again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.cost import tunables
from tilec.gradients import building as b
from tilec.gradients.graph import Buffer, Level, Node, Scope, Source, level_of, reachable
from tilec.gradients.positions import length, polynomial, trips, value_of
from tilec.gradients.products import ONE
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.tilings import mixes
from tilec.gradients.totals import Alternative, Job, Total
from tilec.gradients.whole import everywhere

_ALIGNED = 64  # positions, to a multiple of which shares of a contiguous axis are rounded
_PRODUCT_ROWS = 128  # the same for the rows of products, so that the tensor cores get whole tiles


class _Nest(NamedTuple):
    when: Node
    shares: Size
    grid: Scope
    loops: Scope
    rewriter: Rewriter
    loose: set[Level]  # those whose tiles are cut elsewhere than before


def _product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, Size.of(1))


def _has_products(job: Job) -> bool:
    return any(x.kind == "dot" for x in reachable(job.gradient.nodes))


def _shared_levels(job: Job) -> list[Level]:
    return [level for level in job.summed if level.source.is_grid]


def _can_be_shared(job: Job) -> bool:
    is_vector = sum(size.constant is None for size in job.buffer.shape) <= 1
    is_small = all((size.constant or 0) <= tunables.MOST_CARRIED for size in job.buffer.shape)
    if job.kind != "store" or job.scope != job.grid or not is_vector or not is_small:
        return False
    levels = _shared_levels(job)
    is_plain = all(is_of_arguments(polynomial(x)) for level in levels for x in (level.low, level.high))
    return bool(levels) and is_plain and list(job.summed[: len(levels)]) == levels


def with_products_shared(jobs: Sequence[Job]) -> list[Job]:
    """Not a GEMM's own sum, which has tiles or split-K, nor what can share the stage of one."""

    def is_wanted(job: Job) -> bool:
        extents = job.access.extents
        is_one_tile = len(job.summed) > 1 and all(isinstance(extent, int) for extent in extents)
        is_long = any(trips(level).constant is None for level in _shared_levels(job))
        return (len(extents) <= 1 or is_one_tile) and is_long and job.is_covering and _can_be_shared(job)

    def shared(job: Job) -> Job:
        if not is_wanted(job) or not _has_products(job):
            return job
        if any(x.grid == job.grid and not is_wanted(x) and _has_products(x) for x in jobs):
            return job
        nest = _nest(job, is_whole=False)
        return job if _uses_numbers(job, nest) else _from_parts(job, nest)

    return list(map(shared, jobs))


class Shares:
    """For one stage."""

    def __init__(self) -> None:
        self._nests: dict[tuple[frozenset[Level], ...], _Nest] = {}  # by the owners and the shared levels

    def suits(self, job: Job) -> bool:
        return _can_be_shared(job) and not _has_products(job)

    def summing(self, job: Job, is_whole: bool) -> Alternative | None:
        """`is_whole` if the job sums into a whole axis, which may be too long."""
        if not self.suits(job):
            return None
        key = frozenset(job.grid), frozenset(_shared_levels(job))
        nest = self._nests[key] = self._nests.get(key) or _nest(job, is_whole)
        if nest.when.number == 0 or (is_whole and nest.when is not _fits(job)) or _uses_numbers(job, nest):
            return None
        return Alternative(nest.when, _from_parts(job, nest))

    def joining(self, job: Job) -> Alternative | None:
        nest = next((x for (own, shared), x in self._nests.items() if own | shared == set(job.grid)), None)
        if nest is None or nest.when.number == 0 or job.summed or job.scope != job.grid or _has_products(job):
            return None
        if any(mixes(level, [*job.gradient.nodes, *job.access.nodes]) for level in nest.loose):
            return None
        access, gradient = nest.rewriter.access(job.access), job.gradient.map(nest.rewriter.node)
        joined = job._replace(
            grid=nest.grid, scope=(*nest.grid, *nest.loops), access=access, gradient=gradient
        )
        return Alternative(nest.when, joined)


def _from_parts(job: Job, nest: _Nest) -> Job:
    """The job that adds up the shares' partial sums."""
    buffer, rewriter = job.buffer, nest.rewriter
    parts = Buffer(f"{buffer.name}_parts", buffer.dtype.wide, (nest.shares, *buffer.shape))
    access = rewriter.access(job.access)
    partial = job._replace(
        buffer=parts,
        grid=nest.grid,
        scope=nest.grid,
        summed=tuple(map(rewriter.level, job.summed)),
        access=access._replace(indices=(b.at(nest.grid[0].start), *access.indices)),
        gradient=job.gradient.map(rewriter.node),
        quick=None,
    )
    Total(parts, nest.when).add(lambda: [partial])
    grid, access = everywhere(buffer.shape)
    moved = (x._replace(axis=x.axis + (x.axis >= 0)) for x in access.indices)
    every = b.load(parts, b.elements((b.at(0, 0), *moved), (_extent(nest.shares), *access.extents)))
    total = b.view(b.reduce("add", every, 0), range(1, len(every.extents)))
    return Job("store", buffer, grid, grid, access, ONE * total, job.location, is_covering=True)


def _extent(size: Size) -> Size | int:
    return size if size.constant is None else size.constant


def _uses_numbers(job: Job, nest: _Nest) -> bool:
    return any(x.kind == "number" and x.detail in nest.loose for x in reachable(job.gradient.nodes))


def _fits(job: Job) -> Node:
    held = _product([length(extent) for extent in job.access.extents if not isinstance(extent, Level)])
    return b.apply("le", value_of(held), tunables.PARTIAL_ROW_ELEMENTS)


def _nest(job: Job, is_whole: bool) -> _Nest:
    """The summed levels, or without products the outer two, are cut into shares that fill the GPU."""
    width, levels, nodes = _product(job.buffer.shape), _shared_levels(job), reachable(job.gradient.nodes)
    if is_whole:
        resident = Size.call("floordiv", tunables.PARTIAL_ROW_ELEMENTS // 2, width) * 2  # 1, 2 or 4
        wanted = _clipped(resident, tunables.SPLIT_BLOCKS_PER_MULTIPROCESSOR) * tunables.PARTIAL_ROWS
    else:
        enough = Size.call("floordiv", tunables.PARTIAL_ROWS * tunables.PARTIAL_TILE_ELEMENTS, width)
        wanted = _clipped(enough, tunables.SPLIT_BLOCKS_PER_MULTIPROCESSOR * tunables.PARTIAL_ROWS)
    loads = [
        x for x in nodes if x.kind == "load" and x.extents and b.rank_of(x) == max(map(b.rank_of, nodes))
    ]
    contiguous = {x.extents[where.axis] for x in loads for where in x.access.indices[-1:] if where.axis >= 0}
    counts, steps = list[Size](), list[int]()
    has_products = _has_products(job)
    for level in levels if has_products else levels[:2]:
        is_numbered = level.source.size or level.number in nodes
        step = _PRODUCT_ROWS if has_products and level.is_tiles else _ALIGNED if level in contiguous else 1
        steps.append(level.fixed_size if is_numbered else step)
        room = Size.call("floordiv", wanted, _product(counts)) if counts else wanted
        counts.append(_clipped(Size.call("cdiv", trips(level), steps[-1]), room))
    share = level_of(Source("share", False), b.constant(0), value_of(_product(counts)), is_copy=True)
    numbers = [polynomial(share.start)]
    for count in reversed(counts[1:]):
        numbers[:1] = [Size.call(function, numbers[0], count) for function in ("floordiv", "mod")]
    rewriter = Rewriter()
    for level, number, count, step in zip(levels, numbers, counts, steps):
        each = Size.call("cdiv", trips(level), count * step)
        low = polynomial(level.low) + number * each * step
        high = Size.call("min", low + each * step, polynomial(level.high))
        own = level_of(level.source, value_of(low), value_of(high), is_copy=True)
        rewriter.images[level] = Image.of(own)._replace(number=b.add(own.number, value_of(number * each)))
    loose = {x for x, step in zip(levels, steps) if x.is_tiles and step != x.fixed_size}
    when, loops = _fits(job) if is_whole else b.truth(), tuple(map(rewriter.level, levels))
    return _Nest(when, _product(counts), (share, *job.grid), loops, rewriter, loose)


def _clipped(size: Size, most: Size | int) -> Size:
    return Size.call("max", Size.call("min", size, most), 1)
