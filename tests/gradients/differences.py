"""Checks a derived pair against central differences, on `ref`, with every float made an f64."""

import dataclasses
import re
import textwrap
import zlib
from pathlib import Path

import numpy as np

from tilec import dtypes, reference
from tilec.abi.signature import TensorParameter
from tilec.dialects import parse_ir, print_ir
from tilec.frontend import load_file, load_source
from tilec.gradients import differentiate
from tilec.ir.rules import problem_in_kernel

ROOT = Path(__file__).resolve().parents[2]


def build(source, kernel=None, **constants):
    """From a text, or from a file of the repository. The kernel is the last, unless it is named."""
    program = load_file(ROOT / source) if source.endswith(".tile") else load_source(textwrap.dedent(source))
    return program.build(kernel or list(program.declarations)[-1], constants)


def in_f64(module, signature):
    text = re.sub(r"\b(f32|bf16|f16)\b", "f64", print_ir(module, locations=True))
    parameters = [
        dataclasses.replace(p, dtype=dtypes.f64) if p.dtype.is_float else p for p in signature.parameters
    ]
    return parse_ir(text), dataclasses.replace(signature, parameters=tuple(parameters))


def run(kernel, values, salt=0):
    """Gives the outputs. Each salt cuts each axis differently."""
    module, signature = kernel
    fresh = {
        p.name: np.full([size.evaluate(values) for size in p.shape], 77, p.dtype.numpy)
        for p in signature.parameters
        if isinstance(p, TensorParameter) and p.access == "out"
    }
    arguments = [(values | fresh)[name] for name in signature.argument_names]
    with np.errstate(all="ignore"):
        reference.run(
            module, arguments, lambda axis: 2 + (zlib.crc32(axis.name.encode()) + salt) % 4, list(fresh)
        )
    return fresh


def arguments_for(signature, given, rng):
    values = {p.name: p.default for p in signature.parameters if not isinstance(p, TensorParameter)} | given
    for p in signature.parameters:
        if isinstance(p, TensorParameter) and p.access == "in":
            shape = [size.evaluate(values) for size in p.shape]
            values[p.name] = np.asarray(given.get(p.name, rng.standard_normal(shape))).astype(p.dtype.numpy)
    return values


def gradients(pair, values, seeds):
    """The forward's outputs, and each input's gradient."""
    for module, _ in (pair.forward, pair.backward):
        assert problem_in_kernel(module.body.block.first_op) is None
    outputs = run(pair.forward, values, salt=1)
    given = {pair.output_gradients[name]: seed for name, seed in seeds.items()}
    results = run(pair.backward, values | outputs | given, salt=2)
    return outputs, {name: results[own] for name, own in pair.input_gradients.items()}


def check(kernel, given, **options):
    """`given` has the sizes, and any inputs that are not to be random. Gives the pair."""
    rng, kernel = np.random.default_rng(0), in_f64(*kernel)
    pair, values = differentiate(*kernel, **options), arguments_for(kernel[1], given, rng)
    expected = run(kernel, values)
    seeds = {name: rng.standard_normal(expected[name].shape) for name in pair.output_gradients}
    outputs, found = gradients(pair, values, seeds)
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, rtol=1e-9, atol=1e-12, err_msg=name)
    for name, gradient in found.items():
        step = rng.standard_normal(gradient.shape) * 1e-6
        up, down = (run(kernel, values | {name: np.asarray(values[name] + sign * step)}) for sign in (1, -1))
        change = sum(np.sum(seeds[x] * (up[x] - down[x])) for x in seeds) / 2
        scale = np.sum(np.abs(gradient * step))
        assert abs(np.sum(gradient * step) - change) <= 1e-6 * scale + 1e-13, f"the gradient of {name}"
    return pair
