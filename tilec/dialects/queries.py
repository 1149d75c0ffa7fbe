"""Ways to find things in the IR."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from tilec.dialects import tile
from tilec.dialects.tile.structure import stage_of
from tilec.dialects.types import tensor_of
from tilec.hardware.targets import DEFAULT_TARGET, Target, target_named

OpT = TypeVar("OpT", bound=Operation)


def ops_in(root: Operation, kind: type[OpT]) -> list[OpT]:
    """A list, so that the caller may rewrite as it goes."""
    return [op for op in root.walk() if isinstance(op, kind)]


def values_in(root: Operation) -> Iterator[SSAValue]:
    """Every result and block argument, the root's own too."""
    for op in root.walk():
        yield from op.results
        yield from (x for region in op.regions for block in region.blocks for x in block.args)


def maker(value: SSAValue, kind: type[OpT]) -> OpT:
    """The operation that makes a value, where its kind is certain."""
    assert isinstance(value.owner, kind)
    return value.owner


def kernels_in(module: ModuleOp) -> Iterator[func.FuncOp]:
    """The module's functions."""
    return (op for op in module.ops if isinstance(op, func.FuncOp))


def target_of(op: Operation) -> Target:
    """What the kernel is compiled for. In a stage that keeps to `mma.sync`, it has no other tensor cores."""
    name = tile.kernel_of(op).attributes.get("target")
    target = target_named(name.data if isinstance(name, StringAttr) else DEFAULT_TARGET)
    stage = op if isinstance(op, tile.StageOp) else stage_of(op)
    return target.with_warp_mma if stage and stage.warp_mma is not None else target


def token_symbols(kernel: func.FuncOp) -> frozenset[str]:
    """The sizes that count the rows of a temp which a stage of reductions makes, and a product takes."""
    stages = (stage for stage in tile.stages_in(kernel) if ops_in(stage, tile.ReduceOp))
    stored = {op.base for x in stages if not ops_in(x, tile.DotOp) for op in ops_in(x, tile.StoreOp)}
    taken = {load.base for dot in ops_in(kernel, tile.DotOp) if isinstance(load := dot.a.owner, tile.LoadOp)}
    temps = (tensor_of(x) for x in stored & taken if isinstance(x.owner, tile.TempOp))
    return frozenset(name for temp in temps for size in temp.shape[:-1] for name in size.symbols)
