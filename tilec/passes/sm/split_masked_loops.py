"""Gives the iterations that need no mask a loop of their own, by peeling the others.

    scf.for %i = 0 to %n {                          scf.for %i = 0 to %whole { …%s… }
      select(128 * %i + iota < %S, %s, -inf)   ─►   scf.for %i = %whole to %n { select(…) }

A comparison that is linear in the counter holds for every element of a tile over one interval of
iterations. The loop is cut at that interval's ends, and inside it the comparison is a constant. Padding,
a causal mask and a sliding window are all of this kind. For the padding of the grid's own tile, the interval
is all or nothing. In the trip that pipelining has put before a loop, a branch on the same inequalities skips
the mask.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.abi.sizes import Size
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import GRID_LOOP, ancestors, defined_inside, terminator_of
from tilec.analysis.polynomials import Polynomials
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.types import is_tile
from tilec.passes.rewriting import add_if, kernels_in, maker, ops_in, remove_dead_code, replace
from tilec.passes.tile.simplify import simplify

_SAFE_MAGNITUDE = 1 << 60  # the cut is worked out in i64


class SplitMaskedLoops(ModulePass):
    name = "split-masked-loops"
    needs = Form.LAID_OUT.up_to(Form.PIPELINED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            loops = [loop for loop in ops_in(kernel, scf.ForOp) if _is_worth_a_copy(loop)]
            if loops:
                bounds = Bounds(kernel)
                for loop in loops:
                    polynomials = Polynomials(kernel, bounds, opaque=functools.partial(_is_invariant, loop))
                    provable = _provable(loop, polynomials)
                    if any(is_tile(comparison.result) for comparison in provable):
                        _split(loop, provable, polynomials)
                simplify(kernel)
                _skip_masks_before_loops(kernel)


def _is_invariant(loop: scf.ForOp, value: SSAValue) -> bool:
    return not is_tile(value) and not defined_inside(value, loop)


def _is_worth_a_copy(loop: scf.ForOp) -> bool:
    """An innermost loop of MMAs, where masks compete with the arithmetic that matters."""
    carries_pending = any(isinstance(x.owner, sm.WgmmaOp) for x in terminator_of(loop.body.block).operands)
    plain = GRID_LOOP not in loop.attributes and tile.constant_of(loop.step) == 1 and not carries_pending
    return plain and bool(ops_in(loop, sm.Accumulator)) and len(ops_in(loop, scf.ForOp)) == 1


Wanted = tuple[SSAValue, bool]  # a condition, and the outcome that leaves a tile unmasked
Inequality = tuple[int, Size]  # slope * counter + rest >= 0
Provable = dict[tile.MapOp, tuple[bool, list[Inequality]]]


def _mask_of(op: tile.MapOp) -> Wanted | None:
    constant = [tile.constant_of(choice) is not None for choice in op.of[1:]]
    is_mask = op.kind.data == "select" and is_tile(op.result) and constant[0] != constant[1]
    return (op.of[0], constant[1]) if is_mask else None


def _leaves(waiting: list[Wanted]) -> Iterator[Wanted]:
    """Conditions that are enough for these, if all of them hold."""
    for condition, outcome in waiting:
        op = condition.owner
        if isinstance(op, tile.ViewOp):
            waiting.append((op.source, outcome))
        elif isinstance(op, tile.MapOp) and op.kind.data in ("and", "or", "not"):
            waiting += [(operand, outcome != (op.kind.data == "not")) for operand in op.of]
        else:
            yield condition, outcome


def _provable(loop: scf.ForOp, polynomials: Polynomials) -> Provable:
    masks = [(op.when, False) for op in ops_in(loop, sm.ZeroTailOp)]
    masks += filter(None, map(_mask_of, ops_in(loop, tile.MapOp)))
    found: Provable = {}
    for condition, outcome in _leaves(masks):
        known = defined_inside(condition, loop) and _inequalities(condition, outcome, loop, polynomials)
        undecided = [(slope, rest) for slope, rest in known or () if slope or polynomials.bound(rest).low < 0]
        if known and all(slope or _holds_but_at_an_edge(rest, polynomials) for slope, rest in undecided):
            found[maker(condition, tile.MapOp)] = outcome, undecided
    return found


def _holds_but_at_an_edge(margin: Size, polynomials: Polynomials) -> bool:
    """Whether it only asks that a tile of the grid be full, as all but the last along its axis are."""
    lengths = [polynomials.symbols[name].owner for name in margin.symbols]
    is_of_a_tile = all(isinstance(op, tile.AssumeOp) and _is_in_the_grid(op) for op in lengths)
    return is_of_a_tile and polynomials.bound(margin).high == 0


def _is_in_the_grid(op: Operation) -> bool:
    return any(GRID_LOOP in parent.attributes for parent in ancestors(op))


def _inequalities(
    condition: SSAValue, outcome: bool, loop: scf.ForOp | None, polynomials: Polynomials
) -> list[Inequality]:
    """That give a comparison this outcome for every element, or none if we know of none."""
    op = condition.owner
    if not (
        isinstance(op, tile.MapOp) and op.kind.data in ("lt", "le", "gt", "ge") and is_integral(op.of[0])
    ):
        return []
    greater, lesser = op.of if (op.kind.data in ("gt", "ge")) == outcome else op.of[::-1]
    strict = (op.kind.data in ("lt", "gt")) == outcome
    margins = [a - b - int(strict) for a, b in polynomials.cases(greater, lesser)]
    known = [x for margin in margins if (x := _worst_case(margin, loop, polynomials)) is not None]
    return known if len(known) == len(margins) else []


def _worst_case(margin: Size, loop: scf.ForOp | None, polynomials: Polynomials) -> Inequality | None:
    """The margin's least value over a tile's elements, as a function of the counter."""
    slope = 0
    for name in sorted(margin.symbols):
        value = polynomials.symbols[name]
        if is_tile(value) or (loop and defined_inside(value, loop)):
            if (linear := margin.linear_in(name)) is None or (factor := linear[0].constant) is None:
                return None
            margin, bound = linear[1], polynomials.bounds(value)
            if loop and value is loop.body.block.args[0]:
                slope = factor
            elif isinstance(value.owner, tile.IotaOp):
                margin += min(factor * bound.low, factor * bound.high)
            else:
                return None
    return (slope, margin) if polynomials.bound(margin).within(-_SAFE_MAGNITUDE, _SAFE_MAGNITUDE) else None


def _split(loop: scf.ForOp, provable: Provable, polynomials: Polynomials) -> None:
    builder = Builder.before(loop)
    first, stop = loop.lb, loop.ub
    for slope, rest in dict.fromkeys(x for _, inequalities in provable.values() for x in inequalities):
        if slope > 0:
            start = builder.map("cdiv", builder.size(-rest, polynomials.symbols), slope)
            first = builder.map("max", first, start)
        elif slope == 0:
            holds = builder.map("ge", builder.size(rest, polynomials.symbols), 0)
            stop = builder.map("select", holds, stop, loop.lb)
        else:
            past = builder.map("floordiv", builder.size(rest - slope, polynomials.symbols), -slope)
            stop = builder.map("min", stop, past)
    has_head = first is not loop.lb
    first = builder.map("min", first, builder.map("max", loop.ub, loop.lb)) if has_head else first
    stop = builder.map("max", stop, first)

    def add_copy(
        start: SSAValue, end: SSAValue, state: list[SSAValue], copies: dict[SSAValue, SSAValue]
    ) -> list[SSAValue]:
        copy = builder.add(loop.clone(copies))
        copy.operands = [start, end, loop.step, *state]
        return list(copy.res)

    state, copies = list(loop.iter_args), {}
    state = add_copy(loop.lb, first, state, {}) if has_head else state
    state = add_copy(first, stop, state, copies)
    for comparison, (outcome, _) in provable.items():
        decided = maker(copies[comparison.result], tile.MapOp)
        replace(decided, Builder.before(decided).add(tile.ConstantOp(outcome, decided.result.type)).results)
    replace(loop, add_copy(stop, loop.ub, state, {}))


def _skip_masks_before_loops(kernel: func.FuncOp) -> None:
    polynomials = Polynomials(kernel, Bounds(kernel), opaque=lambda value: not is_tile(value))
    blocks = dict.fromkeys(loop.parent for loop in ops_in(kernel, scf.ForOp) if _is_worth_a_copy(loop))
    for op in [op for block in blocks if block for op in block.ops if isinstance(op, tile.MapOp)]:
        if (mask := _mask_of(op)) and isinstance((scores := op.of[1 if mask[1] else 2]).owner, sm.AwaitOp):
            needs = [_inequalities(*leaf, None, polynomials) for leaf in _leaves([mask])]
            if all(needs) and scores.type == op.result.type:
                _skip_if(op, scores, [rest for need in needs for _, rest in need], polynomials)
    remove_dead_code(kernel)


def _skip_if(mask: tile.MapOp, scores: SSAValue, margins: list[Size], polynomials: Polynomials) -> None:
    builder = Builder.before(mask)
    is_clear = builder.all_of([builder.map("ge", builder.size(x, polynomials.symbols), 0) for x in margins])
    assert is_clear is not None
    branch, clear, masked = add_if(builder, is_clear, [scores])
    clear.add(scf.YieldOp(scores))
    masked.add(scf.YieldOp(_remade(mask.result, masked, {scores: scores})))
    replace(mask, branch.results)


def _remade(value: SSAValue, builder: Builder, copies: dict[SSAValue, SSAValue]) -> SSAValue:
    """With the tiles that it comes from, which the other side of the branch does not need."""
    if value not in copies and is_tile(value) and isinstance(op := value.owner, tile.MapOp | tile.ViewOp):
        for operand in op.operands:
            _remade(operand, builder, copies)
        builder.add(op.clone(copies))
    return copies.get(value, value)
