"""From the words of a command line to passes and pipelines."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Sequence

import click
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from tilec.dialects import print_ir
from tilec.errors import ArgumentError, Error
from tilec.passes import plugins
from tilec.passes.pipeline import Pipeline
from tilec.passes.verifying import reason_of
from tilec.runtime.binding.arguments import suggestion

_PLACED = re.compile(r"(.*):(after|before):([^:{}]*)", re.DOTALL)


class Catalogue:
    """The passes that a command can name: built in, installed, and from its --plugin files."""

    def __init__(self, plugin_files: Sequence[str]) -> None:
        self.from_files: dict[str, type[ModulePass]] = {}
        for file in dict.fromkeys(plugin_files):
            for kind in plugins.load_plugin(file):
                if kind.name in plugins.BUILT_IN or kind.name in self.from_files:
                    raise ArgumentError(f"{file} defines a pass {kind.name}, but that name is taken")
                self.from_files[kind.name] = kind

    def names(self) -> list[str]:
        return list(dict.fromkeys([*plugins.BUILT_IN, *plugins.installed_names(), *self.from_files]))

    def parse(self, text: str, option: str) -> list[ModulePass]:
        """`PASS,PASS{name=value}`."""
        try:
            return [self._kind(spec.name).from_spec(spec) for spec in parse_pipeline(text)]
        except Error:
            raise
        except (ArgSpecParseError, Exception) as error:  # a plugin's class may refuse options in any way
            reason = str(error) if isinstance(error, ArgSpecParseError | ValueError) else reason_of(error)
            raise click.BadParameter(reason, param_hint=option) from None

    def describe(self) -> str:
        return "\n".join(f"{name:<21} {self._summary(name)}".rstrip() for name in self.names())

    def _kind(self, name: str) -> type[ModulePass]:
        if kind := self.from_files.get(name) or plugins.pass_named(name):
            return kind
        raise ValueError(f"there is no pass `{name}`; {suggestion(name, self.names())}")

    def _summary(self, name: str) -> str:
        try:
            kind = self._kind(name)
        except Error as error:  # one broken package must not hide the rest
            return f"Broken: {error.message}"
        # A class with no docstring of its own gets its signature as one from `dataclass`.
        own = kind.__doc__ if kind.__doc__ and not kind.__doc__.startswith(f"{kind.__name__}(") else None
        summary = inspect.cleandoc(own or sys.modules[kind.__module__].__doc__ or "").split("\n\n")[0]
        options = ", ".join(field.name for field in dataclasses.fields(kind) if field.init)
        return " ".join(summary.split()) + f" Options: {options}." * bool(options)


def edited_pipeline(plugin_files: Sequence[str], added: Sequence[str], removed: Sequence[str]) -> Pipeline:
    """Passes are left out last, so that a new pass may take its place from one that goes."""
    catalogue, pipeline = Catalogue(plugin_files), Pipeline.default()
    asked: list[tuple[ModulePass, str | None, str]] = []
    for text in added:
        specs, side, anchor = match.groups() if (match := _PLACED.fullmatch(text)) else (text, None, "")
        if not (steps := catalogue.parse(specs, "--with")):
            raise click.BadParameter("it names no pass", param_hint="--with")
        asked += [(step, side, anchor) for step in (reversed(steps) if side == "after" else steps)]
    for name, kind in catalogue.from_files.items():
        if all(step.name != name for step, _, _ in asked):
            pipeline = pipeline.insert(kind)
    option = "--with"
    try:
        for step, side, anchor in asked:
            if side is not None:
                insert = pipeline.insert_after if side == "after" else pipeline.insert_before
                pipeline = insert(anchor, step)
            elif step.name in plugins.BUILT_IN:  # it has its place, so these are new options for it
                passes = (step if old.name == step.name else old for old in pipeline.passes)
                pipeline = dataclasses.replace(pipeline, passes=tuple(passes))
            else:
                pipeline = pipeline.insert(step)
        option = "--without"
        for name in dict.fromkeys(name for text in removed for name in text.split(",")):
            pipeline = pipeline.without(name)
        option = option if pipeline.missing else "--with" if added else "--plugin"
        pipeline.check_complete()
    except ArgumentError as error:
        raise click.BadParameter(
            "; ".join(filter(None, [error.message, error.hint])), param_hint=option
        ) from None
    return pipeline


@contextlib.contextmanager
def watched(pipeline: Pipeline, prints: bool, reports_times: bool, locations: bool) -> Iterator[Pipeline]:
    """For --print-after-all and --time-passes. A pass's times add up over all kernels and attempts."""
    times: dict[str, list[float]] = {}

    def observe(label: str, module: ModuleOp, seconds: float) -> None:
        times.setdefault(label, []).append(seconds)
        if prints:
            try:
                text = print_ir(module, locations)
            except Exception as error:  # it has not been verified yet
                text = f"// The IR cannot be printed: {reason_of(error)}\n"
            click.echo(f"// After {label}\n{text}", err=True)

    yield pipeline.observed_by(observe)
    if reports_times:
        total = sum(map(sum, times.values()))
        click.echo(f"{'ms':>9}  share  runs  pass", err=True)
        for label, runs in times.items():
            click.echo(f"{sum(runs) * 1e3:9.1f}  {sum(runs) / total:5.0%}  {len(runs):4}  {label}", err=True)
        click.echo(f"{total * 1e3:9.1f}               in all", err=True)
