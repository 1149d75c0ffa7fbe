"""The options that several subcommands share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import tilec
from tilec.signature import Constant
from tilec.targets import TARGETS


def split_pairs(pairs: Sequence[str], form: str) -> dict[str, str]:
    """`NAME=TEXT` words, as a mapping."""
    split: dict[str, str] = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        if not name.isidentifier() or not text:
            raise click.BadParameter(f"{pair!r} is not of the form {form}")
        if name in split:
            raise click.BadParameter(f"{name} is given twice")
        split[name] = text
    return split


def _value(text: str) -> Constant:
    """A truth value or a number if it reads as one, else the name of a type or a `fn`."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for read in (int, lambda text: int(text, 0), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def _definitions(_: click.Context, __: click.Parameter, pairs: Sequence[str]) -> dict[str, Constant]:
    return {name: _value(text) for name, text in split_pairs(pairs, "NAME=VALUE").items()}


definitions_option = click.option(
    "-D",
    "definitions",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_definitions,
    help="Set a compile-time parameter, a `tune` constant, a size or a scalar.",
)
target_option = click.option(
    "--target",
    type=click.Choice(list(TARGETS)),
    help="Default: the GPU's own, or sm_90a where there is none.",
)
OUTPUT_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)


def load_kernels(file: str, name: str | None) -> list[tilec.Kernel]:
    """The kernel of that name, or all the file's."""
    kernels = tilec.load(file)
    if name is None and not len(kernels):
        raise tilec.CompileError(f"{file} defines no kernel")
    return [kernels[each] for each in (kernels if name is None else [name])]


@contextlib.contextmanager
def quoting_source(kernel: tilec.Kernel) -> Iterator[None]:
    try:
        yield
    except tilec.Error as error:
        kernel.builder.quote_source(error)
        raise
