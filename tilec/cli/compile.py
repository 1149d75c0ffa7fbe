"""`tilec compile`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

import tilec
from tilec.abi.signature import Constant
from tilec.cli.inputs import convert_scalars
from tilec.cli.options import (
    OUTPUT_PATH,
    definitions_option,
    load_kernels,
    parse_definitions,
    pipeline_options,
    target_option,
)
from tilec.cli.output import is_standard_output, write_output, write_together
from tilec.system.files import text_of

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp")
_EXPORTED = re.compile(r"/\* Exported by tilec for \w+, in format \d+\.")  # how both C files start


@click.command("compile")
@click.argument("file")
@click.option("-k", "--kernel", "name", metavar="KERNEL", help="Default: every kernel in the file.")
@definitions_option
@target_option
@click.option(
    "--emit",
    type=click.Choice(["ptx", "cubin", "c", "tile", "sm"]),
    default="ptx",
    show_default=True,
    help="`c` is a header and a source; `tile` is the IR before any pass, and `sm` that after the last.",
)
@click.option(
    "--sizes",
    metavar="M=1,N=4096",
    multiple=True,
    callback=lambda _, __, texts: [parse_definitions(text.replace(" ", "").split(",")) for text in texts],
    help="With --emit c: add a variant for these sizes.",
)
@click.option("--no-fallbacks", is_flag=True, help="With --emit c: no variants for other sizes and layouts.")
@click.option("--untuned", is_flag=True, help="With --emit c: leave out the tuning records.")
@click.option("--locations", is_flag=True, help="Print IR with its source locations.")
@click.option("--stop-after", metavar="PASS", help="Write the IR as it is after this pass, instead.")
@click.option("-o", "--output", type=OUTPUT_PATH, help="Default: standard output.")
@pipeline_options
def compile_command(
    file: str,
    name: str | None,
    definitions: Mapping[str, Constant],
    target: str | None,
    emit: str,
    sizes: Sequence[Mapping[str, Constant]],
    no_fallbacks: bool,
    untuned: bool,
    locations: bool,
    stop_after: str | None,
    output: Path | None,
    pipeline: tilec.Pipeline | None,
) -> None:
    """Compile the kernels of a .tile or .mlir file. Needs no GPU."""
    if emit == "cubin" and is_standard_output(output) and sys.stdout.isatty():
        raise click.UsageError("a cubin is binary: name a file with -o")
    if emit != "c" and (sizes or no_fallbacks or untuned):
        raise click.UsageError("--sizes, --no-fallbacks and --untuned go with --emit c")
    if emit == "c" and (is_standard_output(output) or stop_after is not None):
        raise click.UsageError("--emit c writes NAME.h and NAME.c: it needs -o NAME.c, and every pass")
    kernels = [kernel.using(target=target, pipeline=pipeline) for kernel in load_kernels(file, name)]
    if emit == "c" and output is not None:
        kernels = [kernel.using(tuning=not untuned) for kernel in kernels]
        _export(kernels, definitions, sizes, not no_fallbacks, file, output)
        return
    from tilec.dialects import print_ir
    from tilec.ir.interface import with_interface
    from tilec.ir.text import MODULE_SEPARATOR

    modules, binaries = [], []
    for kernel, own in zip(kernels, _share_out(definitions, kernels, file)):
        with kernel.kernel_cache.quoting_source():
            instance, variant = kernel.specialize((), convert_scalars(kernel, own))
            if emit == "tile" and stop_after is None:
                modules.append(with_interface(instance.module, instance.signature, kernel.declaration.doc))
                continue
            from tilec.compiler import compile_kernel, lower

            if emit == "sm" or stop_after is not None:
                whole = pipeline or tilec.Pipeline.default()
                modules.append(
                    lower(instance.module, variant, whole.up_to(stop_after) if stop_after else whole)
                )
            else:
                binaries.append(compile_kernel(instance.module, variant, pipeline))
    if modules:
        write_output(
            output, MODULE_SEPARATOR.join(print_ir(module, locations) for module in modules).encode()
        )
        return
    from tilec.codegen.ptxas import assemble
    from tilec.compiler import join_ptx

    ptx = join_ptx([binary.ptx for binary in binaries])
    if emit == "ptx":
        write_output(output, ptx.encode())
    else:
        write_output(
            output, binaries[0].cubin if len(binaries) == 1 else assemble(ptx, binaries[0].target).cubin
        )


def _export(
    kernels: Sequence[tilec.Kernel],
    definitions: Mapping[str, Constant],
    sizes: Sequence[Mapping[str, Constant]],
    fallbacks: bool,
    file: str,
    output: Path,
) -> None:
    from tilec.export import Export, export_c

    stem = output.stem if output.suffix in (".h", *_SOURCE_SUFFIXES) else output.name
    suffix = output.suffix if output.suffix in _SOURCE_SUFFIXES else ".c"
    shares = [_share_out(each, kernels, file) for each in (definitions, *sizes)]
    exports = [
        Export(kernel, convert_scalars(kernel, own), [each for each in stated if each], fallbacks)
        for kernel, own, *stated in zip(kernels, *shares)
    ]
    header, source = export_c(stem, exports)
    texts = {output.with_name(f"{stem}.h"): header, output.with_name(stem + suffix): source}
    for path in texts:
        if path != output and os.path.isfile(path) and not _is_exported(path):
            raise tilec.Error(
                f"cannot write {path}, which goes with {output}: there is such a file, and it is not tilec's",
                hint="name another file with -o, or move that one",
            )
    write_together({path: text.encode() for path, text in texts.items()})


def _is_exported(path: Path) -> bool:
    """An empty file counts: it has nothing to lose, and build systems make them."""
    with path.open("rb") as file:
        start = file.read(1024)
    return not start or _EXPORTED.match(text_of(start, errors="replace")) is not None


def _share_out(
    definitions: Mapping[str, Constant], kernels: Sequence[tilec.Kernel], file: str
) -> list[Mapping[str, Constant]]:
    """Each kernel gets the definitions whose names it has."""
    if len(kernels) == 1:
        return [definitions]
    shares = []
    for kernel in kernels:
        declaration = kernel.declaration
        constants = {*declaration.constants, *declaration.tunables}
        instance = kernel.classify(
            (), {name: definitions[name] for name in definitions.keys() & constants}
        ).instance
        names = {*constants, *instance.signature.sizes, *(p.name for p in declaration.parameters)}
        shares.append({name: value for name, value in definitions.items() if name in names})
    for name in definitions:
        if not any(name in share for share in shares):
            raise tilec.ArgumentError(
                f"no kernel of {file} has a parameter, size or `tune` constant `{name}`"
            )
    return shares
