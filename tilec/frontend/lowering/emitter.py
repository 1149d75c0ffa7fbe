"""The state of lowering one kernel: where operations go, where in the source we are, and what is known."""

from __future__ import annotations

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Block, SSAValue

from tilec import dtypes
from tilec.abi.signature import Constant
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.build import Builder, OpT
from tilec.dialects.syntax import location_of
from tilec.dialects.types import Axis, Extent, TileType
from tilec.dtypes import DType
from tilec.errors import CompileError, Place, TileWarning
from tilec.frontend import limits, tree
from tilec.frontend.files import Defined
from tilec.frontend.lowering.extents import ExtentPolynomials
from tilec.frontend.lowering.values import Range, Value, show_extents

Inliner = Callable[["Emitter", Defined, Sequence[Value], Mapping[str, Value]], Value]


class Emitter(Builder):
    def __init__(self, place: Place, inliner: Inliner) -> None:
        super().__init__(Block())
        self.kernel_block, self.place = self.block, place
        self._inliner = inliner
        self.polynomials = ExtentPolynomials()
        self.consts: dict[tree.Const, Value] = {}
        self.ranges: dict[Axis, Range] = {}  # each as `tiles` made it
        self.axis_names: dict[str, None] = {}  # an ordered set
        self.extent_symbols: set[str] = set()
        self.overrides: Mapping[str, Constant] = {}
        self.tunables: dict[str, tuple[Constant, ...]] = {}
        self.guessed_types: dict[SSAValue, Callable[[Value], None]] = {}  # see `Carried`
        self.example: list[tuple[tree.Binding, Value]] = []
        self.calls: list[tree.Definition] = []  # those being inlined, the outermost first
        self.stage: tile.StageOp | None = None  # that is being written
        self.in_grid_head = False
        self.in_prelude = False
        self.expands_functions = False
        self.regions = 0  # run-time branches and loops around the current block
        self._steps = 0
        self._operations = 0
        self._locations: dict[Place, LocationAttr] = {}
        self._constants: dict[tuple[Block, DType, str], SSAValue] = {}
        self._warned: set[Place] = set()

    @property
    def in_stage(self) -> bool:
        return self.stage is not None

    def at(self, node: tree.Node) -> None:
        """Later errors and operations belong to this node; in the prelude, they stay with the user's call."""
        if not self.in_prelude:
            self.place = node.place

    def error(self, message: str, hint: str | None = None) -> CompileError:
        return CompileError(message, self.place, hint)

    def warn(self, message: str) -> None:
        if self.place not in self._warned:
            self._warned.add(self.place)
            warnings.warn(TileWarning(f"{self.place}: {message}"), stacklevel=1)

    def inline(self, callee: Defined, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        return self._inliner(self, callee, arguments, keywords)

    def revise_guess(self, value: Value, like: Value) -> None:
        """If a loop only guessed the type of `value`, builds that loop again with the type of `like`."""
        if isinstance(value, SSAValue) and value in self.guessed_types:
            self.guessed_types[value](like)

    def count_step(self) -> None:
        """Counts an operator or a call, since one on constants takes time though it emits nothing."""
        self._steps += 1
        if self._steps > limits.OPERATIONS:
            raise self.error(limits.TOO_MANY_OPERATIONS, limits.TOO_MANY_OPERATIONS_HINT)

    def count_operations(self, count: int) -> None:
        self._operations += count
        if self._operations > limits.OPERATIONS:
            raise self.error(limits.TOO_MANY_OPERATIONS, limits.TOO_MANY_OPERATIONS_HINT)

    def add(self, op: OpT) -> OpT:
        self.count_operations(not isinstance(op, tile.ConstantOp))
        for result in op.results:
            if isinstance(result.type, TileType):
                self._check_tile(result.type.data.extents)
        if self.place not in self._locations:
            self._locations[self.place] = location_of(self.place)
        self.location = self._locations[self.place]
        return super().add(op)

    def constant(
        self, number: tile.Number, dtype: DType = dtypes.i64, extents: Sequence[Extent] = ()
    ) -> SSAValue:
        if extents:
            return super().constant(number, dtype, extents)
        key = (self.block, dtype, repr(number))
        if key not in self._constants:
            self._constants[key] = super().constant(number, dtype)
        return self._constants[key]

    def length(self, extent: Extent) -> SSAValue:
        """How many elements an axis of this extent has now."""
        if isinstance(extent, Axis):
            return self.map("sub", self.ranges[extent].stop, self.ranges[extent].start)
        return self.at_least_zero(self.value_of(extent))

    def value_of(self, size: Size | int) -> SSAValue:
        return self.size(size, self.polynomials.symbols)

    def at_least_zero(self, value: SSAValue) -> SSAValue:
        is_safe = self.polynomials.is_never_negative(self.polynomials(value))
        return value if is_safe else self.map("max", value, 0)

    def new_axis(self, variable: str, size: int | None) -> Axis:
        stem = re.sub(r"[^A-Za-z0-9_]", "", variable).lstrip("0123456789") or "axis"
        numbers = (*range(2, 10), *range(max(10, len(self.axis_names)), 2 * len(self.axis_names) + 11))
        name = stem if stem not in self.axis_names else None
        name = name or next(f"{stem}{n}" for n in numbers if f"{stem}{n}" not in self.axis_names)
        self.axis_names[name] = None
        return Axis(name, size)

    @contextlib.contextmanager
    def into(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    @contextlib.contextmanager
    def region(self, block: Block) -> Iterator[None]:
        """As `into`, for a block whose running is decided at run time."""
        if self.regions >= limits.NESTING:
            hint = "each `elif` counts, and so does what follows a conditional `break` or `return`"
            raise self.error(f"branches and loops are {limits.TOO_DEEP}", hint)
        self.regions += 1
        try:
            with self.into(block):
                yield
        finally:
            self.regions -= 1

    def need_stage(self, what: str) -> None:
        if not self.in_stage:
            hint = (
                "a kernel's own statements work on sizes and scalars; put this under `grid:` to run it once"
            )
            raise self.error(f"{what} must be inside a grid", hint)

    def _check_tile(self, extents: Sequence[Extent]) -> None:
        self.need_stage("a tile")
        if self.in_grid_head:
            hint = "compute the bound in an earlier grid, store it in a `temp`, and read it here"
            raise self.error("the axes of a grid can depend on scalars alone, not on tiles", hint)
        if len(extents) > limits.RANK:
            raise self.error(f"a tile of rank {len(extents)}; the limit is rank {limits.RANK}")
        bounds = (e if isinstance(e, int) else e.size or 1 for e in extents if not isinstance(e, Size))
        if math.prod(bound or 1 for bound in bounds) > limits.TILE_ELEMENTS:
            message = f"a tile of {show_extents(extents)} fits neither registers nor shared memory"
            raise self.error(message, "cut it into smaller ones with `tiles`")
        for extent in extents:
            if isinstance(extent, Size):
                self.extent_symbols |= extent.symbols
