"""What the rules share while they work on one kernel: its sizes, its stages' nests, and drafts of stages."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, SSAValue

from tilec.abi.sizes import Size
from tilec.abi.variant import NARROW_LIMIT, Variant
from tilec.analysis.bounds import Bound, Bounds
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.dialects import tile
from tilec.dialects.decisions import variant_of
from tilec.dialects.types import Axis, Extent
from tilec.passes.rewriting import remove_dead_code, target_of
from tilec.passes.tile.fuse_stages.nests import Nest
from tilec.passes.tile.strip_mining import AxisNames

T = TypeVar("T")


class _VariantBounds(Bounds):
    """Reads the sizes' classes from the variant, which `specialize` has yet to write into the kernel."""

    def __init__(self, kernel: func.FuncOp, variant: Variant | None) -> None:
        self._variant = variant
        self._names: dict[SSAValue, str] = dict(zip(kernel.args, tile.argument_names(kernel)))
        self._known = {}

    def _of_argument(self, value: SSAValue, block: Block) -> Bound:
        if self._variant and (
            size := dict(self._variant.fused_for or self._variant.sizes).get(self._names.get(value, ""))
        ):
            return Bound(size.low, size.high, size.divisor)
        if value.type == i64 and not self._variant:
            return Bound(0, NARROW_LIMIT)
        return super()._of_argument(value, block)


class FusionContext:
    def __init__(self, kernel: func.FuncOp, eagerness: float = 1, takes_parts: bool = True) -> None:
        self.takes_parts = takes_parts
        self.target, self._eagerness = target_of(tile.stages_in(kernel)[0]), eagerness
        self.kernel, self.symbols = kernel, tile.symbols_of(kernel)
        self._variant = variant_of(kernel)
        self.stages = tile.stages_in(kernel)  # in program order
        self._bounds = _VariantBounds(kernel, self._variant)
        self._axis_names = AxisNames(kernel)
        self._nests: dict[tile.StageOp, Nest] = {}
        self._drafts: list[tile.StageOp] = []

    def nest(self, stage: tile.StageOp) -> Nest:
        if stage not in self._nests:
            self._nests[stage] = Nest(stage, ScalarPolynomials(self.kernel))
        return self._nests[stage]

    def edited(self, stage: tile.StageOp) -> Nest:
        self._nests.pop(stage, None)
        return self.nest(stage)

    def is_private(self, tensor: SSAValue, group: Collection[tile.StageOp]) -> bool:
        """Whether it is a temp that no other stage reads."""
        return isinstance(tensor.owner, tile.TempOp) and all(x in group for x in self.readers(tensor))

    def readers(self, tensor: SSAValue) -> list[tile.StageOp]:
        return [stage for stage in self.stages if tensor in self.nest(stage).read]

    def last_writers(self, tensors: set[SSAValue], stage: tile.StageOp) -> list[Nest]:
        """The last stage before this one to write each of the tensors, latest first."""
        found = []
        for nest in self.before(stage):
            if tensors & nest.written:
                found.append(nest)
                tensors = tensors - nest.written
        return found

    def before(self, stage: tile.StageOp) -> list[Nest]:
        """Latest first."""
        return [self.nest(other) for other in reversed(self.stages[: self.stages.index(stage)])]

    def bound(self, size: Size | int) -> Bound:
        """Never negative. Without a variant it is only an estimate."""
        size = Size.of(size)
        if not size.symbols <= self.symbols.keys():
            return Bound(0, NARROW_LIMIT)
        low, high, _ = self._bounds.of_size(size, self.symbols)
        return Bound(max(low, 0), max(high, 0))

    def longest(self, extent: Extent) -> int:
        """A range without a size counts as 1, since it can shrink to that."""
        return (extent.size or 1) if isinstance(extent, Axis) else self.bound(extent).high

    def elements(self, shape: Iterable[Extent]) -> int:
        return math.prod(map(self.longest, shape))

    def pays(self, lost: float, saved: float) -> bool:
        """Both are seconds, from `cost/sketches.py`."""
        return lost <= self._eagerness * saved

    def may_be_empty(self, size: Size | int) -> bool:
        return self.bound(size).low == 0 or not (self._variant or Size.of(size).constant)

    def is_never_negative(self, size: Size) -> bool:
        if self._variant is None or not size.symbols <= self.symbols.keys():
            return size.constant is not None and size.constant >= 0
        return self._bounds.of_size(size, self.symbols).low >= 0

    def divisor(self, size: Size) -> int:
        """As far as is known; 0 for 0."""
        return self._bounds.of_size(size, self.symbols).divisor

    def is_mappable(self, tensor: SSAValue) -> bool:
        """Whether its rows are aligned, as a temp's are."""
        classes = self._variant.tensors if self._variant else ()
        return all(known.mappable for name, known in classes if self.symbols[name] is tensor)

    def new_axis(self, like: str) -> Axis:
        return self._axis_names.new(f"{like}_", 2)

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """The drafts that are made within, and not put into the kernel, go at its end."""
        try:
            yield
        finally:
            for draft in self._drafts:
                if draft.parent is None:
                    self.discard(draft)
            self._drafts.clear()

    def adopt(self, draft: tile.StageOp) -> tile.StageOp:
        self._drafts.append(draft)
        return draft

    def draft(self, nest: Nest) -> Nest:
        """A stage that may be edited, since it is outside the kernel: a copy, unless it is one already."""
        return nest if nest.stage.parent is None else self.copy(nest)

    def restyled(
        self, nest: Nest, find: Callable[[Nest], T | None], edit: Callable[[T, Nest, FusionContext], None]
    ) -> Nest:
        """A draft that is edited until `find` finds nothing more; the nest itself if it finds nothing."""
        if find(nest) is not None:
            nest = self.draft(nest)
            while (found := find(nest)) is not None:
                edit(found, nest, self)
                remove_dead_code(nest.stage)
                nest = self.edited(nest.stage)
        return nest

    def copy(self, nest: Nest) -> Nest:
        return self.nest(self.adopt(nest.stage.clone()))

    def discard(self, stage: tile.StageOp) -> None:
        self._nests.pop(stage, None)
        if stage.parent is not None:
            self.stages.remove(stage)
            stage.detach()
        stage.drop_all_references()
