"""The call to be explained. What its arguments leave open is assumed, and no tensor is allocated."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tilec.abi.signature import Signature
from tilec.abi.variant import Variant
from tilec.api.classified import Classified
from tilec.api.compile_cache import Instance, KernelCache
from tilec.api.options import Options
from tilec.runtime import driver
from tilec.runtime.binding import arguments
from tilec.runtime.binding.arguments import Binding, integers_in, row_major, scalars_of, tensors_of
from tilec.runtime.binding.constants import choose_constants, describe_tensors
from tilec.runtime.binding.examples import with_example
from tilec.runtime.binding.scalars import Number, checked_scalar
from tilec.runtime.binding.variants import ASSUMED_SIZE, variant_of
from tilec.runtime.frameworks import NUMPY, Array
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Records

_MOST_ASSUMED_ELEMENTS = 1 << 30


@dataclass(frozen=True)
class Call:
    classified: Classified
    instance: Instance
    binding: Binding
    variant: Variant  # with its picks, or its tuned choices
    contents: Mapping[str, np.ndarray]  # the tensors that the host can read, for bounds that depend on data
    assumed: tuple[str, ...]  # what neither the caller nor the kernel's `example` gave a value
    is_tuned: bool = False


def call_of(kernel_cache: KernelCache, named: Mapping[str, object], options: Options) -> Call:
    declaration = kernel_cache.declaration
    given = describe_tensors(declaration, named)
    instance = kernel_cache.instance(choose_constants(declaration, named, given))
    signature = instance.signature
    values = arguments.given_values(declaration, signature, named)
    if given and all(x.name in given for x in tensors_of(signature) if x.access != "out"):  # a real call
        values = _defaults(signature) | values
    values, examples = with_example(signature, values, given)
    assumed = _assumed_values(signature, values)
    values |= assumed
    gpu = next((array.gpu for array in given.values()), None)
    absent = {
        tensor.name: Array(row_major(tensor, integers_in(values)), 0, True, NUMPY, gpu)
        for tensor in tensors_of(signature)
        if tensor.access != "out" and tensor.name not in given
    }
    binding = arguments.bind(declaration, signature, {**named, **values}, given | absent)
    target = options.target or (driver.default_target() if gpu is None else driver.device(gpu).target)
    on_host = {
        name: np.asarray(named[name])
        for name, array in given.items()
        if isinstance(named[name], np.ndarray) or (array.gpu is None and array.strided.dtype.kind in "iu")
    }
    call = Classified(
        instance, variant_of(binding, target, options.check), integers_in(binding.values), gpu, options
    )
    return Call(call, instance, binding, call.picked()[1], examples | on_host, tuple(assumed))


def _defaults(signature: Signature) -> dict[str, Number]:
    scalars = scalars_of(signature)
    return {
        x.name: checked_scalar(x.name, x.default, x.dtype, x.place) for x in scalars if x.default is not None
    }


def _assumed_values(signature: Signature, known: Mapping[str, Number]) -> dict[str, Number]:
    """Open sizes and integers are all equal, and large, but not so large that a tensor outgrows a GPU."""
    scalars = [scalar for scalar in scalars_of(signature) if scalar.name not in known]
    size = ASSUMED_SIZE
    while True:
        assumed: dict[str, Number] = {name: size for name in signature.sizes if name not in known}
        for scalar in scalars:
            value = min(size, scalar.dtype.limits[1]) if scalar.dtype.is_integer else True
            assumed[scalar.name] = 1.0 if scalar.dtype.is_float else value
        integers = integers_in({**known, **assumed})
        elements = [math.prod(d.evaluate(integers) for d in tensor.shape) for tensor in tensors_of(signature)]
        if max(elements, default=0) <= _MOST_ASSUMED_ELEMENTS or size <= 16:
            return assumed
        size //= 2


def as_tuned(call: Call, kernel_cache: KernelCache, named: Mapping[str, object], records: Records) -> Call:
    """With the setting that this machine's GPU has on record, if any."""
    if not records.exist() or driver.why_no_gpu():
        return call

    def classify(more: Mapping[str, object]) -> Classified:
        return call_of(kernel_cache, {**named, **more}, call.classified.options).classified

    tunable, gpu = TunableCall(kernel_cache.declaration, classify), driver.device(call.binding.gpu).name
    if tunable.recorded_binary(records, gpu) is None or (setting := records.find(tunable.key(gpu))) is None:
        return call
    instance, variant = tunable.under(setting)
    return replace(call, instance=instance, variant=variant, is_tuned=True)
