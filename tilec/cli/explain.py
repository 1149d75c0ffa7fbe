"""`tilec explain`."""

from __future__ import annotations

from pathlib import Path

import click

import tilec
from tilec.cli.call import Call, call_options
from tilec.cli.options import OUTPUT_PATH, pipeline_options
from tilec.cli.output import is_standard_output, write_output


@click.command("explain")
@call_options
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
@click.option("--html", "page", type=OUTPUT_PATH, metavar="PATH", help="Also write a page that draws them.")
@pipeline_options
def explain_command(call: Call, as_json: bool, page: Path | None, pipeline: tilec.Pipeline | None) -> None:
    """Say what the compiler decided for a kernel, and why. Needs no GPU."""
    page_is_printed = page is not None and is_standard_output(page)
    if as_json and page_is_printed:
        raise click.UsageError("--json and `--html -` cannot both have standard output")
    kernel = call.kernel(pipeline)
    explanation = kernel.explain(**call.given_arguments(kernel))
    if page is not None:
        write_output(page, explanation.to_html().encode())
    if not page_is_printed:
        click.echo(explanation.to_json() if as_json else str(explanation))
