"""Which variants of a kernel a file gets.

A call from Python compiles the variant that it needs; C can only take the first of these that fits. So
after those for the stated sizes come fallbacks, ever more general, the last for any size, stride and address.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilec.abi import plan
from tilec.abi.menu import Menu
from tilec.abi.plan import Compiled
from tilec.abi.signature import Signature
from tilec.abi.variant import NARROW_LIMIT, SizeClass, TensorClass, Variant
from tilec.api.classified import Classified
from tilec.api.compile_cache import Instance
from tilec.errors import ArgumentError, CompileError, TileWarning
from tilec.export.estimates import Estimate
from tilec.export.picks import picks_for
from tilec.hardware.targets import target_named
from tilec.runtime.binding.arguments import scalars_of, tensors_of
from tilec.runtime.binding.variants import assumed_variant

if TYPE_CHECKING:
    from tilec.passes.pipeline import Pipeline

MOST_BINARIES = 12  # among which the calls of one variant pick
# A whole axis is padded to the top of its class, so one class for all lengths would be slow for most.
_EXTENT_TOPS = (128, 1024, 2048, 4096, 6144, 8192, 16384, 65536)
_UNALIGNED_TOPS = (1024, 2048, 4096, 6144, 8192, 16384, NARROW_LIMIT)
_ROUND_EXTENT = 1024
_ANY_SIZE = 1 << 40
_VECTOR_BYTES = 16


@dataclass(frozen=True)
class Served:
    """A variant, with the code that its calls run."""

    variant: Variant
    binaries: tuple[Compiled, ...]
    estimates: tuple[Estimate, ...] = ()  # of each one's time, if a call's sizes pick among them
    spare: Compiled | None = None  # for a call with no workspace, if they have temps only for speed
    gpu: str | None = None  # of a tuning record, which serves only that GPU, and no better aligned call

    @property
    def has_temps(self) -> bool:
        return any(any(plan.temps_in(binary.steps)) for binary in self.binaries)


def compile_variants(stated: Sequence[Classified], fallbacks: bool) -> list[Served]:
    """In the order in which a call tries them. A fallback that does not compile is left out."""
    usual, served = stated[-1], dict[Variant, Served]()
    instance, pipeline, signature = usual.instance, usual.options.pipeline, usual.instance.signature

    def add(variant: Variant, most_binaries: int = 1) -> bool:
        with contextlib.suppress(CompileError), warnings.catch_warnings():
            warnings.simplefilter("ignore", TileWarning)  # nobody asked for these sizes
            if variant not in served:
                served[variant] = _serve(replace(usual, variant=variant, sizes={}), most_binaries)
        return variant in served

    # Without whole axes there is one aligned fallback, which stands in for a usual variant of any size.
    are_few = fallbacks and not signature.extent_symbols
    is_open = all((known.low, known.high) == (1, NARROW_LIMIT) for _, known in usual.variant.sizes)
    stands_in = are_few and is_open and bool(_menus(usual))
    for call in stated[:-1] if stands_in else stated:
        if call.variant not in served:
            served[call.variant] = _serve(call, MOST_BINARIES if fallbacks else 1)
    if stands_in:
        aligned = replace(usual, variant=_aligned(signature, usual.variant, NARROW_LIMIT))
        served[aligned.variant] = _serve(aligned, MOST_BINARIES)
    if fallbacks:
        for variant in _fallbacks(signature, usual.variant):
            add(variant, MOST_BINARIES if are_few else 1)
        # An axis that cannot be streamed, such as an indexed one, has a limit.
        for top in (_ANY_SIZE, *reversed(_EXTENT_TOPS)) if signature.extent_symbols else (_ANY_SIZE,):
            if add(_general(signature, usual.variant, top)):
                break
    return [_with_a_spare(each, instance, pipeline) for each in served.values()]


def _menus(call: Classified) -> tuple[Menu, ...]:
    from tilec.survey import survey

    try:
        return survey(call.instance.module, call.variant, call.options.pipeline).menus
    except CompileError:  # compiling reports it
        return ()


def _serve(call: Classified, most_binaries: int) -> Served:
    """With all its sizes known, what Python runs on the target's usual card."""
    variant, pipeline = call.variant, call.options.pipeline
    if all(name in call.sizes for name, _ in variant.sizes):
        return Served(variant, (call.compiled(target_named(variant.target).card),))
    if most_binaries <= 1 or not (menus := _menus(call)):
        return Served(variant, (call.instance.compiled(variant, pipeline),))
    picks, estimates = picks_for(menus, variant, most_binaries)
    binaries = (call.instance.compiled(replace(variant, picked=picked), pipeline) for picked in picks)
    return Served(variant, tuple(binaries), tuple(estimates))


def _with_a_spare(served: Served, instance: Instance, pipeline: Pipeline | None) -> Served:
    if served.has_temps:
        with contextlib.suppress(CompileError), warnings.catch_warnings():
            warnings.simplefilter("ignore", TileWarning)
            return replace(served, spare=instance.compiled_without_temps(served.variant, pipeline))
    return served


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
