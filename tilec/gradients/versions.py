"""The stages in reverse: the gradient of each version of a tensor, and where its values come from."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.gradients import building as b
from tilec.gradients.activity import active_nodes
from tilec.gradients.costs import is_as_large, is_costly
from tilec.gradients.graph import Access, Buffer, Node, Task, Write, current, reachable, refusal
from tilec.gradients.infinities import is_singular, note_infinities, note_results
from tilec.gradients.keeping import Keeper, Save
from tilec.gradients.memory import Version, loops_of, never_meet, replaces_all, stands
from tilec.gradients.placing import Placer
from tilec.gradients.positions import are_apart, edges
from tilec.gradients.products import ONE, Product, reciprocal
from tilec.gradients.reading import Forward, Stage
from tilec.gradients.reverse import Reverse, Seed, Site
from tilec.gradients.shifts import idle_values
from tilec.gradients.totals import Total
from tilec.gradients.whole import filling

_NOBODY = -1  # in a tensor of last writers


class Backward:
    """`results` are the buffers of the inputs' gradients. All else follows from their tasks."""

    def __init__(
        self,
        forward: Forward,
        wrt: dict[SSAValue, Buffer],
        given: dict[SSAValue, Buffer],
        outputs: Sequence[SSAValue],
        unordered: bool,
    ) -> None:
        self._forward, self._outputs, self._unordered = forward, outputs, unordered
        self.kept: dict[Buffer, Version] = {v.buffer: v for v in forward.inputs.values()}
        self._totals = {forward.inputs[tensor].buffer: Total(buffer) for tensor, buffer in wrt.items()}
        self._keeper_of: dict[Version, Keeper] = {}
        note_results(wrt.values())
        stages = [self._prepare(stage) for stage in forward.stages]
        for tensor, buffer in given.items():
            if tensor in forward.latest and (total := self._totals.get(forward.latest[tensor].buffer)):
                total.add_everywhere(buffer)
        for keeper, active in reversed(stages):
            self._reverse(keeper, active)

    @property
    def saves(self) -> dict[Buffer, Save]:
        return {buffer: save for keeper in self._keeper_of.values() for buffer, save in keeper.saves.items()}

    def _prepare(self, stage: Stage) -> tuple[Keeper, set[Node]]:
        active = active_nodes((write.value for write in stage.writes), self._totals)
        for version in stage.versions.values():
            buffer = version.buffer
            note_infinities(x._replace(buffer=buffer) for own in version.history for x in own.writes)
            is_passed_on = version.previous is not None and version.previous.buffer in self._totals
            if is_passed_on or any(write.value in active for write in version.writes):
                dtype = buffer.dtype if buffer.dtype.bits >= 16 else dtypes.bf16
                dtype = dtypes.f32 if dtype is dtypes.tf32 or not buffer.dtype.is_float else dtype
                self._totals[buffer] = Total(Buffer(f"d{buffer.name}", dtype, buffer.shape))
            if self._is_worth_keeping(version):
                self.kept[buffer] = version
        keeper = Keeper(self._forward, stage, active, lambda version: version.buffer in self.kept)
        for version in stage.versions.values():
            self._keeper_of[version] = keeper
            if version.buffer not in self.kept:
                version.buffer.tasks = functools.partial(self._run_again, version, version.buffer)
        return keeper, active

    def _is_worth_keeping(self, version: Version) -> bool:
        """An output is there anyway. A temp is saved if each element took a long sum, or an atomic."""
        if self._forward.latest.get(version.tensor) is not version:
            return False
        writes = [write for earlier in version.history for write in earlier.writes]
        return version.tensor in self._outputs or any(
            write.kind != "store"
            or any(
                x.kind == "opaque" or (is_costly(x) and is_as_large(x, write)) for x in reachable(write.nodes)
            )
            for write in writes
        )

    def _run_again(self, version: Version, buffer: Buffer) -> list[Task]:
        tasks: list[Task] = []
        for own in reversed(version.history):
            exact = self._keeper_of[own].exact
            writes = tuple(exact.write(write)._replace(buffer=buffer) for write in own.writes)
            tasks.insert(0, Task(writes[0].scope[: len(own.grid)], writes))
            if replaces_all(own) and not any(x.kind != "store" for x in own.writes):
                return tasks
        return [filling(buffer), *tasks]

    def _reverse(self, keeper: Keeper, active: set[Node]) -> None:
        seeds: list[Seed] = []
        for version in keeper.stage.versions.values():
            if (total := self._totals.get(version.buffer)) and not total.is_zero:
                seeds += self._seeds(version, total.source, keeper, active)
        placer = Placer(keeper, self._unordered)
        reverse = Reverse(
            keeper, active - idle_values([seed.value for seed in seeds], active), placer.spiller.scatter
        )
        reverse.run(seeds)
        sites = [site for site in reverse.sites if site.buffer in self._totals]
        jobs = functools.cache(lambda: placer.jobs([self._aimed(site) for site in sites]))
        for total in dict.fromkeys(self._totals[site.buffer] for site in sites):
            total.add(lambda total=total: [job for job in jobs() if job.buffer is total.buffer])

    def _aimed(self, site: Site) -> Site:
        return site._replace(buffer=self._totals[site.buffer].buffer)

    def _seeds(self, version: Version, gradient: Buffer, keeper: Keeper, active: set[Node]) -> Iterator[Seed]:
        """Those of the values written, while what the writes leave alone goes on to the version before."""
        kinds = {write.kind for write in version.writes}
        earlier = self._totals.get(version.previous.buffer) if version.previous else None
        current().location = version.writes[0].location
        if not version.buffer.dtype.is_float:
            raise refusal("what is made of a float's bits has no derivative", "wrap it in `stop_gradient`")
        if kinds in ({"atomic_max"}, {"atomic_min"}):
            yield from self._shared_by_ties(version, gradient, keeper, earlier)
            return
        for write in version.writes:
            others = (x for x in version.writes if x.kind != write.kind)
            if write.kind not in ("store", "atomic_add") or not all(
                never_meet(x, write.access, write.scope) for x in others
            ):
                what = (
                    f"`{write.kind}`" if len(kinds) == 1 else "two kinds of write to one tensor in one grid"
                )
                raise refusal(f"the gradient of {what} is not built", None, write.location)
        stores = [write for write in version.writes if write.kind == "store"]
        writers, stamps = self._last_writers(version, keeper, stores)
        for write in version.writes:
            current().location = write.location
            access = keeper.known.access(write.access)
            seed = (ONE * b.load(gradient, access._replace(mask=b.truth()))).where(access.mask)
            if is_singular([write.value]):  # the 0 that is read past the edge would not hide an infinity
                seed = seed.where(*edges(access, gradient.shape))
            if write.kind == "store" and not stands(write, version):
                stamp = keeper.known.node(stamps[stores.index(write)])
                seed = seed.where(b.apply("eq", b.load(writers, access._replace(mask=b.truth())), stamp))
            yield Seed(write.value, write.scope, seed.where(seed.condition))
        if earlier and version.previous and not replaces_all(version):
            if not stores or self._is_out_of_reach(version.previous, stores):
                earlier.add_everywhere(gradient)
            else:
                earlier.add_everywhere(
                    lambda access: (ONE * b.load(gradient, access)).where(
                        b.apply("eq", b.load(writers, access), _NOBODY)
                    )
                )

    def _is_out_of_reach(self, previous: Version, stores: Sequence[Write]) -> bool:
        """Whether nothing that has a gradient was ever where they store."""
        writes = [x for own in previous.history if own.buffer in self._totals for x in own.writes]
        return all(are_apart(x.access, store.access) for x in writes for store in stores)

    def _last_writers(
        self, version: Version, keeper: Keeper, stores: Sequence[Write]
    ) -> tuple[Buffer, list[Node]]:
        """A tensor in which the stage's stores leave a stamp of which one it was, and in which trip."""
        writers, stamps = (
            Buffer(f"{version.buffer.name}_writers", dtypes.i64, version.buffer.shape),
            list[Node](),
        )
        for number, write in enumerate(stores):
            loops = [x for x in loops_of(write.scope) if x.source.size or x not in write.access.extents]
            stamp = b.constant(0)
            for level in loops:
                trip = level.number if level.is_tiles else b.sub(level.start, level.low)
                stamp = b.add(b.mul(stamp, 1 << (62 - len(stores).bit_length()) // len(loops)), trip)
            writers.pins += [level.source for level in loops if level.is_tiles]
            stamps.append(b.add(b.mul(stamp, len(stores)), number))

        def tasks() -> list[Task]:
            stamped = (write._replace(buffer=writers, value=stamp) for write, stamp in zip(stores, stamps))
            writes = tuple(map(keeper.exact.write, stamped))
            return [filling(writers, _NOBODY), Task(writes[0].scope[: len(version.grid)], writes)]

        writers.tasks = tasks
        return writers, stamps

    def _shared_by_ties(
        self, version: Version, gradient: Buffer, keeper: Keeper, earlier: Total | None
    ) -> Iterator[Seed]:
        """Among the values that equal the greatest. That is found again, from the values as they are now."""
        name, shape = version.buffer.name, version.buffer.shape
        best, ties = Buffer(name, version.buffer.dtype, shape), Buffer(f"{name}_ties", dtypes.i32, shape)
        best.tasks = functools.partial(self._run_again, version, best)

        def is_best(value: Node, access: Access) -> Node:
            return b.apply("eq", value, b.load(best, access._replace(mask=b.truth())))

        def counting() -> list[Task]:
            writes = [keeper.exact.write(write) for write in version.writes]
            counts = (
                x._replace(
                    kind="atomic_add", buffer=ties, value=b.cast(is_best(x.value, x.access), dtypes.i32)
                )
                for x in writes
            )
            return [filling(ties), Task(writes[0].scope[: len(version.grid)], tuple(counts))]

        def share(value: Node, access: Access) -> Product:
            plain = access._replace(mask=b.truth())
            count = b.load(ties, plain)
            if earlier and version.previous:
                count = b.add(
                    count, b.cast(is_best(b.load(version.previous.buffer, plain), plain), dtypes.i32)
                )
            part = reciprocal(b.cast(b.apply("max", count, 1), gradient.dtype.wide)) * b.load(gradient, plain)
            return part.where(access.mask, is_best(value, plain))

        ties.tasks = counting
        for write in version.writes:
            yield Seed(
                write.value,
                write.scope,
                share(keeper.known.node(write.value), keeper.known.access(write.access)),
            )
        if earlier and (previous := version.previous):
            earlier.add_everywhere(lambda access: share(b.load(previous.buffer, access), access))
