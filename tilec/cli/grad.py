"""`tilec grad`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from tilec.abi.signature import Constant
from tilec.cli.call import Call
from tilec.cli.options import OUTPUT_PATH, definitions_option, unordered_option, wrt_option
from tilec.cli.output import check_output, write_output


@click.command("grad")
@click.argument("file")
@click.option(
    "-k", "--kernel", "name", metavar="KERNEL", help="Default: the one named as the file, or the last."
)
@wrt_option
@unordered_option
@definitions_option
@click.option("-o", "--output", type=OUTPUT_PATH, metavar="OUT.tile", help="Default: standard output.")
def grad_command(
    file: str,
    name: str | None,
    wrt: Sequence[str] | None,
    unordered: bool,
    definitions: Mapping[str, Constant],
    output: Path | None,
) -> None:
    """Print the source of a kernel's derived forward and backward kernels."""
    from tilec.printing import print_kernels

    kernel = Call(file, {}, name, definitions, None).kernel()
    check_output(output)
    with kernel.kernel_cache.quoting_source():
        known = kernel.classify((), definitions).instance.signature.argument_names  # refuses any other name
        constants = {
            key: x for key, x in definitions.items() if key not in known or key in kernel.declaration.optional
        }
        pair = kernel.grad(wrt, unordered, **constants)
        instances = [each.kernel_cache.instance({}) for each in pair]
        source = print_kernels(
            [(x.module, x.signature, each.declaration.doc) for x, each in zip(instances, pair)]
        )
    settings = ", ".join(
        f"{key} = {value}" for key, value in {**instances[0].signature.constants, **constants}.items()
    )
    heading = f"Derived from the kernel `{kernel.name}`{f', for {settings}' * bool(settings)}."
    comment = textwrap.fill(heading, 110, initial_indent="# ", subsequent_indent="# ")
    write_output(output, f"{comment}\n\n{source}".encode())
