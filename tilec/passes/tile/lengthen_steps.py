"""A loop over short groups of decoded weights takes several at a time, as one longer product.

    for g in range(K // 32):                       for j in range(cdiv(K // 32, 4)):
        w = q[32 * g : …, n] * s[g, None, n]  ─►       w = q[128 * j : …, n] * repeat(s[4 * j : …, n], 32)
        acc += x[m, 32 * g : …] @ w                    acc += x[m, 128 * j : …] @ w

Each trip waits for a ring and for its MMAs, which a short step does not pay for. Where the groups may not
divide evenly, those past the end must provably add zeros.
"""

from __future__ import annotations

import functools
import math

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Call, Size
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import is_pure, terminator_of, without_views, written_tensors
from tilec.analysis.decodes import is_decoded
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.analysis.slices import operand_slice
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import dtype_of, extents_of, is_tile, retype, tensor_of, value_type
from tilec.passes.rewriting import kernels_in, ops_in, remove_dead_code, target_of
from tilec.passes.tile.simplify import simplify

_KEEP_FINITE = ("cast", "bitcast", "broadcast", "select", "neg", "add", "sub", "mul", "fma")


class LengthenSteps(ModulePass):
    name = "lengthen-steps"
    needs = Form.STREAMED

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            stages = [stage for stage in tile.stages_in(kernel) if target_of(stage).has_wgmma]
            if sum(_lengthen(loop, stage) for stage in stages for loop in ops_in(stage, scf.ForOp)):
                simplify(kernel)


class _Unsuitable(Exception):
    pass


def _lengthen(loop: scf.ForOp, stage: tile.StageOp) -> bool:
    dots = [op for op in loop.body.ops if isinstance(op, tile.DotOp)]
    depth = extents_of(dots[0].a)[-1] if dots else None
    if not isinstance(depth, int) or depth not in (16, 32, 64) or not _only_adds_up(loop, dots, stage):
        return False
    kernel, factor = tile.kernel_of(stage), tunables.DECODED_K_STEP // depth
    trips, joining = Bounds(kernel)(loop.ub), _Joining(loop, kernel, factor)
    if trips.high < factor or not (
        trips.divisible_by(factor) or all(map(joining.adds_zeros_past_the_end, dots))
    ):
        return False
    try:
        operands = [joining.operands_of(dot) for dot in dots]
    except _Unsuitable:
        remove_dead_code(stage)
        return False
    for dot, (a, b) in zip(dots, operands):
        dot.operands[0], dot.operands[1] = a, b
    users = list(joining.counter.uses)
    first = Builder.after_definition(joining.counter).map("mul", joining.counter, factor)
    for use in users:
        use.operation.operands[use.index] = first
    loop.operands[1] = Builder.before(loop).map("cdiv", loop.ub, factor)
    return True


def _only_adds_up(loop: scf.ForOp, dots: list[tile.DotOp], stage: tile.StageOp) -> bool:
    """Each of its variables is the sum of one product of a decoded operand, all of one depth."""
    block, written = loop.body.block, written_tensors(stage)
    pairs = set(zip(block.args[1:], terminator_of(block).operands))
    return (
        (tile.constant_of(loop.lb), tile.constant_of(loop.step)) == (0, 1)
        and len({extents_of(dot.a)[-1] for dot in dots}) == 1
        and pairs == {(dot.addend, dot.result) for dot in dots}
        and all(x.has_one_use() for pair in pairs for x in pair)
        and all(not dot.scales and (is_decoded(dot.a) or is_decoded(dot.b)) for dot in dots)
        and all(is_pure(op, written) for op in list(block.ops)[:-1])
    )


def _required_multiples(kernel: func.FuncOp, polynomials: ScalarPolynomials) -> dict[str, Size]:
    """`32 * K` for K, after `require K % 32 == 0`."""
    conditions = [op.condition for op in kernel.body.block.ops if isinstance(op, tile.RequireOp)]
    divisors: dict[str, int] = {}
    for condition in conditions:
        conditions += tile.operands_of(condition, "and")
        sides = tile.operands_of(condition, "eq")
        remainder = tile.operands_of(sides[0], "mod") if sides and tile.constant_of(sides[1]) == 0 else ()
        if remainder and is_integral(remainder[0]) and (divisor := tile.constant_of(remainder[1])):
            size = polynomials(remainder[0])
            if size.symbols == {name := str(size)}:
                divisors[name] = math.lcm(divisors.get(name, 1), int(divisor))
    return {name: Size.of(name) * divisor for name, divisor in divisors.items()}


def _from_a_tensor(value: SSAValue) -> tile.LoadOp | None:
    return op if isinstance(op := value.owner, tile.LoadOp) and not is_tile(op.base) else None


def _reaches(end: Size, size: Size) -> bool:
    """They are equal, or round one quotient, as `4 * cdiv(K, 32)` and `K // 8` do. `end` must round it up."""

    def quotient(x: Size, functions: tuple[str, ...]) -> tuple[Size, int, int]:
        match x.terms:
            case [([Call(function, left, right)], times)] if (
                function in functions and (right.constant or 0) > 0
            ):
                return left * times, right.constant or 1, times
        return x, 1, 1

    (above, below, times), (whole, parts, once) = (
        quotient(end, ("cdiv",)),
        quotient(size, ("cdiv", "floordiv")),
    )
    return end == size or (times > 0 and once == 1 and above * parts == whole * below)


class _Joining:
    """Makes the tiles of `factor` trips from the counter's on, each as one."""

    def __init__(self, loop: scf.ForOp, kernel: func.FuncOp, factor: int) -> None:
        self.loop, self.kernel, self.factor, self.counter = loop, kernel, factor, loop.body.block.args[0]
        self.polynomials, self.builder = ScalarPolynomials(kernel), Builder.before(loop)
        self.along = functools.cache(self._along)
        self.varying: set[SSAValue] = {self.counter}
        for op in loop.body.ops:
            self.varying.update(op.results if self.varying.intersection(op.operands) else ())

    def operands_of(self, dot: tile.DotOp) -> tuple[SSAValue, SSAValue]:
        self.builder = Builder.before(dot)
        return self.along(dot.a, 1), self.along(dot.b, 0)

    def adds_zeros_past_the_end(self, dot: tile.DotOp) -> bool:
        """One operand is then all zeros, and the other is made of zeros and finite constants."""

        def is_finite(value: SSAValue) -> bool:
            op, number = value.owner, tile.constant_of(value)
            if (load := _from_a_tensor(value)) and value in self.varying:
                return tile.constant_of(load.value) == 0 and self._ends_with_the_loop(load)
            if not dtype_of(value).is_float or isinstance(op, tile.ViewOp | tile.RepackOp):
                return True
            is_plain = isinstance(op, tile.MapOp) and op.kind.data in _KEEP_FINITE
            is_regrouped = isinstance(op, tile.LoadOp) and not load
            return is_plain or is_regrouped or (number is not None and math.isfinite(number))

        def is_computed(value: SSAValue) -> bool:
            is_data = is_tile(value) or dtype_of(value).is_float
            return is_data and isinstance(value.owner, Operation) and not _from_a_tensor(value)

        has_zeros = any(_from_a_tensor(without_views(x)) for x in (dot.a, dot.b))
        return has_zeros and all(map(is_finite, operand_slice((dot.a, dot.b), is_computed)))

    def _ends_with_the_loop(self, load: tile.LoadOp) -> bool:
        multiples = _required_multiples(self.kernel, self.polynomials)
        end = {str(self.polynomials(self.counter)): self.polynomials(self.loop.ub)}
        return any(
            _reaches(
                self.polynomials(start).substitute(end).substitute(multiples), size.substitute(multiples)
            )
            for start, size in zip(load.starts, tensor_of(load.base).shape)
            if start in self.varying and not is_tile(start)
        )

    def _moving_index(self, load: tile.LoadOp, length: int) -> int:
        """The only one that changes with the trips. It must move on by so many places."""
        moving = [i for i, start in enumerate(load.starts) if start in self.varying]
        is_plain = not is_tile(load.base) and not load.mask and not is_tile(load.value)
        if is_plain and len(moving) == 1 and not self.varying.intersection((*load.steps, load.value)):
            (counter,), start = self.polynomials(self.counter).symbols, load.starts[moving[0]]
            parts = None if is_tile(start) else self.polynomials(start).linear_in(counter)
            others = [self.polynomials.symbols[name] for name in parts[1].symbols] if parts else []
            if parts and parts[0].constant == length and self.varying.isdisjoint(others):
                return moving[0]
        raise _Unsuitable

    def _stacked(self, value: SSAValue) -> SSAValue:
        """With a new first axis for the trips, which is of 1 where they agree."""
        builder, op, extents = self.builder, value.owner, extents_of(value)
        if value not in self.varying:
            return builder.view(value, [-1, *range(len(extents))]) if extents else value
        if isinstance(op, tile.ViewOp):
            return builder.view(self._stacked(op.source), [0, *(i + (i >= 0) for i in op.axes.data)])
        type = value_type(dtype_of(value), [self.factor, *extents])
        if isinstance(op, tile.MapOp) and all(is_tile(x) or x not in self.varying for x in op.of):
            return self._like(op, [self._stacked(x) for x in op.of], type)
        if not isinstance(op, tile.LoadOp) or op.indices[moving := self._moving_index(op, 1)].axis >= 0:
            raise _Unsuitable
        indices = [
            tile.Index(start, builder.constant(1), 0)
            if i == moving
            else tile.Index(self._stacked(start), step, axis + (axis >= 0))
            for i, (start, step, axis) in enumerate(op.indices)
        ]
        return builder.add(tile.LoadOp(op.base, indices, op.value, type)).result

    def _along(self, value: SSAValue, axis: int) -> SSAValue:
        """End to end along an axis. One of 1 stays so where the trips agree."""
        builder, extents = self.builder, list(extents_of(value))
        if not extents or not isinstance(length := extents[axis], int):
            if extents or value in self.varying:
                raise _Unsuitable
            return value
        if length == 1:
            order = [0 if i == axis else i + 1 for i in range(len(extents))]
            return builder.view(self._stacked(value), order) if value in self.varying else value
        extents[axis] = length * self.factor
        op, type = value.owner, value_type(dtype_of(value), extents)
        if isinstance(op, tile.IotaOp):
            return builder.map("mod", builder.iota(extents, axis, dtype_of(value)), length)
        if isinstance(op, tile.ViewOp):
            return builder.view(self.along(op.source, op.axes.data[axis]), op.axes.data)
        if isinstance(op, tile.MapOp | tile.RepackOp | tile.ConstantOp):
            return self._like(op, [self._spread(x, axis, length) for x in op.operands], type)
        if not isinstance(op, tile.LoadOp):
            raise _Unsuitable
        if tile.REGROUPS in op.attributes:
            return self._regrouped(op, axis, length, type)
        moving, indices = self._moving_index(op, length), op.indices
        runs = [(i, tile.constant_of(x.step)) for i, x in enumerate(indices) if x.axis == axis]
        if runs != [(moving, 1)] or any(is_tile(x) and extents_of(x)[axis] != 1 for x in op.starts):
            raise _Unsuitable
        return builder.add(tile.LoadOp(op.base, indices, op.value, type)).result

    def _spread(self, value: SSAValue, axis: int, length: int) -> SSAValue:
        """An operand of what has that length in one trip."""
        joined = self.along(value, axis)
        is_broadcast = value in self.varying and extents_of(value)[axis] == 1
        return self.builder.repeat(joined, axis, length) if is_broadcast else joined

    def _regrouped(self, op: tile.LoadOp, axis: int, length: int, type: Attribute) -> SSAValue:
        builder, old = self.builder, extents_of(op.base)
        indices = [x._replace(start=self._spread(x.start, axis, length)) for x in op.indices]
        inner = op.axes.data.index(axis) if axis in op.axes.data else axis
        if axis not in op.axes.data:
            is_outermost = len(old) > axis and old[:axis] == extents_of(op.result)[:axis]
            if not is_outermost or not isinstance(each := old[axis], int) or indices[axis].axis >= 0:
                raise _Unsuitable
            trip = builder.map(
                "floordiv", builder.iota([length * self.factor] * len(extents_of(op.result)), axis), length
            )
            start = builder.map("add", indices[axis].start, builder.map("mul", trip, each))
            indices[axis] = indices[axis]._replace(start=start)
        if op.base not in self.varying:
            raise _Unsuitable
        gather = builder.add(tile.LoadOp(self.along(op.base, inner), indices, op.value, type))
        gather.attributes[tile.REGROUPS] = op.attributes[tile.REGROUPS]
        return gather.result

    def _like(self, op: Operation, operands: list[SSAValue], type: Attribute) -> SSAValue:
        copy = self.builder.add(op.clone())
        copy.operands = operands
        retype(copy.results[0], type)
        return copy.results[0]
