"""How the backward pass comes by the forward's values.

It computes them again, except that the forward kernel saves what is costly and small, and that a loop's
variables are read from a *tape*: a temp with their values at the start of each trip, which the backward
kernel fills first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilec import dtypes
from tilec.dialects import tile
from tilec.dtypes import DType
from tilec.gradients import building as b
from tilec.gradients.costs import HEAVY, Uses, is_as_large, is_costly, is_no_larger
from tilec.gradients.extremes import deciding, is_summed
from tilec.gradients.graph import (
    Buffer,
    Level,
    Node,
    Recurrence,
    Scope,
    Task,
    Write,
    in_order,
    level_of,
    reachable,
    refusal,
)
from tilec.gradients.inverses import inverse_in
from tilec.gradients.layouts import Layout, layout_of
from tilec.gradients.memory import Version, stands
from tilec.gradients.positions import inside
from tilec.gradients.products import Product, reciprocal
from tilec.gradients.reading import Forward, Origin, Stage
from tilec.gradients.rewriting import Image, Rewriter
from tilec.gradients.whole import filling

_NAMES = {"add": "total", "max": "top", "min": "least"}


class Save(NamedTuple):
    origin: Origin
    layout: Layout


def in_place(write: Write, sequential: Level | None = None) -> Task:
    """With as much of its scope in the grid as can be there."""
    count = next(
        (i for i, x in enumerate(write.scope) if x is sequential or not suits_a_grid(x)), len(write.scope)
    )
    return Task(write.scope[:count], (write,))


def suits_a_grid(level: Level) -> bool:
    kinds = ("constant", "argument", "load", "start", "stop", "number")
    nodes = reachable([level.low, level.high])
    return all(not x.extents and (x.kind in kinds or b.is_map(x)) and x.kind != "ptx" for x in nodes)


class Keeper:
    """For one stage. `known` gives each of its values as the backward pass has it."""

    def __init__(
        self, forward: Forward, stage: Stage, active: set[Node], is_kept: Callable[[Version], bool]
    ) -> None:
        self.stage, self._forward, self._is_kept = stage, forward, is_kept
        self._active = active
        self.saves: dict[Buffer, Save] = {}
        self._uses = Uses(stage.writes)
        self._saved: dict[Node, Node] = {}
        self._tapes: dict[Node, Node] = {}
        self.known = Rewriter(self._known)
        self.exact = Rewriter(lambda x: self._read_back(x, may_be_rounded=False))  # for running it again
        self.taped = Rewriter(lambda x: self._tape(x, self.taped) if x.kind == "carried" else None)
        for node in deciding(self._uses.nodes, stage.writes):
            self._save_bits(node)
        for node in filter(is_costly, self._uses.nodes):
            self._save_after(node, active)
        for node in filter(inverse_in, self._uses.nodes):
            self._save_inverse(node)
        self.writes = [self.known.write(write._replace(value=b.truth())) for write in stage.writes]

    @property
    def loops(self) -> set[Level]:
        """Those with variables that are read from tapes."""
        return {x.detail[0].level for x in self._tapes if x.kind == "carried"}

    def _known(self, node: Node) -> Node | None:
        if node.kind == "carried":
            return self._from_its_ends(node) or self._tape(node, self.known)
        find = self._recorded_end if node.kind == "final" else self._recorded_step
        return self._read_back(node) or find(node)

    def _recorded_step(self, node: Node) -> Node | None:
        """A product with a loop's variable, from a tape, if the loop computes it anyway for the next trip."""
        if node.kind not in ("add", "sub", "dot") or node not in self._active or b.rank_of(node) < 2:
            return None
        if not self._uses.is_taken_as_bf16(node) or not (loop := _loop_through(node)):
            return None
        if node.levels != loop.around | {loop.level} or not all(x.source.is_grid for x in loop.around):
            return None
        own, level = self.known.in_loop(loop.level, node), self.known.level(loop.level)
        scope = (*map(self.known.level, in_order(loop.around)), level)
        layout = layout_of(scope, own.extents, [own], self.stage.writes)
        if layout is None or not layout.is_full or layout.pins or layout.fits.number != 1:
            return None
        buffer = layout.buffer(f"{node.name or 'value'}_tape", dtypes.bf16)
        write = Write("store", buffer, scope, layout.access, b.cast(own, buffer.dtype), own.location)
        buffer.tasks = lambda: [in_place(write, level)]
        return b.cast(b.load(buffer, layout.access), node.dtype)

    def _from_its_ends(self, variable: Node) -> Node | None:
        """If each trip sets only its own row, as in a triangular solve, a row is as at first or at last."""
        loop, i = variable.detail
        level, update = loop.level, loop.following[i]
        if level.is_tiles or update.kind != "select" or update.operands[2] is not variable:
            return None
        if (test := update.operands[0]).kind != "eq" or level.start not in test.operands:
            return None
        if level in (rows := test.operands[test.operands[0] is level.start]).levels:
            return None
        is_set = b.all_of([b.apply("ge", rows, level.low), b.apply("lt", rows, level.start)])
        return self.known.node(b.select(is_set, loop.final(i), loop.initial[i]))

    def _recorded_end(self, final: Node) -> Node | None:
        """A variable's last value, from the stage that fills the tapes, so that its loop runs once."""
        scope = in_order(final.levels)
        if final not in self._active or not all(level.source.is_grid for level in scope):
            return None
        own = self.known.rebuilt(final)
        layout = layout_of(in_order(own.levels), own.extents, [own], self.stage.writes)
        if layout is None or layout.pins or not layout.is_full:
            return None
        buffer = layout.buffer(f"last_{own.name or 'value'}", own.dtype)
        write = Write("store", buffer, in_order(own.levels), layout.access, own, own.location)
        buffer.tasks = lambda: [in_place(write)]
        return b.load(buffer, layout.access)

    def _read_back(self, node: Node, may_be_rounded: bool = True) -> Node | None:
        if node.kind == "opaque" and node not in self._saved:
            self._save_opaque(node)
        serves = may_be_rounded or inverse_in(node)  # what a rounded inverse goes into is rounded anyway
        if (saved := self._saved.get(node)) and (serves or saved.dtype is node.dtype):
            return b.cast((self.known if may_be_rounded else self.exact).rebuilt(saved), node.dtype)
        return None

    def is_exact(self, node: Node) -> bool:
        """Whether the backward pass computes the bits that the forward kernel had."""
        loads = (x for x in reachable([node]) if x.kind == "load" and x.dtype.is_float)
        return not is_summed(node) and all(x.detail[0].tasks is None for x in loads)

    def _save_bits(self, node: Node) -> None:
        origin = self.stage.origins.get(node)
        if (
            origin
            and set(origin.scope) == node.levels
            and node not in self._saved
            and not self.is_exact(node)
        ):
            layout = layout_of(origin.scope, node.extents, [node], self.stage.writes)
            if layout:
                self._save(node, origin, layout, node.dtype)

    def _save_after(self, node: Node, active: set[Node]) -> None:
        """Saves the last value that stands for it, so that a bias is added before any rounding."""
        origins = self.stage.origins
        chain = self._uses.last_needless(node, active)
        while chain[-1].kind == "view" and not chain[-1].name:
            chain.pop()
        names = filter(
            None, (origins[x].value.name_hint if x in origins else x.name for x in reversed(chain))
        )
        chain[-1].name = next(names, _NAMES.get(node.detail[1] if node.kind == "reduce" else "", "saved"))
        for own in reversed(chain):
            if (
                own in origins
                and set(origins[own].scope) == own.levels
                and is_no_larger(own, self.stage.writes)
            ):
                layout = layout_of(origins[own].scope, own.extents, [own], self.stage.writes)
                if layout and not layout.pins and own not in self._saved:
                    is_large = (
                        any(is_as_large(own, write) for write in self.stage.writes) and len(own.extents) > 1
                    )
                    self._save(
                        own, origins[own], layout, (is_large and self._uses.narrow_type(own)) or own.dtype
                    )
                break

    def inverse_type(self, node: Node) -> DType:
        return dtypes.bf16 if self._uses.is_taken_as_bf16(node) else node.dtype

    def _save_inverse(self, node: Node) -> None:
        """Its trips run one after another, which takes longer than reading it."""
        origin = self.stage.origins.get(node)
        if origin and set(origin.scope) == node.levels and is_no_larger(node, self.stage.writes):
            layout = layout_of(origin.scope, node.extents, [node], self.stage.writes)
            if layout and not layout.pins and node not in self._saved:
                self._save(node, origin, layout, self.inverse_type(node))

    def _save(self, node: Node, origin: Origin, layout: Layout, dtype: DType) -> None:
        buffer = layout.buffer(node.name or ("mask" if node.kind in tile.COMPARISONS else "saved"), dtype)
        self.saves[buffer] = Save(origin, layout._replace(is_full=layout.is_full and not origin.is_guarded))
        self._saved[node] = b.load(buffer, layout.access)

    def _save_opaque(self, node: Node) -> None:
        origin = self._forward.opaque[node]
        if origin and (layout := layout_of(origin.scope, node.extents, [node], self.stage.writes)):
            pins = [level.source for level in origin.scope if level.is_tiles and not level.source.size]
            self._save(node, origin, layout._replace(pins=pins), node.dtype)
            return

        def refuse() -> Sequence[Task]:
            message = "the backward pass needs what this reads, and it is read an unknown number of times"
            raise refusal(message, None, node.location)

        self._saved[node] = b.load(Buffer("lost", node.dtype, (), refuse), b.elements((), node.extents))

    def as_factor(self, node: Node) -> Node:
        """The value, perhaps as it was rounded for an output, where computing it again would be costly."""
        known = self.known.node(node)
        return self._stored(node) or known if any(x.kind in HEAVY for x in reachable([node])) else known

    def _stored(self, node: Node) -> Node | None:
        """A `where` on the way does no harm if it is the only use, since the gradient is masked by it."""
        for version in self.stage.versions.values():
            for write in version.writes:
                value, is_sole = write.value, len(self._uses.of(node)) <= 1
                if value.kind == "cast" and value.dtype.is_float and value.dtype.bits >= 16:
                    value = value.operands[0]
                is_sole = is_sole and len(self._uses.of(value)) <= 1 and len(self._uses.of(write.value)) == 0
                is_sole = (
                    is_sole and sum(x.value in (write.value, value, node) for x in self.stage.writes) == 1
                )
                if value is not node and not (
                    is_sole and value.kind == "select" and node in value.operands[1:]
                ):
                    continue
                if node.extents != write.value.extents or node.levels != set(write.scope):
                    continue
                if not is_sole and inside(write.access, write.buffer.shape).number != 1:
                    continue
                if write.kind == "store" and self._is_kept(version) and stands(write, version):
                    return b.load(version.buffer, self.known.access(write.access))
        return None

    def shortened(self, product: Product) -> Product:
        """With a stored quotient for its dividend and the reciprocal of its divisor, as in a softmax."""
        for node in self._uses.nodes:
            if node.kind == "div" and node.extents and (stored := self.as_factor(node)).kind == "load":
                dividend, divisor = (self.known.node(x) for x in node.operands)
                pair = Counter([dividend, *reciprocal(divisor).factors])
                if pair.total() == 2 and pair <= Counter(product.factors):
                    product = replace(
                        product, factors=(*(Counter(product.factors) - pair).elements(), stored)
                    )
        return product

    def _tape(self, variable: Node, rewriter: Rewriter) -> Node:
        """A loop's variable, outside the loop. Past the tape's end, the loop runs again up to the trip."""
        own = rewriter.rebuilt(variable)
        if own in self._tapes:
            return self._tapes[own]
        loop: Recurrence = own.detail[0]
        scope: Scope = (*in_order(loop.around), loop.level)
        layout = layout_of(scope, own.extents, [own], self.stage.writes, may_guess=True)
        if layout is None:
            result = _run_again(own, b.truth())
        else:
            buffer = layout.buffer(f"{own.name or 'value'}_tape", self._tape_type(own))
            write = Write("store", buffer, scope, layout.access._replace(mask=layout.fits), own, own.location)
            buffer.tasks = lambda: self._recording(write, layout)
            result = b.cast(b.load(buffer, layout.access), own.dtype)
            if layout.fits.number != 1:
                result = b.select(layout.fits, result, _run_again(own, b.apply("not", layout.fits)))
        self._tapes[own] = result
        return result

    def _tape_type(self, variable: Node) -> DType:
        """bf16 for a matrix or its gradient, if the loop's products round all its matrices to that anyway."""
        source = variable.detail[0].level.source
        variables = (
            x for x in self._uses.nodes if x.kind == "carried" and x.detail[0].level.source is source
        )
        types = {self._uses.multiplied_type(x) for x in variables if b.rank_of(x) > 1}
        is_matrix = b.rank_of(variable) > 1 and variable.dtype is dtypes.f32
        return dtypes.bf16 if is_matrix and types == {dtypes.bf16} else variable.dtype

    def _recording(self, write: Write, layout: Layout) -> list[Task]:
        write = self.taped.write(write._replace(value=b.truth()))._replace(
            value=b.cast(self.taped.rebuilt(write.value), write.buffer.dtype)
        )
        is_ragged = layout.fits.number != 1 or any(level.outer for level in write.scope)
        return [*([filling(write.buffer)] if is_ragged else []), in_place(write, write.scope[-1])]


def _loop_through(node: Node) -> Recurrence | None:
    """The one whose variables lead by a product to this tile of a trip's rows, and on to the next trip."""
    loops = {x.detail[0] for x in reachable([node], lambda x: x.kind != "final") if x.kind == "carried"}
    if len(loops) != 1 or (loop := loops.pop()).level not in node.extents or loop.condition:
        return None
    products = (x for x in reachable([node], b.is_map) if x.kind == "dot")
    is_product = any(b.uncast(b.without_views(y)) in loop.carried for x in products for y in x.operands)
    return loop if is_product and loop.guard.number == 1 and node in reachable(loop.following) else None


def _run_again(variable: Node, is_needed: Node) -> Node:
    """Over the trips before this one."""
    loop, i = variable.detail
    level: Level = loop.level
    after = level.stop if level.is_tiles else b.add(level.start, 1)
    low, high = (after, level.high) if loop.descends else (level.low, level.start)
    low = b.apply("max", low, level.low) if loop.descends else low
    own = level_of(level.source, low, b.select(is_needed, b.apply("min", high, level.high), low))
    number = b.add(own.number, b.add(level.number, 1)) if loop.descends else own.number
    rewriter = Rewriter(images={level: Image(own, own.start, own.stop, number)})
    return rewriter.rebuilt(variable).detail[0].final(i)
