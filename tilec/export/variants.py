"""Which variants of a kernel a file gets.

A call from Python compiles the variant that it needs; C can only take the first of these that fits. So
after those for the stated sizes come fallbacks, ever more general, the last for any size, stride and address.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tilec.abi import plan
from tilec.abi.plan import Compiled
from tilec.abi.signature import Signature
from tilec.abi.variant import NARROW_LIMIT, SizeClass, TensorClass, Variant
from tilec.api.compile_cache import Instance
from tilec.errors import ArgumentError, CompileError, TileWarning
from tilec.runtime.binding.arguments import scalars_of, tensors_of
from tilec.runtime.binding.variants import assumed_variant

if TYPE_CHECKING:
    from tilec.passes.pipeline import Pipeline

# A whole axis is padded to the top of its class, so one class for all lengths would be slow for most.
_EXTENT_TOPS = (128, 1024, 4096, 16384, 65536)
_UNALIGNED_TOPS = (1024, 4096, 16384, NARROW_LIMIT)
_ROUND_EXTENT = 1024
_ANY_SIZE = 1 << 40
_VECTOR_BYTES = 16


def compile_variants(
    instance: Instance, stated: Sequence[Variant], pipeline: Pipeline | None, fallbacks: bool
) -> dict[Variant, Compiled]:
    """In the order in which a call tries them. A fallback that does not compile is left out."""
    built = {variant: instance.compiled(variant, pipeline) for variant in stated}

    def add(variant: Variant) -> bool:
        with contextlib.suppress(CompileError), warnings.catch_warnings():
            warnings.simplefilter("ignore", TileWarning)  # nobody asked for these sizes
            built[variant] = instance.compiled(variant, pipeline)
        return variant in built

    if fallbacks:
        for variant in _fallbacks(instance.signature, stated[-1]):
            add(variant)
        # An axis that cannot be streamed, such as an indexed one, has a limit.
        tops = (_ANY_SIZE, *reversed(_EXTENT_TOPS)) if instance.signature.extent_symbols else (_ANY_SIZE,)
        for top in tops:
            if add(_general(instance.signature, stated[-1], top)):
                break
    return built


def compile_spares(
    instance: Instance, variants: Mapping[Variant, Compiled], pipeline: Pipeline | None
) -> dict[Variant, Compiled]:
    """For callers with no workspace: code without temps, for the variants that have them only for speed."""
    spares = {}
    for variant in (variant for variant, compiled in variants.items() if _has_temps(compiled.steps)):
        with contextlib.suppress(CompileError), warnings.catch_warnings():
            warnings.simplefilter("ignore", TileWarning)
            if spare := instance.compiled_without_temps(variant, pipeline):
                spares[variant] = spare
    return spares


def _has_temps(steps: Sequence[plan.Step]) -> bool:
    return any(
        isinstance(step, plan.Temp)
        or (isinstance(step, plan.Branch) and _has_temps((*step.then, *step.otherwise)))
        or (isinstance(step, plan.Loop) and _has_temps(step.body))
        for step in steps
    )


def _fallbacks(signature: Signature, like: Variant) -> Iterator[Variant]:
    for top in (*_EXTENT_TOPS, NARROW_LIMIT) if signature.extent_symbols else (NARROW_LIMIT,):
        with contextlib.suppress(ArgumentError):  # these sizes give a tensor a negative length
            yield _aligned(signature, like, top)
        if top in _UNALIGNED_TOPS:
            yield _unaligned(signature, like, top)


def _aligned(signature: Signature, like: Variant, extent_top: int) -> Variant:
    """For tensors whose rows are contiguous, and whole vectors."""
    extents = {name: min(extent_top, _ROUND_EXTENT) for name in signature.extent_symbols}
    variant = assumed_variant(signature, extents, like.target, check=False)
    vector = _VECTOR_BYTES // min((tensor.dtype.bytes for tensor in tensors_of(signature)), default=1)
    sizes = []
    for name, known in variant.sizes:
        top = _top(signature, name, extent_top, NARROW_LIMIT)
        is_size = name in signature.sizes
        sizes.append((name, SizeClass(1, top, min(known.divisor, vector)) if is_size else SizeClass(0, top)))
    return replace(variant, sizes=tuple(sizes))


def _unaligned(signature: Signature, like: Variant, extent_top: int) -> Variant:
    """For tensors whose rows are contiguous."""
    tensors = tuple(
        (tensor.name, TensorClass(len(tensor.shape) - 1 if tensor.shape else None, tensor.dtype.bytes))
        for tensor in tensors_of(signature)
    )
    return replace(_general(signature, like, extent_top, NARROW_LIMIT), tensors=tensors)


def _general(signature: Signature, like: Variant, extent_top: int, other_top: int = _ANY_SIZE) -> Variant:
    tensors = tuple((tensor.name, TensorClass(None, tensor.dtype.bytes)) for tensor in tensors_of(signature))
    sizes = tuple(
        (name, SizeClass(0, _top(signature, name, extent_top, other_top))) for name, _ in like.sizes
    )
    return Variant(like.target, tensors, sizes)


def _top(signature: Signature, name: str, extent_top: int, other_top: int) -> int:
    limits = (scalar.dtype.limits[1] for scalar in scalars_of(signature) if scalar.name == name)
    return min([extent_top if name in signature.extent_symbols else other_top, *limits])


def describe(variant: Variant) -> str:
    sizes = [
        (f"{name} = {size.low}" if size.low == size.high else f"{size.low} <= {name} <= {size.high}")
        + f" in steps of {size.divisor}" * (size.divisor > 1 and size.low < size.high)
        for name, size in variant.sizes
    ]
    layouts: dict[str, list[str]] = {}
    for name, tensor in variant.tensors:
        layout = f"axis {tensor.unit_axis} contiguous, aligned to {tensor.alignment} bytes"
        layouts.setdefault("any strides" if tensor.unit_axis is None else layout, []).append(name)
    return "; ".join([*sizes, *(f"{', '.join(names)}: {layout}" for layout, names in layouts.items())])
