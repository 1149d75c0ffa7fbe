"""`tilec run`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import tilec
from tilec.abi.signature import TensorParameter
from tilec.api.inputs import Inputs, Results, complete_inputs
from tilec.api.kernel import DerivedPair
from tilec.api.options import BACKENDS
from tilec.cli.call import Call, call_options, heading
from tilec.cli.inputs import npz_bytes
from tilec.cli.options import OUTPUT_PATH, pipeline_options, unordered_option, wrt_option
from tilec.cli.output import check_output, is_standard_output, write_output
from tilec.cli.progress import progress_line
from tilec.runtime.binding.arguments import tensors_of


@click.command("run")
@call_options
@click.option("--on", "backend", type=click.Choice(BACKENDS), help="Default: gpu if there is one, else sim.")
@click.option("--check", is_flag=True, help="Compare with `ref`, at two tilings, and make `assert` count.")
@click.option(
    "--grad", is_flag=True, help="Run the derived pair too; --check holds it to finite differences."
)
@wrt_option
@unordered_option
@click.option(
    "--seed",
    type=click.IntRange(min=0),
    default=0,
    help="Of the random inputs and the simulator's order of warps.",
)
@click.option(
    "-o", "--output", type=OUTPUT_PATH, metavar="OUT.npz", help="Save the tensors that were written."
)
@pipeline_options
def run_command(
    call: Call,
    backend: str | None,
    check: bool,
    grad: bool,
    wrt: Sequence[str] | None,
    unordered: bool,
    seed: int,
    output: Path | None,
    pipeline: tilec.Pipeline | None,
) -> None:
    """Run a kernel. Inputs that are not given as NAME=PATH.npy are random."""
    if output is not None and is_standard_output(output):
        raise click.UsageError("-o needs a file: standard output carries the report")
    if pipeline is not None and backend == "ref":
        raise click.UsageError("`ref` runs no passes: use --on sim or --on gpu")
    if (wrt or unordered) and not grad:
        raise click.UsageError("--wrt and --unordered go with --grad")
    kernel = call.kernel()
    inputs = call.inputs(kernel, seed)
    check_output(output)
    pair = kernel.grad(wrt, unordered, **inputs.instance.constants) if grad else None
    backend, where = call.choose_backend(backend)

    def run(kernel: tilec.Kernel, inputs: Inputs) -> Results:
        click.echo(heading(inputs, where))
        return _run(kernel, inputs, backend, check, seed, pipeline)

    if pair is None:
        results = run(kernel, inputs)
    else:
        results = run(pair.forward, replace(inputs, instance=pair.forward.kernel_cache.instance({})))
        results |= run(pair.backward, _backward_inputs(pair.backward, inputs, results, seed))
        if check:
            _check_gradients(kernel, inputs, pair, seed)
    if check:
        click.echo("check passed")
    if output is not None:
        write_output(output, npz_bytes(results))


def _run(
    kernel: tilec.Kernel,
    inputs: Inputs,
    backend: str,
    check: bool,
    seed: int,
    pipeline: tilec.Pipeline | None,
) -> Results:
    tensors = tensors_of(inputs.instance.signature)
    for tensor in tensors:
        if tensor.name in inputs.tensors:
            click.echo(f"  {_typed(tensor, inputs.tensors[tensor.name])}: {inputs.origins[tensor.name]}")
    if check:
        _compile(kernel.using(check=True, pipeline=pipeline), inputs, is_needed=backend != "ref")
    # `ref` goes first: it explains a wrong program better than a GPU's fault does.
    expected = inputs.run(kernel.using(backend="ref")) if check and backend != "ref" else None
    with progress_line() as progress:
        chosen = kernel.using(backend=backend, check=check, seed=seed, progress=progress, pipeline=pipeline)
        results = inputs.run(chosen)
    for tensor in tensors:
        if tensor.name in results:
            click.echo(f"  {_typed(tensor, results[tensor.name])} <- {_summary(results[tensor.name])}")
    if check:
        _check(kernel, inputs, backend, results, results if expected is None else expected)
    return results


def _backward_inputs(backward: tilec.Kernel, inputs: Inputs, results: Results, seed: int) -> Inputs:
    """The gradients of the outputs are random."""
    wanted = {parameter.name for parameter in backward.declaration.parameters}
    kept = {name: x for name, x in {**inputs.tensors, **results}.items() if name in wanted}
    found = complete_inputs(backward, {**inputs.numbers, **kept}, seed + 1)
    return replace(found, origins={**found.origins, **dict.fromkeys(kept, "as above")})


def _check_gradients(kernel: tilec.Kernel, inputs: Inputs, pair: DerivedPair, seed: int) -> None:
    from tilec.checking.differences import Differences

    with kernel.kernel_cache.quoting_source():
        findings = Differences(inputs, pair, seed).findings()
    for name, finding in findings.items():
        click.echo(f"  {name}, in f64 against finite differences: {finding}")
    if not all(findings.values()):
        raise tilec.ExecutionError(
            f"check failed: the gradients of `{kernel.name}` do not agree with finite differences"
        )


def _compile(kernel: tilec.Kernel, inputs: Inputs, is_needed: bool) -> None:
    """`ref` has no chip to outgrow, so it runs what the compiler refuses, and at such sizes it takes long."""
    try:
        kernel.compile(**inputs.arguments)
    except tilec.DeviceError as error:
        if is_needed:
            raise
        click.echo(f"  not compiled, so the compiler may yet refuse these sizes: {error.message}")


def _check(kernel: tilec.Kernel, inputs: Inputs, backend: str, results: Results, expected: Results) -> None:
    from tilec.checking.judging import Judge
    from tilec.reference import SECOND_TILING

    judge = Judge(inputs, expected, backend)

    def agrees(got: Results, what: str) -> bool:
        comparisons = judge.compare(got)
        for name, comparison in comparisons.items():
            click.echo(f"  {name}, {what}: {comparison}")
        return all(comparisons.values())

    backend_agrees = backend == "ref" or agrees(results, f"{backend} against ref")
    if not agrees(inputs.run(kernel.using(backend="ref", tile_size=SECOND_TILING)), "ref at another tiling"):
        raise tilec.ExecutionError(
            f"check failed: the results of `{kernel.name}` depend on its tile sizes",
            hint="give `tiles` a `size=` wherever the program counts on one",
        )
    if not backend_agrees:
        raise tilec.ExecutionError(f"check failed: `{kernel.name}` on {backend} does not agree with ref")


def _typed(tensor: TensorParameter, array: np.ndarray) -> str:
    return f"{tensor.name} {tensor.dtype}{list(array.shape)}"


def _summary(array: np.ndarray) -> str:
    if array.size <= 8:
        return str(array.tolist())
    with np.errstate(all="ignore"):
        wide = array.astype(np.float64)
        numbers = wide[~np.isnan(wide)]
        if numbers.size == 0:
            return "all NaN"
        nans = f", {wide.size - numbers.size} NaN" * (numbers.size < wide.size)
        return f"from {numbers.min():.4g} to {numbers.max():.4g}, mean {numbers.mean():.4g}{nans}"
