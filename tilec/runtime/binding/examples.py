"""What a kernel's `example` and defaults give to a call that leaves arguments out."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilec.abi.signature import Signature
from tilec.runtime.binding.arguments import integers_in, scalars_of, solve_sizes, tensors_of
from tilec.runtime.binding.scalars import Number, checked_scalar
from tilec.runtime.frameworks import Array


def with_example(
    signature: Signature, values: Mapping[str, Number], given: Mapping[str, Array]
) -> tuple[dict[str, Number], dict[str, np.ndarray]]:
    """All the scalars and sizes that are then known, and the example's tensors that are not given.

    A size comes from the given shapes, else from the example's sizes, else from the shapes of its tensors.
    """
    example, known = signature.example, dict(values)
    for scalar in scalars_of(signature):
        if scalar.name not in known and (value := example.get(scalar.name, scalar.default)) is not None:
            known[scalar.name] = checked_scalar(scalar.name, value, scalar.dtype, scalar.place)
    shapes = {name: array.strided.shape for name, array in given.items()}
    known |= solve_sizes(signature, shapes, integers_in(known))
    known |= {name: int(example[name]) for name in signature.sizes if name in example and name not in known}
    tensors = {
        tensor.name: np.array(example[tensor.name]).astype(tensor.dtype.numpy)
        for tensor in tensors_of(signature)
        if tensor.name in example and tensor.name not in given
    }
    shapes |= {name: array.shape for name, array in tensors.items()}
    return known | solve_sizes(signature, shapes, integers_in(known)), tensors
