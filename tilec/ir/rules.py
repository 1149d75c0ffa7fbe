"""What a frontend's IR must keep to, beyond each operation's verifier, since the passes count on it."""

from __future__ import annotations

import math
import re
import string
from collections.abc import Iterator

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import StringAttr, i1, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import OptionalDef
from xdsl.utils.exceptions import VerifyException

from tilec import dtypes
from tilec.abi.signature import Signature, TensorParameter
from tilec.abi.sizes import Size
from tilec.abi.variant import TensorClass
from tilec.analysis.dataflow import ancestors, terminator_of, written_tensors
from tilec.dialects import tile
from tilec.dialects.queries import ops_in
from tilec.dialects.syntax import check
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.traits import WritesTensor
from tilec.dialects.types import Axis, TensorType, TileType, dtype_of, extents_of, is_scalar, is_tile
from tilec.frontend import limits
from tilec.ir.interface import names_of
from tilec.passes.verifying import Problem

_FROM_PASSES = "comes from a pass: a kernel is the IR before any, as `--emit tile` prints it"
_LATER_OPERATIONS = tile.WindowOp | tile.TallyOp | tile.PermuteOp | tile.MessageOp
_LATER_KINDS = ("quick_", "udiv", "urem", "dot_fp4", "overflow_f16", "asm")
# Passes write their decisions in these attributes, and in every optional property but a program's `hints`.
_DECISIONS = ("variant", "target", "search", tile.NO_WRAP)
_ON_THE_HOST = tile.StageOp | tile.TempOp | tile.RequireOp
_ANYWHERE = tile.ConstantOp | tile.MapOp | scf.ForOp | scf.IfOp | scf.YieldOp | func.ReturnOp
_IN_A_GRIDS_HEAD = tile.ConstantOp | tile.MapOp | tile.LoadOp | tile.CountOp | tile.RangeOp | tile.GridOp


def problem_in_kernel(kernel: func.FuncOp) -> Problem | None:
    """It has passed the verifiers."""
    symbols, ranges = set[str](), dict[str, tile.RangeOp]()
    for op in kernel.walk():
        try:
            if op is kernel:
                symbols = _check_function(kernel)
            else:
                _check_place(op)
                _check_operands(op)
            for name in _decisions_in(op):
                check(False, f"`{name}` {_FROM_PASSES}")
            for value in (*op.results, *(x for region in op.regions for b in region.blocks for x in b.args)):
                _check_type(value, op, symbols)
            if isinstance(op, tile.RangeOp):
                _check_range(op, ranges)
                _check_number(op)
        except VerifyException as error:
            return Problem(op, str(error))
    counts = ops_in(kernel, tile.CountOp)
    stray = next((op for op in counts if not _is_counted(op, ranges.get(op.axis.data.name))), None)
    return stray and Problem(stray, "its axis and its ends are not those of a tile.range in its stage")


def forbidden_writes(kernel: func.FuncOp, signature: Signature) -> Iterator[Problem]:
    for parameter, argument in zip(signature.parameters, kernel.args):
        if isinstance(parameter, TensorParameter) and parameter.access == "in":
            writes = (use.operation for use in argument.uses if use.operation.has_trait(WritesTensor))
            yield from (Problem(op, f"the tensor `{parameter.name}` is read only") for op in writes)


def _decisions_in(op: Operation) -> Iterator[str]:
    yield from (name for name in _DECISIONS if name in op.attributes)
    if isinstance(op, tile.Op):
        optional = (
            name for name, x in op.get_irdl_definition().properties.items() if isinstance(x, OptionalDef)
        )
        yield from (name for name in optional if name in op.properties and name != "hints")


def _check_function(kernel: func.FuncOp) -> set[str]:
    """Gives the names that size expressions may use."""
    check(len(kernel.body.blocks) == 1, "a kernel's body is one block")
    check(not kernel.function_type.outputs.data, "a kernel returns nothing: it writes its tensors")
    names = names_of(kernel)
    for name in (kernel.sym_name.data, *names):
        check(name.isidentifier(), f"{name!r} is no identifier")
        check(names.count(name) <= 1, f"two arguments are named `{name}`")
    check(sum(1 for _ in kernel.walk()) <= 2 * limits.OPERATIONS, limits.TOO_MANY_OPERATIONS)
    return {name for name, x in zip(names, kernel.args) if is_scalar(x) and dtype_of(x).is_integer}


def _check_place(op: Operation) -> None:
    is_ours = op.dialect_name() not in ("builtin", "func", "scf")
    check(is_ours or isinstance(op, _ANYWHERE | scf.WhileOp | scf.ConditionOp), "a kernel cannot hold this")
    check(op.dialect_name() != "sm" and not isinstance(op, _LATER_OPERATIONS), f"it {_FROM_PASSES}")
    check(sum(1 for _ in ancestors(op)) <= 3 * limits.NESTING, f"it is {limits.TOO_DEEP}")
    parent, stage = op.parent_op(), stage_of(op)
    is_ptx = isinstance(op, tile.MapOp) and op.is_inline_ptx
    if isinstance(op, _ON_THE_HOST):
        check(stage is None, "it cannot be inside a stage")
    elif not isinstance(op, _ANYWHERE) or any(map(is_tile, op.results)) or is_ptx:
        check(stage is not None, "it must be inside a stage")
    if isinstance(parent, tile.FoldOp | tile.ScanOp):
        is_plain = isinstance(op, tile.ConstantOp | tile.MapOp | tile.YieldOp)
        check(
            is_plain and all(map(is_scalar, op.operands)),
            "`combine` holds only constants and maps of scalars",
        )
    else:
        check(not isinstance(op, tile.YieldOp), "it ends only the region of a fold or a scan")
    if stage and op.parent and isinstance(op.parent.last_op, tile.GridOp):
        is_allowed = isinstance(op, _IN_A_GRIDS_HEAD) and all(map(is_scalar, op.results)) and not is_ptx
        check(is_allowed, "only scalar arithmetic, loads and ranges may come before an axis of a grid")
        is_written = isinstance(op, tile.LoadOp) and op.base in written_tensors(stage)
        check(not is_written, "the axes of a grid cannot depend on a tensor that the grid writes")


def _check_operands(op: Operation) -> None:
    tensors = [x for x in op.operands if isinstance(x.type, TensorType)]
    is_base = isinstance(op, tile.Access) and tensors == [op.base]
    check(is_base or not tensors, "a tensor can only be the base of a load, a store or an atomic")
    match op:
        case tile.Access():
            check(is_base or (isinstance(op, tile.LoadOp) and is_tile(op.base)), "its base must be a tensor")
            check(all(dtype_of(x) is dtypes.i64 for x in op.starts), "`starts` must be of i64")
            check(all(x.type == i64 for x in op.steps), "`steps` must be i64 scalars")
            check(min(op.axes.data, default=0) >= -1, "an axis is out of range")
            check(not op.lengths, f"`lengths` {_FROM_PASSES}")
        case tile.MapOp():
            check(not op.kind.data.startswith(_LATER_KINDS), f"{op.kind.data} {_FROM_PASSES}")
        case tile.DotOp():
            kinds = {dtype_of(op.a), dtype_of(op.b)}
            check(len(kinds) == 1 or kinds == {dtypes.f8e4m3, dtypes.f8e5m2}, "element types differ")
            check(
                kinds.isdisjoint((dtypes.bool_, dtypes.f4e2m1, dtypes.f8e8m0)),
                f"it does not take {dtype_of(op.a)}",
            )
            check(not op.scales, f"`scales` {_FROM_PASSES}")
        case tile.StageOp() | tile.TempOp():
            check(re.fullmatch(r"[\w+]*", op.label.data), "a label is made of letters, digits, `_` and `+`")
            check(not op.operands, f"`blocks` {_FROM_PASSES}")
            check(not op.regions or not op.regions[0].block.args, "its block takes no argument")
        case tile.GridOp():
            check(list(op.body.block.arg_types) == [i64], "its block takes one i64")
        case scf.ForOp():
            check(op.lb.type == i64, "its counter must be an i64")
            check((tile.constant_of(op.step) or 0) > 0, "its step must be a positive constant")
        case scf.IfOp():
            check(op.cond.type == i1, "its condition must be an i1")
            for side in (side for side in op.regions if side.blocks or op.results):
                _check_yields(side.block.last_op if side.blocks else None, op.results)
        case scf.WhileOp():
            before, after = op.before_region.block, op.after_region.block
            check(list(before.arg_types) == list(op.operand_types), "its first block must take its operands")
            check(list(after.arg_types) == list(op.result_types), "its second block must take its results")
            check(isinstance(before.last_op, scf.ConditionOp), "its first block must end in scf.condition")
            passed = terminator_of(before).operands[1:]
            check([x.type for x in passed] == list(op.result_types), "scf.condition must pass on its results")
            _check_yields(after.last_op, before.args)
        case tile.FoldOp() | tile.ScanOp() | tile.SortOp():
            _check_along_an_axis(op)
        case tile.PrintOp():
            check(_fields_in(op.format) == len(op.values), "`format` needs a plain `{}` for each value")


def _check_yields(end: Operation | None, like: tuple[SSAValue, ...]) -> None:
    is_right = isinstance(end, scf.YieldOp) and list(end.operand_types) == [x.type for x in like]
    check(is_right, f"a block must end in scf.yield of ({', '.join(str(x.type) for x in like)})")


def _check_along_an_axis(op: tile.FoldOp | tile.ScanOp | tile.SortOp) -> None:
    sources = [op.source] if isinstance(op, tile.SortOp) else list(op.sources)
    check(len({extents_of(x) for x in sources}) == 1, "its tiles must have equal extents")
    extents, types = list(extents_of(sources[0])), [dtype_of(x) for x in sources]
    check(0 <= op.axis.data < len(extents), "the axis is out of range")
    if isinstance(op, tile.SortOp):
        check(op.length is None, f"`length` {_FROM_PASSES}")
        types.append(dtypes.i64)
    else:
        block = op.combine.block
        is_right = all(map(is_scalar, block.args)) and [dtype_of(x) for x in block.args] == types * 2
        check(is_right, "`combine` must take an earlier scalar of each tile, and then a later one")
        check(isinstance(block.last_op, tile.YieldOp), "`combine` must end in tile.yield")
        given = list(terminator_of(block).operand_types)
        check(given == list(block.arg_types[: len(types)]), "`combine` must give a scalar of each tile")
    if isinstance(op, tile.FoldOp):
        check(
            [dtype_of(x) for x in op.empty if is_scalar(x)] == types, "`empty` needs a scalar for each tile"
        )
        extents[op.axis.data] = 1
    results = [(dtype_of(x), list(extents_of(x))) for x in op.results]
    check(results == [(dtype, extents) for dtype in types], "its results have the wrong types")


def _fields_in(format: StringAttr) -> int | None:
    try:
        fields = [part[1:] for part in string.Formatter().parse(format.data) if part[1] is not None]
    except ValueError:
        return None
    return len(fields) if set(fields) <= {("", "", None)} else None


def _check_type(value: SSAValue, op: Operation, symbols: set[str]) -> None:
    if is_scalar(value):
        check(
            not isinstance(op, func.FuncOp) or dtype_of(value).bits != 4,
            f"{dtype_of(value)} exists in tiles alone",
        )
        return
    if isinstance(value.type, TensorType):
        check(isinstance(op, func.FuncOp | tile.TempOp), "a tensor is an argument or a temp")
        check(value.type.data.known == TensorClass(), f"a tensor's class {_FROM_PASSES}")
        check(dtype_of(value).bits != 4, f"{dtype_of(value)} exists in tiles alone")
        extents = value.type.data.shape
    elif isinstance(value.type, TileType):
        check(not isinstance(op, func.FuncOp), "an argument is a tensor or a scalar")
        check(value.type.data.layout is None, f"a layout {_FROM_PASSES}")
        extents = value.type.data.extents
        check(extents, "a tile has at least one axis")
        lengths = (e if isinstance(e, int) else e.size or 1 for e in extents if not isinstance(e, Size))
        check(math.prod(n or 1 for n in lengths) <= limits.TILE_ELEMENTS, "a tile this large fits no GPU")
    else:
        raise VerifyException(f"{value.type} is not a type of the tile dialect")
    check(len(extents) <= limits.RANK, f"the rank is {len(extents)}; the limit is {limits.RANK}")
    for size in (Size.of(extent) for extent in extents if not isinstance(extent, Axis)):
        check((size.constant or 0) >= 0, f"the length {size} is negative")
        for symbol in sorted(size.symbols - symbols):
            check(False, f"`{symbol}`, in a type, is no integer argument of the kernel")


def _check_range(op: tile.RangeOp, ranges: dict[str, tile.RangeOp]) -> None:
    axis = op.axis.data
    check(re.fullmatch(r"[A-Za-z_]\w*", axis.name, re.ASCII), f"{axis.name!r} is no name for an axis")
    check(axis.size is None or axis.size >= 1, "an axis's size must be at least 1")
    check(ranges.setdefault(axis.name, op) is op, f"another tile.range has the axis @{axis.name}")


def _check_number(op: tile.RangeOp) -> None:
    """Passes drop the checks of accesses that a range in its count makes needless."""
    loop = op.number.owner.parent_op() if isinstance(op.number.owner, Block) else None
    if isinstance(loop, tile.GridOp | scf.ForOp) and op.number is loop.body.block.args[0]:
        count = (loop.count if isinstance(loop, tile.GridOp) else loop.ub).owner
        is_from_0 = isinstance(loop, tile.GridOp) or (tile.constant_of(loop.lb) or 0) >= 0
        is_right = is_from_0 and isinstance(count, tile.CountOp) and count.axis == op.axis
        check(is_right, "its number counts up to something else than its axis's tile.count")


def _is_counted(count: tile.CountOp, cut: tile.RangeOp | None) -> bool:
    def same(a: SSAValue, b: SSAValue) -> bool:
        return a is b or (tile.constant_of(a) is not None and tile.constant_of(a) == tile.constant_of(b))

    if cut is None or cut.axis != count.axis or stage_of(cut) is not stage_of(count):
        return False
    return same(cut.low, count.low) and same(cut.high, count.high)
