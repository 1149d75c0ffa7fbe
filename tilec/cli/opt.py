"""`tilec opt`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

import tilec
from tilec.cli.options import OUTPUT_PATH, plugin_option, print_after_all_option, time_passes_option
from tilec.cli.output import protect, write_output
from tilec.errors import CompileError, Error
from tilec.system.files import text_of


@click.command("opt")
@click.argument("file", metavar="FILE.mlir", required=False)
@click.option(
    "-p",
    "--passes",
    "specs",
    metavar="PASS,PASS",
    multiple=True,
    help="Options go in braces: PASS{name=value}.",
)
@click.option("--list", "list_passes", is_flag=True, help="Name the passes, and exit.")
@click.option("--locations", is_flag=True, help="Print source locations too.")
@plugin_option
@click.option("--verify-each", is_flag=True, expose_value=False, help="Always on here.")
@print_after_all_option
@time_passes_option
@click.option("-o", "--output", type=OUTPUT_PATH, help="Default: standard output.")
def opt_command(
    file: str | None,
    specs: Sequence[str],
    list_passes: bool,
    locations: bool,
    plugins: Sequence[str],
    print_after_all: bool,
    time_passes: bool,
    output: Path | None,
) -> None:
    """Run passes on printed IR, verifying it after each. A FILE of - is standard input."""
    from tilec.cli import passes
    from tilec.dialects import print_ir
    from tilec.ir.text import MODULE_SEPARATOR, split_modules

    catalogue = passes.Catalogue(plugins)
    if list_passes:
        click.echo(catalogue.describe())
        return
    if file is None:
        raise click.UsageError("Missing argument 'FILE.mlir'.")
    asked = tilec.Pipeline(tuple(each for spec in specs for each in catalogue.parse(spec, "-p")))
    printed: list[str] = []
    failed = False
    with passes.watched(asked.verifying_each(), print_after_all, time_passes, locations) as pipeline:
        # Each module is on its own, so that one test file can hold several errors.
        for source in split_modules(_read(file), "<stdin>" if file == "-" else file):
            try:
                printed.append(print_ir(source.after(pipeline), locations))
            except Error as error:
                click.echo(str(error), err=True)
                failed = True
        if failed:
            sys.exit(1)
        write_output(output, MODULE_SEPARATOR.join(printed).encode())


def _read(file: str) -> str:
    try:
        if file != "-":
            protect(file)
            return text_of(Path(file).read_bytes())
        protect(0)
        return text_of(sys.stdin.buffer.read())
    except OSError as error:
        raise CompileError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CompileError(
            f"{file} is not {error.encoding.upper()} text: byte {error.start} is invalid"
        ) from None
