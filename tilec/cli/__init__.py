"""The `tilec` command: one file to a subcommand."""

from __future__ import annotations

import contextlib
import io
import os
import re
import sys
import warnings
from typing import Any

import click

import tilec
from tilec.cli.bench import bench_command
from tilec.cli.bisect import bisect_command
from tilec.cli.compile import compile_command
from tilec.cli.doctor import doctor_command
from tilec.cli.explain import explain_command
from tilec.cli.grad import grad_command
from tilec.cli.lsp import lsp_command
from tilec.cli.opt import opt_command
from tilec.cli.run import run_command
from tilec.cli.tune import tune_command
from tilec.system import interrupts


class _ReportingGroup(click.Group):
    """Turns what a user can cause into a message and status 1. Only a bug of ours gets a traceback."""

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        _prepare_streams()
        try:
            with interrupts.unwinding():
                return super().main(*arguments, **keywords)
        except OSError as error:  # such as a full disk behind standard output; click handles a closed pipe
            file = f"{error.filename}: " if error.filename else ""
            with contextlib.suppress(OSError):
                click.echo(f"error: {file}{error.strerror or error}", err=True)
            _drop_unwritten_output()
            sys.exit(1)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # they are for us, not for a kernel's author
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except tilec.Error as error:
                click.echo(str(error), err=True)
            except MemoryError as error:
                click.echo(f"error: out of memory: {error}".removesuffix(": "), err=True)
        ctx.exit(1)


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name need not be text in any encoding
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritten_output() -> None:
    """Python would try it again at its exit, and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    """Without the line of Python that warned, which means nothing to a kernel's author."""
    click.echo(re.sub(r"^(.+?:\d+:\d+: )?", r"\1warning: ", str(message), count=1), err=True)


@click.group(
    cls=_ReportingGroup,
    commands=[
        compile_command,
        run_command,
        bench_command,
        tune_command,
        explain_command,
        grad_command,
        opt_command,
        bisect_command,
        doctor_command,
        lsp_command,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tilec.__version__, prog_name="tilec")
def main() -> None:
    """Compile tile programs to PTX, and run them on a GPU or on the simulator."""
