"""The options that several subcommands share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import tilec
from tilec.abi.signature import Constant
from tilec.cli.output import protect
from tilec.hardware.targets import TARGETS
from tilec.tuning.records import path_beside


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


def parse_definitions(pairs: Sequence[str]) -> dict[str, Constant]:
    return {name: _value(text) for name, text in split_pairs(pairs, "NAME=VALUE").items()}


definitions_option = click.option(
    "-D",
    "definitions",
    metavar="NAME=VALUE",
    multiple=True,
    callback=lambda _, __, pairs: parse_definitions(pairs),
    help="Set a compile-time parameter, a `tune` constant, a size or a scalar.",
)
target_option = click.option(
    "--target",
    type=click.Choice(list(TARGETS)),
    help="Default: the GPU's own, or sm_90a where there is none.",
)
wrt_option = click.option(
    "--wrt",
    metavar="A,B",
    callback=lambda _, __, text: None if text is None else [name.strip() for name in text.split(",")],
    help="The inputs whose gradients are wanted. Default: all that hold floats.",
)
unordered_option = click.option(
    "--unordered", is_flag=True, help="Let the gradients use atomics, where those are faster."
)
OUTPUT_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)

plugin_option = click.option(
    "--plugin", "plugins", metavar="FILE.py", multiple=True, help="Add the passes that this file defines."
)
time_passes_option = click.option("--time-passes", is_flag=True, help="Time each pass, on standard error.")
print_after_all_option = click.option(
    "--print-after-all", is_flag=True, help="Print the IR after each pass, on standard error."
)
_PIPELINE_OPTIONS = (
    plugin_option,
    click.option(
        "--with",
        "added",
        metavar="PASS",
        multiple=True,
        help="Add an installed pass. Also PASS{option=value}, PASS:after:OTHER, PASS:before:OTHER.",
    ),
    click.option("--without", "removed", metavar="PASS", multiple=True, help="Leave out a pass."),
    click.option("--verify-each", is_flag=True, help="Verify the IR after the built-in passes too."),
    print_after_all_option,
    time_passes_option,
)


def pipeline_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that change or watch the passes. The command gets `pipeline`: None without any."""

    @functools.wraps(command)
    def with_pipeline(
        plugins: Sequence[str],
        added: Sequence[str],
        removed: Sequence[str],
        verify_each: bool,
        print_after_all: bool,
        time_passes: bool,
        **others: Any,
    ) -> None:
        if not any((plugins, added, removed, verify_each, print_after_all, time_passes)):
            return command(pipeline=None, **others)
        from tilec.cli import passes  # imports xDSL, which a warm start does without

        edited = passes.edited_pipeline(plugins, added, removed)
        edited = edited.verifying_each() if verify_each else edited
        with passes.watched(edited, print_after_all, time_passes, others.get("locations", False)) as pipeline:
            command(pipeline=pipeline, **others)

    for option in reversed(_PIPELINE_OPTIONS):
        with_pipeline = option(with_pipeline)
    return with_pipeline


def load_kernels(file: str, name: str | None) -> list[tilec.Kernel]:
    """The kernel of that name, or all the file's."""
    kernels = tilec.load(file)
    if name is None and not len(kernels):
        raise tilec.CompileError(f"{file} defines no kernel")
    chosen = [kernels[each] for each in (kernels if name is None else [name])]
    protect(*chosen[0].kernel_cache.program.sources, path_beside(file))
    return chosen
