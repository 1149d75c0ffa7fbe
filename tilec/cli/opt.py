"""`tilec opt`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from tilec.cli.compile import MODULE_SEPARATOR
from tilec.cli.options import OUTPUT_PATH
from tilec.cli.output import write_output
from tilec.errors import CompileError, Error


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
@click.option("--print-after-all", is_flag=True, help="Print the IR after each pass, on standard error.")
@click.option("-o", "--output", type=OUTPUT_PATH, help="Default: standard output.")
def opt_command(
    file: str | None,
    specs: Sequence[str],
    list_passes: bool,
    locations: bool,
    print_after_all: bool,
    output: Path | None,
) -> None:
    """Run passes on printed IR, verifying it after each. A FILE of - is standard input."""
    from tilec.cli import ir_text
    from tilec.dialects import print_ir

    if list_passes:
        click.echo(ir_text.describe_passes())
        return
    if file is None:
        raise click.UsageError("Missing argument 'FILE.mlir'.")
    passes = [each for spec in specs for each in ir_text.parse_passes(spec)]
    printed: list[str] = []
    failed = False
    # Each module is on its own, so that one test file can hold several errors.
    for source in ir_text.split_modules(_read(file), "<stdin>" if file == "-" else file):
        try:
            module = source.parse()
            for each in passes:
                source.apply(each, module)
                if print_after_all:
                    click.echo(f"// After {each.name}\n{print_ir(module, locations)}", err=True)
            printed.append(print_ir(module, locations))
        except Error as error:
            click.echo(str(error), err=True)
            failed = True
    if failed:
        sys.exit(1)
    write_output(output, MODULE_SEPARATOR.join(printed).encode())


def _read(file: str) -> str:
    try:
        contents = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        return contents.decode().replace("\r\n", "\n")
    except OSError as error:
        raise CompileError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CompileError(f"{file} is not UTF-8 text: byte {error.start} is invalid") from None
