"""Loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import DenseArrayBase, IntAttr, StringAttr, UnitAttr, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    prop_def,
    result_def,
    traits_def,
    var_operand_def,
)

from tilec import dtypes
from tilec.dialects.kinds import AtomicKind
from tilec.dialects.syntax import IntsAttr, Op, check, check_kind
from tilec.dialects.tile.cache_hints import verify_cache_hints
from tilec.dialects.tile.elementwise import check_broadcasts
from tilec.dialects.traits import ReadsTensor, WritesTensor
from tilec.dialects.types import (
    TensorType,
    dtype_of,
    extents_of,
    tensor_of,
)

RAGGED = "ragged"  # the attribute of an access whose rows each have their own start and length. Only a hint.
SELDOM = "seldom"  # that of an atomic whose mask is hardly ever true. Likewise.


class Index(NamedTuple):
    """The position along one axis of a tensor: `start`, plus `step` for each place along the tile's `axis`.

    `start` is an i64 scalar, or for a gather an i64 tile that broadcasts. `step` is an i64 scalar; it is
    ignored where `axis` is -1. (`narrow-indices` may make either i32.)
    """

    start: SSAValue
    step: SSAValue
    axis: int = -1


class Access(Op):
    """An operation on the elements of `base` at an Index for each of its axes, where `mask` holds.

    Along each axis the position is its `starts`, a scalar or a gather's tile, plus its `steps` for each
    place along the tile's axis that `axes` names (-1 for none). Positions outside `base` are left alone.
    After `pad-tiles`, so are the tile's places past `lengths`. After `bound-accesses` only `lengths` and
    `mask` are checked, and after `hoist-gathers` a gather's index need not be a position in the tensor.
    """

    base = operand_def()
    starts = var_operand_def()
    steps = var_operand_def()
    lengths = var_operand_def()
    mask = opt_operand_def()
    value = operand_def()  # what is written, or a load's fill
    axes = prop_def(IntsAttr)
    vector = opt_prop_def(IntAttr)  # elements that move together along the base's unit axis
    inside = opt_prop_def(IntsAttr)  # the base's axes on which it cannot stray, from `pad-tiles`
    skewed = opt_prop_def(IntAttr)  # from `skew-rows`: its gather's runs of so many are valid together
    body = opt_prop_def(IntAttr)  # and, up to this place, neighbours in memory with a run's room round them
    aligned = opt_prop_def(UnitAttr)  # and each starts at a multiple of its size
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def _initialize(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        lengths: Sequence[SSAValue],
        mask: SSAValue | None,
        value: SSAValue,
        results: Sequence[Attribute],
        own_operands: Sequence[SSAValue | None] = (),
        **properties: Attribute,
    ) -> None:
        starts, steps = [index.start for index in indices], [index.step for index in indices]
        super().__init__(
            operands=[*own_operands, base, starts, steps, lengths, mask, value],
            properties={"axes": IntsAttr(tuple(index.axis for index in indices)), **properties},
            result_types=results,
        )

    def update(
        self, mask: SSAValue | None, lengths: Sequence[SSAValue], indices: Sequence[Index] | None = None
    ) -> None:
        indices = self.indices if indices is None else indices
        starts, steps = [index.start for index in indices], [index.step for index in indices]
        names = [name for name, _ in self.get_irdl_definition().operands]
        leading = (getattr(self, name) for name in names[: names.index("starts")])
        groups: list[Sequence[SSAValue]] = [[] if operand is None else [operand] for operand in leading]
        groups += [starts, steps, lengths, [] if mask is None else [mask], [self.value]]
        self.operands = [operand for group in groups for operand in group]
        self.properties["operandSegmentSizes"] = DenseArrayBase.from_list(i32, list(map(len, groups)))
        self.axes = IntsAttr(tuple(index.axis for index in indices))

    @property
    def indices(self) -> list[Index]:
        return [Index(*parts) for parts in zip(self.starts, self.steps, self.axes.data)]

    @property
    def tile(self) -> SSAValue:
        """The tile or scalar that is read or written; it has the access's full extents."""
        return self.results[0] if self.results else self.value

    @property
    def data(self) -> list[SSAValue]:
        """The operands that hold elements, not positions."""
        return [self.value]

    def verify_(self) -> None:
        extents = extents_of(self.tile)
        rank = len(
            tensor_of(self.base).shape if isinstance(self.base.type, TensorType) else extents_of(self.base)
        )
        check(len(self.starts) == len(self.steps) == len(self.axes.data) == rank, "each axis needs one index")
        check(all(axis < len(extents) for axis in self.axes.data), "an axis is out of range")
        check(len(self.lengths) in (0, len(extents)), "each axis of the tile needs one length")
        check(dtype_of(self.tile) is dtype_of(self.value), "element types differ")
        rounds = (dtype_of(self.base), dtype_of(self.tile)) == (dtypes.f32, dtypes.tf32)
        check(dtype_of(self.tile) is dtype_of(self.base) or rounds, "element types differ")
        check(self.mask is None or dtype_of(self.mask) is dtypes.bool_, "the mask must be bool")
        check((self.skewed is None) == (self.body is None), "`skewed` and `body` go together")
        if self.skewed and self.body:
            check(
                self.skewed.data > 0 and self.body.data % self.skewed.data == 0, "`body` must be whole runs"
            )
        verify_cache_hints(self)
        for operand in (*self.starts, self.mask, self.value):
            check_broadcasts(operand, extents)


@irdl_op_definition
class LoadOp(Access):
    """Reads a tensor, or indexes a tile. What is left alone becomes `value`, which broadcasts.

    It may read f32 as tf32, which rounds as a cast does.
    """

    name = "tile.load"
    result = result_def()
    traits = traits_def(ReadsTensor())

    def __init__(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        fill: SSAValue,
        type: Attribute,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
    ) -> None:
        self._initialize(base, indices, lengths, mask, fill, [type])


@irdl_op_definition
class StoreOp(Access):
    """Writes `value` to a tensor."""

    name = "tile.store"
    patch = opt_prop_def(IntsAttr)  # from `share-loads`: the neighbours that a thread holds along each axis
    traits = traits_def(WritesTensor())

    def __init__(
        self,
        base: SSAValue,
        indices: Sequence[Index],
        value: SSAValue,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
    ) -> None:
        self._initialize(base, indices, lengths, mask, value, [])

    def verify_(self) -> None:
        super().verify_()
        if self.patch:
            check(len(self.patch.data) == len(extents_of(self.value)), "`patch` needs a side for each axis")
            check(all(side.bit_count() == 1 for side in self.patch.data), "a patch's sides are powers of 2")


def atomic_types(kind: str) -> tuple[dtypes.DType, ...]:
    integers = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
    if kind in ("and", "or", "xor"):
        return integers
    return *integers, dtypes.f32, dtypes.f64, *(dtypes.f16, dtypes.bf16) * (kind == "add")


@irdl_op_definition
class AtomicOp(Access):
    """Combines `value` into a tensor by an AtomicKind. Gives the old values, 0 where left alone.

    A `cas` writes `value` where the old one has the bits of `expected`.
    """

    name = "tile.atomic"
    expected = opt_operand_def()
    kind = prop_def(StringAttr)
    copies = opt_prop_def(IntAttr)  # from `choose-config`: of the tensor, in each block's shared memory
    result = result_def()
    traits = traits_def(ReadsTensor(), WritesTensor())

    def __init__(
        self,
        kind: str,
        base: SSAValue,
        indices: Sequence[Index],
        value: SSAValue,
        mask: SSAValue | None = None,
        lengths: Sequence[SSAValue] = (),
        expected: SSAValue | None = None,
    ) -> None:
        self._initialize(base, indices, lengths, mask, value, [value.type], [expected], kind=StringAttr(kind))

    @property
    def data(self) -> list[SSAValue]:
        return [self.value] if self.expected is None else [self.expected, self.value]

    @property
    def commutes(self) -> bool:
        """Whether, but for roundings, two of its kind leave the same in the tensor in either order."""
        return self.kind.data not in ("exchange", "cas")

    def verify_(self) -> None:
        super().verify_()
        check_kind(self.kind, AtomicKind)
        kind, dtype = self.kind.data, dtype_of(self.value)
        check(dtype in atomic_types(kind), f"{kind} does not take {dtype}")
        check((self.expected is None) == (kind != "cas"), "a `cas`, and no other, has `expected`")
        check(self.expected is None or self.expected.type == self.value.type, "`expected` differs in type")
        check(not (self.copies and self.result.uses), "with `copies` there are no old values")
