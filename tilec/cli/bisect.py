"""`tilec bisect`."""

from __future__ import annotations

import contextlib
import io
import sys
from pathlib import Path

import click

import tilec
from tilec.cli.call import Call, call_options
from tilec.cli.options import OUTPUT_PATH, pipeline_options
from tilec.cli.output import check_output, write_output


@click.command("bisect")
@call_options
@click.option("--on", "backend", type=click.Choice(["sim", "gpu"]), default="sim", show_default=True)
@click.option("--seed", type=click.IntRange(min=0), default=0, help="As for `tilec run`.")
@click.option(
    "-o", "--output", type=OUTPUT_PATH, metavar="FILE.mlir", help="Save the IR that the culprit got."
)
@pipeline_options
def bisect_command(
    call: Call, backend: str, seed: int, output: Path | None, pipeline: tilec.Pipeline | None
) -> None:
    """Name the first pass that crashes, breaks the IR or changes the answer. The status is 1 if any does."""
    from tilec.checking import bisect

    backend, where = call.choose_backend(backend)
    kernel = call.kernel(pipeline).using(backend=backend, seed=seed)
    # A kernel's `print` would be repeated for every pass.
    with kernel.kernel_cache.quoting_source(), contextlib.redirect_stdout(io.StringIO()):
        arguments = call.given_arguments(kernel)
        check_output(output)
        verdict = bisect(kernel, **arguments)
    for label, outcome in verdict.passed.items():
        click.echo(f"  {label:<22}{outcome}")
    if verdict.error is None:
        click.echo(f"no pass is to blame: `{kernel.name}` agrees with ref on {where}")
        return
    click.echo(str(verdict.error), err=True)
    click.echo(f"first to fail: {verdict.culprit or f'the run on {where}'}")
    if verdict.cures:
        click.echo(f"all is well without {' or without '.join(verdict.cures)}")
    if output is not None and verdict.ir_before is not None:
        write_output(output, verdict.ir_before.encode())
    sys.exit(1)
