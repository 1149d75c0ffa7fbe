"""`tilec tune`."""

from __future__ import annotations

import click

from tilec.api.kernel import TUNING_SECONDS
from tilec.cli.call import Call, call_options, heading
from tilec.cli.progress import progress_line
from tilec.errors import ArgumentError
from tilec.runtime import driver

_BEST_SHOWN = 5


@click.command("tune")
@call_options
@click.option(
    "--time-limit",
    type=click.FloatRange(min=0, min_open=True),
    default=TUNING_SECONDS,
    metavar="SECONDS",
    help=f"Try no more candidates after this long. Default: {TUNING_SECONDS:g}.",
)
@click.option("--all", "show_all", is_flag=True, help="List every candidate, the rejected ones too.")
def tune_command(call: Call, time_limit: float, show_all: bool) -> None:
    """Search a kernel's `tune` constants, tile sizes and warps, and remember the best."""
    kernel, device = call.kernel(), driver.device_for_timing(0, call.target)
    inputs = call.inputs(kernel)
    # A kernel may have a `time_limit` of its own, so what can go by position does.
    keywords = inputs.arguments
    positional = [keywords.pop(p.name, None) for p in kernel.declaration.parameters if p.access != "out"]
    if "time_limit" in keywords:
        raise ArgumentError("`tune` cannot set a size, a constant or an `out` tensor named `time_limit`")
    click.echo(heading(inputs, call.on(device)))
    with progress_line("tuning", "candidates") as progress:
        tuned = kernel.using(progress=progress).tune(*positional, time_limit=time_limit, **keywords)
    timed = sorted((t for t in tuned.trials if t.seconds), key=lambda trial: trial.seconds or 0)
    rejected = [trial for trial in tuned.trials if trial.problem]
    for trial in timed if show_all else timed[:_BEST_SHOWN]:
        click.echo(f"  {(trial.seconds or 0) * 1e6:9.1f} µs  {trial.setting}")
    for trial in rejected if show_all else ():
        click.echo(f"      rejected  {trial.setting}: {trial.problem}")
    click.echo(f"timed {len(timed)} candidates, and rejected {len(rejected)}")
    click.echo(f"best: {tuned}")
    click.echo(f"saved in {tuned.path}")
