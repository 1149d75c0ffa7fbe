"""`tilec explain`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import click

import tilec
from tilec.abi.signature import Constant
from tilec.cli.inputs import read_arguments
from tilec.cli.options import OUTPUT_PATH, load_kernels, pipeline_options
from tilec.cli.output import is_standard_output, write_output
from tilec.cli.run import main_kernel
from tilec.cli.timed import timed_options


@click.command("explain")
@timed_options
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
@click.option("--html", "page", type=OUTPUT_PATH, metavar="PATH", help="Also write a page that draws them.")
@pipeline_options
def explain_command(
    file: str,
    files: Mapping[str, str],
    name: str | None,
    definitions: Mapping[str, Constant],
    target: str | None,
    as_json: bool,
    page: Path | None,
    pipeline: tilec.Pipeline | None,
) -> None:
    """Say what the compiler decided for a kernel, and why. Needs no GPU."""
    page_is_printed = page is not None and is_standard_output(page)
    if as_json and page_is_printed:
        raise click.UsageError("--json and `--html -` cannot both have standard output")
    kernel = main_kernel(load_kernels(file, name), file)
    with kernel.kernel_cache.quoting_source():
        arguments, _ = read_arguments(kernel, definitions, files)
    explanation = kernel.using(target=target, pipeline=pipeline).explain(**arguments)
    if page is not None:
        write_output(page, explanation.to_html().encode())
    if not page_is_printed:
        click.echo(explanation.to_json() if as_json else str(explanation))
