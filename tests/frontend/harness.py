"""Builds kernels and runs them on `ref`, without the runtime, so that a failure here is the frontend's."""

import textwrap

import numpy as np
import pytest

from tilec import dtypes, reference
from tilec.abi.signature import TensorParameter
from tilec.dialects import parse_ir, print_ir
from tilec.dialects.types import dtype_of, extents_of
from tilec.errors import CompileError
from tilec.frontend import load_source
from tilec.passes.tile.expand_functions import expand_functions

_TYPE_NAMES = {
    dtype.numpy: name for name, dtype in dtypes.BY_NAME.items() if name not in ("tf32", "i4", "u4")
}


def build(source, **constants):
    """The module and the signature of the last kernel."""
    program = load_source(textwrap.dedent(source))
    return program.build(list(program.declarations)[-1], constants)


def run(source, tile_size=lambda axis: 4, constants=None, expanded=False, **given):
    """Runs the last kernel and returns its `out` tensors. The IR goes through its text on the way."""
    module, signature = build(source, **(constants or {}))
    if expanded:
        expand_functions(module)
    module = parse_ir(print_ir(module, locations=True))
    module.verify()
    tensors = [p for p in signature.parameters if isinstance(p, TensorParameter)]
    for tensor in tensors:
        if tensor.name in given:
            if not isinstance(given[tensor.name], np.ndarray):
                given[tensor.name] = np.array(given[tensor.name], tensor.dtype.numpy)
            for size, length in zip(tensor.shape, given[tensor.name].shape, strict=True):
                if str(size) in signature.sizes:
                    given.setdefault(str(size), length)
    fresh = [tensor for tensor in tensors if tensor.name not in given]
    for tensor in fresh:
        given[tensor.name] = np.full([size.evaluate(given) for size in tensor.shape], 77).astype(
            tensor.dtype.numpy
        )
    arguments = [given.get(p.name, getattr(p, "default", None)) for p in signature.parameters]
    reference.run(
        module, arguments + [given[name] for name in signature.sizes], tile_size, [t.name for t in fresh]
    )
    outputs = tuple(given[tensor.name] for tensor in tensors if tensor.access != "in")
    return outputs[0] if len(outputs) == 1 else outputs


def evaluate(expression, definitions="", expanded=False, **arrays):
    """The value of an expression on whole tiles, in the type and shape that the language gives it."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    parameters = "".join(f"{name}_: {_TYPE_NAMES[a.dtype]}{list(a.shape)}, " for name, a in arrays.items())
    reads = "".join(f"{name} = {name}_[...]; " for name in arrays)
    head = f"{textwrap.dedent(definitions)}\nkernel k({parameters}"
    body = f"):\n grid:\n  {reads}r = {expression}\n  "
    module, _ = build(f"{head}{body}print(broadcast_to(r, r.shape))")
    (printed,) = next(op for op in module.walk() if op.name == "tile.print").operands
    result = f"out result: {dtype_of(printed)}{list(extents_of(printed))}"
    return run(
        f"{head}{result}{body}result[...] = r",
        expanded=expanded,
        **{f"{name}_": a for name, a in arrays.items()},
    )


def refusal(source, **constants):
    with pytest.raises(CompileError) as caught:
        build(source, **constants)
    return caught.value


def same(actual, expected, dtype=None):
    """Equal values and shapes; with `dtype`, that type too."""
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    assert dtype is None or actual.dtype == dtypes.BY_NAME[dtype].numpy
    is_narrow_float = actual.dtype.kind not in "biuf"
    np.testing.assert_array_equal(
        *(x.astype(np.float64) if is_narrow_float else x for x in (actual, expected))
    )


def array(values, dtype):
    return np.array(values, dtypes.BY_NAME[dtype].numpy)
