"""A kernel's IR and a variant in; PTX, machine code and a launch plan out."""

from __future__ import annotations

import contextlib
import math
import warnings
from dataclasses import replace

from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp

from tilec.abi import plan
from tilec.abi.variant import Variant
from tilec.analysis.dataflow import GRID_LOOP
from tilec.codegen.entries import PtxModule, join_ptx
from tilec.codegen.host import plan_of
from tilec.codegen.inline_ptx import blame
from tilec.codegen.ptxas import Assembled, assemble
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.decisions import Cause, Retry
from tilec.dialects.queries import kernels_in, ops_in
from tilec.dialects.types import is_tile
from tilec.errors import CompileError, DeviceError, TileWarning
from tilec.hardware.targets import target_named
from tilec.passes.pipeline import AfterPass, Pipeline
from tilec.passes.plain import fusing, other_cuts, plain_pipeline
from tilec.passes.sm.plan_shared_memory import SharedMemoryOverflow
from tilec.passes.tile.choose_config import ChoiceMisfit, ChooseConfig, NoConfigLeft
from tilec.passes.tile.specialize import attach_variant

__all__ = ["compile_kernel", "compile_without_temps", "join_ptx", "lower"]

CODE_GENERATION = "code generation"
_SPILL_RETRIES = 4


def lower(
    module: ModuleOp,
    variant: Variant,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    retries: list[Retry] | None = None,
) -> ModuleOp:
    """A copy of the module after all passes. It adds each overflow to `retries`."""
    pipeline, retries = pipeline or Pipeline.default(variant.target), [] if retries is None else retries
    try:
        return _lower(module, variant, pipeline, after_pass, retries)
    except ChoiceMisfit as misfit:  # it may have been tuned for the stages as they are written
        for other in other_cuts(pipeline):
            with contextlib.suppress(CompileError):
                return _lower(module, variant, other, after_pass, retries)
        raise misfit from None


def _lower(
    module: ModuleOp, variant: Variant, pipeline: Pipeline, after_pass: AfterPass | None, retries: list[Retry]
) -> ModuleOp:
    overflow: SharedMemoryOverflow | None = None
    while True:
        lowered = module.clone()
        for kernel in kernels_in(lowered):
            attach_variant(kernel, variant, retries)
        try:
            pipeline.run(lowered, after_pass)
            return lowered
        except SharedMemoryOverflow as error:
            if not overflow or overflow.stage_number != error.stage_number or error.bytes < overflow.bytes:
                overflow = error  # the nearest miss tells best what to change
            retries.append(Retry(error.stage_number, Cause.OVERFLOW, error.bytes))
        except NoConfigLeft as error:
            raise overflow or error from None


def compile_kernel(
    module: ModuleOp, variant: Variant, pipeline: Pipeline | None = None, after_pass: AfterPass | None = None
) -> plan.Compiled:
    """A stage that spills registers is compiled again; if all attempts spill, the least bad one stays."""
    pipeline = pipeline or Pipeline.default(variant.target)
    pipeline.check_complete()
    retries: list[Retry] = []
    first = lowered = lower(module, variant, pipeline, after_pass, retries)
    best = latest = _assemble(first, variant, pipeline)
    bearable = {
        x.name: _bearable_spill(stage) for stage, x in zip(tile.stages_in(first), best.stage_launches)
    }

    def spills_badly(launch: plan.Launch) -> bool:
        is_slight = launch.spill_bytes <= bearable.get(launch.name, 0)
        return not is_slight and target_named(variant.target).spills_badly(
            launch.registers, launch.spill_bytes
        )

    for _ in range(_SPILL_RETRIES):
        spills = [
            Retry(
                number,
                _cause_of_spill(stage, launch.spill_bytes, {x.cause for x in retries if x.stage == number}),
                launch.spill_bytes,
            )
            for number, (stage, launch) in enumerate(zip(tile.stages_in(lowered), latest.stage_launches))
            if spills_badly(launch)
        ]
        if not spills:
            break
        retries += spills
        try:
            lowered = lower(module, variant, pipeline, after_pass, retries)
        except (NoConfigLeft, SharedMemoryOverflow):
            break
        if _on_tensor_cores(lowered) != _on_tensor_cores(first):  # far worse than any spill
            break
        latest = _assemble(lowered, variant, pipeline)
        best = min(best, latest, key=lambda compiled: sum(launch.spill_bytes for launch in compiled.launches))
    for launch in filter(spills_badly, best.launches):
        message = (
            f"{launch.name} spills {launch.spill_bytes} bytes of registers; smaller tiles would be faster"
        )
        warnings.warn(message, TileWarning, stacklevel=2)
    return best


def compile_without_temps(
    module: ModuleOp, variant: Variant, pipeline: Pipeline | None
) -> plan.Compiled | None:
    """None if even its plain stages have some."""
    plain = plain_pipeline(pipeline or Pipeline.default(variant.target))
    for each in (plain, fusing(plain, math.inf)):
        if not ops_in(lower(module, variant, each.up_to(ChooseConfig.name)), tile.TempOp):
            return compile_kernel(module, variant, each)
    return None


def _cause_of_spill(stage: tile.StageOp, spilled_bytes: int, tried: set[Cause]) -> Cause:
    """The first whose remedy costs less than a smaller tile."""
    if any(sm.RARE in op.attributes for op in stage.walk()):
        return Cause.RARE_BRANCH
    shares = {role.registers.data for role in ops_in(stage, sm.RoleOp) if role.registers}
    if spilled_bytes > tunables.MOST_SPILL_FOR_THE_PRODUCER:
        return Cause.TILES
    if shares == {*tunables.REGISTER_SPLIT}:
        return Cause.PRODUCER
    return Cause.EPILOGUE if any(not op.paced for op in ops_in(stage, sm.StoreAsyncOp)) else Cause.TILES


def _bearable_spill(stage: tile.StageOp) -> int:
    """The bytes that beat smaller tiles: those would add more products to memory, or it is a ragged
    grid's positions that spill, outside a loop whose accumulators take all the registers.
    """
    if any(op.adds for op in ops_in(stage, sm.StoreAsyncOp)):
        return tunables.BEARABLE_SPILL_BYTES_BESIDE_ATOMICS
    loops = ops_in(stage, scf.ForOp)
    between_tiles = (op for loop in loops if GRID_LOOP in loop.attributes for op in loop.body.ops)
    is_ragged = any(isinstance(op, tile.LoadOp) and not is_tile(op.result) for op in between_tiles)
    fresh = (sum(isinstance(op, sm.WgmmaOp) and op.addend is None for op in x.body.ops) for x in loops)
    return tunables.BEARABLE_SPILL_BYTES if is_ragged and max(fresh, default=0) > 1 else 0


def _on_tensor_cores(lowered: ModuleOp) -> list[bool]:
    return [bool(ops_in(stage, sm.Accumulator)) for stage in tile.stages_in(lowered)]


def _assemble(lowered: ModuleOp, variant: Variant, pipeline: Pipeline) -> plan.Compiled:
    (kernel,) = kernels_in(lowered)
    ptx = PtxModule(
        variant.target, [f"Kernel {kernel.sym_name.data}, compiled by tilec.", *_assumptions(variant)]
    )
    with pipeline.blaming(CODE_GENERATION):
        steps, text = plan_of(kernel, ptx), ptx.text()
    try:
        assembled = assemble(text, variant.target)
    except DeviceError as error:
        raise blame(error.message, lowered) or error from None
    return plan.Compiled(
        variant.target, text, assembled.cubin, _with_usage(steps, assembled), assembled.notes
    )


def _assumptions(variant: Variant) -> list[str]:
    lines = []
    for name, tensor in variant.tensors:
        order = "any strides" if tensor.unit_axis is None else f"axis {tensor.unit_axis} contiguous"
        lines.append(f"Assumes {name}: {order}, aligned to {tensor.alignment} bytes.")
    for name, size in variant.sizes:
        multiple = f", a multiple of {size.divisor}" if size.divisor > 1 else ""
        lines.append(f"Assumes {size.low} <= {name} <= {size.high}{multiple}.")
    return lines


def _with_usage(steps: tuple[plan.Step, ...], assembled: Assembled) -> tuple[plan.Step, ...]:
    def filled(step: plan.Step) -> plan.Step:
        if isinstance(step, plan.Launch):
            return replace(
                step, registers=assembled.registers[step.name], spill_bytes=assembled.spill_bytes[step.name]
            )
        if isinstance(step, plan.Branch):
            return plan.Branch(
                step.condition, *(_with_usage(side, assembled) for side in (step.then, step.otherwise))
            )
        return replace(step, body=_with_usage(step.body, assembled)) if isinstance(step, plan.Loop) else step

    return tuple(map(filled, steps))
