"""A kernel's IR and a variant in; PTX, machine code and a launch plan out."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from tilec.abi import plan
from tilec.abi.variant import Variant
from tilec.codegen.entries import PtxModule, join_ptx
from tilec.codegen.host import plan_of
from tilec.codegen.ptxas import Assembled, assemble
from tilec.dialects import sm, tile
from tilec.dialects.decisions import Search
from tilec.dialects.queries import kernels_in, ops_in
from tilec.errors import TileWarning
from tilec.hardware.targets import target_named
from tilec.passes.pipeline import AfterPass, Pipeline
from tilec.passes.sm.plan_shared_memory import SharedMemoryOverflow
from tilec.passes.tile.choose_config import NoConfigLeft
from tilec.passes.tile.specialize import attach_variant

__all__ = ["compile_kernel", "join_ptx", "lower"]

CODE_GENERATION = "code generation"
_SPILL_RETRIES = 4


def lower(
    module: ModuleOp,
    variant: Variant,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    attempts: Counter[int] | None = None,
    unfolded: Collection[int] = (),
) -> ModuleOp:
    """A copy of the module after all passes. `attempts` counts each stage's failed configurations."""
    attempts = Counter() if attempts is None else attempts
    overflow: SharedMemoryOverflow | None = None
    while True:
        lowered = module.clone()
        search = Search(retries=tuple(attempts.items()), unfolded=tuple(sorted(unfolded)))
        for kernel in kernels_in(lowered):
            attach_variant(kernel, variant, search)
        try:
            (pipeline or Pipeline.default(variant.target)).run(lowered, after_pass)
            return lowered
        except SharedMemoryOverflow as error:
            if not overflow or overflow.stage_number != error.stage_number or error.bytes < overflow.bytes:
                overflow = error  # the nearest miss tells best what to change
            attempts[error.stage_number] += 1
        except NoConfigLeft as error:
            raise overflow or error from None


def compile_kernel(
    module: ModuleOp, variant: Variant, pipeline: Pipeline | None = None, after_pass: AfterPass | None = None
) -> plan.Compiled:
    """A stage that spills registers gets its next configuration; if all spill, the least bad one stays."""
    pipeline = pipeline or Pipeline.default(variant.target)
    pipeline.check_complete()
    attempts: Counter[int] = Counter()
    spills_badly = target_named(variant.target).spills_badly
    unfolded: set[int] = set()
    first = lowered = lower(module, variant, pipeline, after_pass, attempts)
    best = latest = _assemble(first, variant, pipeline)
    for _ in range(_SPILL_RETRIES):
        spilling = [
            number
            for number, launch in enumerate(latest.stage_launches)
            if spills_badly(launch.registers, launch.spill_bytes)
        ]
        if not spilling:
            break
        # A rare branch of `fold-exponents` holds registers, and is worth less than a large tile.
        folded = {
            n for n in spilling if any(sm.RARE in op.attributes for op in tile.stages_in(lowered)[n].walk())
        }
        unfolded |= folded
        attempts.update(set(spilling) - folded)
        try:
            lowered = lower(module, variant, pipeline, after_pass, attempts, unfolded)
        except (NoConfigLeft, SharedMemoryOverflow):
            break
        if _on_tensor_cores(lowered) != _on_tensor_cores(first):  # far worse than any spill
            break
        latest = _assemble(lowered, variant, pipeline)
        best = min(best, latest, key=lambda compiled: sum(launch.spill_bytes for launch in compiled.launches))
    for launch in (launch for launch in best.launches if spills_badly(launch.registers, launch.spill_bytes)):
        message = (
            f"{launch.name} spills {launch.spill_bytes} bytes of registers; smaller tiles would be faster"
        )
        warnings.warn(message, TileWarning, stacklevel=2)
    return best


def _on_tensor_cores(lowered: ModuleOp) -> list[bool]:
    return [bool(ops_in(stage, sm.Accumulator)) for stage in tile.stages_in(lowered)]


def _assemble(lowered: ModuleOp, variant: Variant, pipeline: Pipeline) -> plan.Compiled:
    (kernel,) = kernels_in(lowered)
    ptx = PtxModule(
        variant.target, [f"Kernel {kernel.sym_name.data}, compiled by tilec.", *_assumptions(variant)]
    )
    with pipeline.blaming(CODE_GENERATION):
        steps, text = plan_of(kernel, ptx), ptx.text()
    assembled = assemble(text, variant.target)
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
