"""Runs the first passes, to find what a call's own sizes are to choose among.

A class of sizes hides how full the last wave is, so a stage with MMAs gets a *menu*, and the call picks from
it. The pick then keys the binary. A size that only such stages see needs no class beyond that, and its class
is widened: a GEMM of 700 rows and one of 3,000 share a binary if they pick the same tiles.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec.abi.menu import Menu, Survey
from tilec.abi.sizes import Size
from tilec.abi.variant import NARROW_LIMIT, SizeClass, Variant
from tilec.analysis.bounds import Bounds, is_integral
from tilec.analysis.dataflow import ancestors
from tilec.analysis.polynomials import ScalarPolynomials
from tilec.cost.shared_loops import against_sharing
from tilec.cost.stage_model import StageModel
from tilec.cost.tiling import Candidates
from tilec.cost.workload import has_estimated_grid
from tilec.dialects import print_ir, tile
from tilec.dialects.queries import kernels_in, ops_in, values_in
from tilec.dialects.types import TensorType, extents_of, is_tile, tensor_of
from tilec.passes.order import DEFAULT
from tilec.passes.pipeline import Pipeline
from tilec.passes.tile.specialize import attach_variant
from tilec.passes.tile.split_reductions import SplitReductions, accumulates, stages_added

_LONGEST_PART = 1 << 20  # of a dimension that multiplies it, and must stay short enough for TMA
_SMALL_FACTOR = 4  # a position times this still fits 32 bits


def survey(module: ModuleOp, variant: Variant, pipeline: Pipeline | None) -> Survey:
    """Users' passes are left out of it, and may depend on the classes, which then stay as they are."""
    pipeline = pipeline or Pipeline.default(variant.target)
    passes = tuple(step for step in pipeline.passes if type(step) in DEFAULT)
    names, usual = [step.name for step in passes], (kind.name for kind in DEFAULT)
    if not _dots_in(module) or "choose-config" not in names or "specialize" not in names:
        return Survey()
    fused = module.clone()
    (kernel,) = kernels_in(fused)
    attach_variant(kernel, variant)
    has_stages = len(tile.stages_in(kernel)) > 1
    Pipeline(passes[: names.index("specialize")]).run(fused)
    has_stages = has_stages or len(tile.stages_in(kernel)) > 1
    digest, readers, in_rows = (
        _digest_of(kernel),
        _readers_of_sizes(kernel, variant),
        _sizes_in_rows(kernel, variant),
    )
    parts = _sizes_within_dimensions(kernel)
    wide = {
        name: _widened(known, name in in_rows, name in parts)
        for name, known in variant.sizes
        if name in readers
    }
    early = passes[names.index("specialize") : names.index("choose-config")]
    # The rows are the tokens, which change from call to call, so one menu serves any number of them.
    tokens = _sizes_of_rows(kernel) & wide.keys()
    while True:
        sizes = tuple((name, wide[name] if name in tokens else known) for name, known in variant.sizes)
        menus = _menus(_Fused(digest, fused), replace(variant, sizes=sizes), early, frozenset(tokens))
        served = {name for name in wide if readers[name] <= menus.keys()}
        if tokens <= served:
            break
        tokens &= served
    if not all(name in usual for name in pipeline.names):
        return Survey(tuple(menus.values()))
    return Survey(
        tuple(menus.values()), tuple(x for x in wide.items() if x[0] in served), digest * has_stages
    )


@dataclass(frozen=True)
class _Fused:
    digest: str
    module: ModuleOp = field(compare=False)


def _dots_in(root: Operation) -> list[Operation]:
    return [op for op in root.walk() if isinstance(op, tile.DotOp | tile.ScaledDotOp)]


def _sizes_of_rows(kernel: func.FuncOp) -> set[str]:
    rows, polynomials = (
        {extents_of(dot.results[0])[-2] for dot in _dots_in(kernel)},
        ScalarPolynomials(kernel),
    )
    counts = (grid.count.owner for grid in ops_in(kernel, tile.GridOp))
    ends = (op.high for op in counts if isinstance(op, tile.CountOp) and op.axis.data in rows)
    return {name for end in ends for name in polynomials(end).symbols}


def _digest_of(kernel: func.FuncOp) -> str:
    variant = kernel.attributes.pop("variant")
    text = print_ir(kernel)
    kernel.attributes["variant"] = variant
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@functools.lru_cache(maxsize=64)
def _menus(
    fused: _Fused, variant: Variant, early: tuple[ModulePass, ...], tokens: frozenset[str]
) -> dict[int, Menu]:
    """By each stage's place after fusion. One that only `split-reductions` can split has none."""
    module = fused.module.clone()
    (kernel,) = kernels_in(module)
    attach_variant(kernel, variant)
    places = {stage: place for place, stage in enumerate(tile.stages_in(kernel))}
    Pipeline(tuple(step for step in early if not isinstance(step, SplitReductions))).run(module)
    may_split = any(isinstance(step, SplitReductions) for step in early)
    bounds, menus, number = Bounds(kernel), {}, 0
    for stage in tile.stages_in(kernel):
        candidates = Candidates(model := StageModel(stage, bounds))
        added = stages_added(stage) if may_split else 0
        could_be_split = added or (tokens and accumulates(stage))
        if (
            (stage in places or any(dot.promoted for dot in model.mmas))
            and candidates
            and has_estimated_grid(model)
            and not (could_be_split and against_sharing(model))
        ):
            # The sizes of a split product keep their classes, by which it was found to pay.
            menus[places.get(stage, -1 - number)] = candidates.menu(number)
        else:
            number += added
        number += 1
    return menus


def _widened(known: SizeClass, is_in_rows: bool, is_a_part: bool) -> SizeClass:
    high = max(known.high, _LONGEST_PART) if is_a_part else NARROW_LIMIT
    if not is_in_rows:
        return SizeClass(1, high)
    return known if known.low == known.high else SizeClass(1, high, known.divisor)


def _sizes_within_dimensions(kernel: func.FuncOp) -> set[str]:
    """Those of a dimension such as `2 * N`."""
    tensors = (x for x in (*kernel.args, *values_in(kernel)) if isinstance(x.type, TensorType))
    dimensions = (size for tensor in tensors for size in tensor_of(tensor).shape)
    return {name for size in dimensions for name in size.symbols if size != Size.of(name)}


def _sizes_in_rows(kernel: func.FuncOp, variant: Variant) -> set[str]:
    """Those along a tensor's contiguous axis, whose divisors tell how wide an access may be."""
    classes = {tile.symbols_of(kernel)[name]: known for name, known in variant.tensors}
    found: set[str] = set()
    for tensor in (x for x in (*kernel.args, *values_in(kernel)) if isinstance(x.type, TensorType)):
        shape = tensor_of(tensor).shape
        axis = classes[tensor].unit_axis if tensor in classes else len(shape) - 1
        found |= shape[axis].symbols if shape and axis is not None else set()
    return found


def _readers_of_sizes(kernel: func.FuncOp, variant: Variant) -> dict[str, set[int]]:
    """The places of the stages that each size reaches, but for those whose range the code itself needs."""
    extents = {extent for value in values_in(kernel) for extent in extents_of(value)}
    spanned = {name for extent in extents if isinstance(extent, Size) for name in extent.symbols}
    usual = (name for name, known in variant.sizes if 0 < known.low <= known.high <= NARROW_LIMIT)
    symbols, stages = tile.symbols_of(kernel), tile.stages_in(kernel)
    found = ((name, _stages_reached(symbols[name])) for name in usual if name not in spanned)
    return {name: set(map(stages.index, reached)) for name, reached in found if reached}


def _stages_reached(size: SSAValue) -> set[tile.StageOp] | None:
    """None if it decides a branch or a loop of launches, or is multiplied, which may then need 64 bits."""
    stages: set[tile.StageOp] = set()
    waiting, seen = [size], {size}
    while waiting:
        value = waiting.pop()
        for user in (use.operation for use in value.uses):
            if isinstance(user, tile.LoadOp) and is_tile(value) and value in user.starts:
                return None  # TMA's im2col mode needs the range of a filter's taps
            stage = next((op for op in ancestors(user) if isinstance(op, tile.StageOp)), None)
            if isinstance(user, scf.IfOp) or (user.regions and not stage) or _multiplies(user):
                return None
            stages |= {stage} if stage else set()
            made: Iterable[SSAValue] = user.regions[0].block.args[:1] if user.regions else user.results
            fresh = {x for x in made if is_integral(x) and not isinstance(user, tile.Access)} - seen
            waiting += fresh
            seen |= fresh
    return stages


def _multiplies(op: Operation) -> bool:
    if not isinstance(op, tile.MapOp) or op.kind.data not in ("mul", "shl") or not is_integral(op.result):
        return False
    factors = (tile.constant_of(operand) for operand in op.of)
    return op.kind.data == "shl" or not any(x is not None and abs(x) <= _SMALL_FACTOR for x in factors)
