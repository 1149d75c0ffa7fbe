"""Compiles a kernel as a call would, and keeps its IR after each pass of the attempt that won."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tilec.abi.plan import Compiled
from tilec.abi.variant import Variant
from tilec.codegen.entries import PtxModule
from tilec.codegen.host import plan_of
from tilec.compiler import compile_kernel
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in
from tilec.passes.pipeline import Pipeline


@dataclass(frozen=True)
class Snapshot:
    after: str  # the pass
    module: ModuleOp  # a copy
    copies: dict[tile.StageOp, tile.StageOp]  # of the stages that the passes work on

    @property
    def kernel(self) -> func.FuncOp:
        return next(kernels_in(self.module))


@dataclass(frozen=True)
class History:
    compiled: Compiled
    stages: list[tile.StageOp]  # finished, in the order of `compiled.stage_launches`
    snapshots: list[Snapshot]
    attempts: int

    def after(self, name: str) -> Snapshot:
        return next(snapshot for snapshot in self.snapshots if snapshot.after == name)

    def before(self, name: str) -> Snapshot:
        return self.snapshots[[snapshot.after for snapshot in self.snapshots].index(name) - 1]

    def has_run(self, name: str) -> bool:
        return any(snapshot.after == name for snapshot in self.snapshots)

    def earlier(self, stage: tile.StageOp, snapshot: Snapshot) -> tile.StageOp:
        """A finished stage as it was. One that a user's pass has rebuilt is found by its position."""
        return snapshot.copies.get(stage) or list(snapshot.copies.values())[self.stages.index(stage)]


def compile_with_history(module: ModuleOp, variant: Variant, pipeline: Pipeline | None) -> History:
    attempts: dict[ModuleOp, list[Snapshot]] = {}

    def keep(name: str, working: ModuleOp) -> None:
        copy = working.clone()
        stages = dict(zip(tile.stages_in(working), tile.stages_in(copy)))
        attempts.setdefault(working, []).append(Snapshot(name, copy, stages))

    compiled = compile_kernel(module, variant, pipeline, keep)
    passes = max(map(len, attempts.values()))
    finished = [working for working, snapshots in attempts.items() if len(snapshots) == passes]
    # If every attempt spills, the compiler keeps the least bad one, which need not be the last.
    winner = next((working for working in finished[:-1] if _became(working, compiled)), finished[-1])
    return History(compiled, tile.stages_in(winner), attempts[winner], len(attempts))


def _became(lowered: ModuleOp, compiled: Compiled) -> bool:
    ptx = PtxModule(compiled.target, [])
    plan_of(next(kernels_in(lowered)), ptx)
    return compiled.ptx.endswith(ptx.text())


def name_of(value: SSAValue) -> str | None:
    """The source's name for a tensor, a size, or a scalar argument."""
    if isinstance(value.owner, tile.TempOp):
        return value.owner.label.data
    if isinstance(value.owner, tile.AssumeOp):
        return name_of(value.owner.source)
    kernel = value.owner.parent_op()
    if isinstance(kernel, func.FuncOp) and value in kernel.args:
        return tile.argument_names(kernel)[kernel.args.index(value)]
    return None
