"""Computes a product transposed where its elements go on, transposed, into the left of other products.

    %s = tile.dot %q, %kᵀ                       %sᵀ = tile.dot %k, %qᵀ
    %p = tile.map exp2(%s)              ─►      %pᵀ = tile.map exp2(%sᵀ)
    %v = tile.dot view(%p)ᵀ, %do                %v = tile.dot %pᵀ, %do

An accumulator is already the next MMA's left operand, but its transpose would have to pass through shared
memory. Attention's backward pass has two such, in `p.T @ do` and `ds.T @ q`. Loads transpose for free.

A tile that is used both ways, as `ds` is with `ds @ k` in the same loop, must pass through it once. There it
becomes the right operand, `(k.T @ ds.T).T`, so that all products of the loop have as many rows, unless
its result would then have to be transposed to meet another.
"""

from __future__ import annotations

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.analysis.dataflow import is_cheap, without_views
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.traits import Elementwise
from tilec.dialects.types import dtype_of, extents_of, is_tile
from tilec.passes.rewriting import kernels_in, ops_in, replace
from tilec.passes.tile.simplify import simplify
from tilec.passes.tile.transposing import transpose

_TRANSPOSED = (1, 0)


class OrientProducts(ModulePass):
    name = "orient-products"
    needs = Form.SPECIALIZED.up_to(Form.STREAMED)

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            views: dict[Block | None, set[tile.ViewOp]] = {}
            for view in filter(None, map(_transposed_left_operand, ops_in(kernel, tile.DotOp))):
                views.setdefault(view.parent, set()).add(view)
            chains = [chain for found in views.values() if _pays(chain := _chain_into(found), found)]
            for chain in chains:
                _transpose_between_views(chain)
            if chains:
                simplify(kernel)
            if swapped := list(filter(_is_better_swapped, ops_in(kernel, tile.DotOp))):
                for dot in swapped:
                    _swap(dot)
                simplify(kernel)


def _is_matrix(value: SSAValue) -> bool:
    return len(extents_of(value)) == 2


def _transposed_left_operand(dot: tile.DotOp) -> tile.ViewOp | None:
    value = dot.a
    while source := tile.operands_of(value, "cast"):
        value = source[0]
    view = value.owner
    if dtype_of(dot.a).bits != 16 or not isinstance(view, tile.ViewOp) or view.axes.data != _TRANSPOSED:
        return None
    return (
        view if _is_matrix(view.source) and isinstance(view.source.owner, tile.MapOp | tile.DotOp) else None
    )


def _is_better_swapped(dot: tile.DotOp) -> bool:
    """Its left operand is another product's, transposed, and its columns are rows for two warpgroups."""
    if not (view := _transposed_left_operand(dot)) or view.result is not dot.a or dot.addend or dot.scales:
        return False
    is_shared = any(isinstance(use.operation, tile.DotOp) and use.index == 0 for use in view.source.uses)
    is_wide = isinstance(columns := extents_of(dot.b)[-1], int) and columns % tunables.GEMM_TILE == 0
    is_loaded = isinstance(without_views(dot.b).owner, tile.LoadOp)
    return is_shared and is_wide and is_loaded and not _meets_a_matrix(dot.result)


def _meets_a_matrix(value: SSAValue) -> bool:
    """Of its own trip, so that one of the two would have to be transposed."""
    for user in (use.operation for use in value.uses):
        if isinstance(user, tile.DotOp) and user.addend is value:
            return True
        if isinstance(user, tile.MapOp):
            others = (x for x in user.of if x is not value and extents_of(x) == extents_of(value))
            is_met = any(
                isinstance(x.owner, Operation) and dtype_of(x).is_float and not is_cheap(x) for x in others
            )
            if is_met or _meets_a_matrix(user.result):
                return True
    return False


def _swap(dot: tile.DotOp) -> None:
    builder = Builder.before(dot)
    turned = builder.add(tile.DotOp(builder.view(dot.b, _TRANSPOSED), builder.view(dot.a, _TRANSPOSED)))
    last: Operation = dot
    result = turned.result
    # What only scales it stays on this side of the transpose.
    while isinstance(user := last.results[0].get_user_of_unique_use(), tile.MapOp):
        if sum(map(is_tile, user.of)) > 1 or user.kind.data != "mul":
            break
        builder = Builder.before(user)
        result, last = builder.map("mul", *(result if is_tile(x) else x for x in user.of)), user
    replace(last, [builder.view(result, _TRANSPOSED)])


def _chain_into(views: set[tile.ViewOp]) -> list[Operation]:
    """The elementwise work of their block that leads to them, from the products and loads that start it."""
    block = next(iter(views)).parent
    assert block is not None
    wanted, chain = {view.source for view in views}, list[Operation]()
    for op in reversed(block.ops):
        if op in views or not any(x in wanted and _is_matrix(x) for x in op.results):
            continue
        if any(is_tile(x) and len(extents_of(x)) > 2 for x in op.operands):
            continue
        is_private = all(use.operation in chain for use in op.results[0].uses)
        if isinstance(op, tile.DotOp) and not op.scales:
            wanted.update(op.operands[2:])
        elif op.has_trait(Elementwise) or (
            isinstance(op, tile.LoadOp) and is_private and not is_tile(op.base)
        ):
            wanted.update(op.operands)
        else:
            continue
        chain.insert(0, op)
    return chain


def _pays(chain: list[Operation], views: set[tile.ViewOp]) -> bool:
    """It starts at products of 16-bit loads, and fewer of its tiles then have to be transposed than now."""
    operands = [x for op in chain if isinstance(op, tile.DotOp) for x in (op.a, op.b)]
    are_free = all(
        dtype_of(x).bits == 16 and isinstance(without_views(x).owner, tile.LoadOp) for x in operands
    )
    held = [op.results[0] for op in chain if not is_cheap(op.results[0])]
    others = [x for x in held if any(use.operation not in (*chain, *views) for use in x.uses)]
    return bool(operands) and are_free and len(others) < len(views)


def _transpose_between_views(chain: list[Operation]) -> None:
    """With one at each way in and out, which `simplify` cancels against those that were there."""
    made = {op.results[0] for op in chain}
    for op in chain:
        builder = Builder.before(op)
        is_input = [_is_matrix(x) and is_tile(x) and x not in made for x in op.operands]
        op.operands = [
            builder.view(x, _TRANSPOSED) if turns else x for x, turns in zip(op.operands, is_input)
        ]
    transpose(chain, made)
    for op in chain:
        outside = [use for use in op.results[0].uses if use.operation not in chain]
        back = Builder.after(op).view(op.results[0], _TRANSPOSED)
        for use in outside:
            use.operation.operands[use.index] = back
