"""`tilec bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

import tilec
from tilec.abi.signature import Constant
from tilec.cli.options import pipeline_options
from tilec.cli.timed import TimedCall, timed_call, timed_options
from tilec.hardware.targets import data_sheet_of

_ROUNDS = 15
_SHORT_SECONDS = 10e-6  # below this, starting the launch is much of the time


@click.command("bench")
@timed_options
@click.option("--untuned", is_flag=True, help="Ignore the tuning records.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@pipeline_options
def bench_command(
    file: str,
    files: Mapping[str, str],
    name: str | None,
    definitions: Mapping[str, Constant],
    target: str | None,
    untuned: bool,
    as_json: bool,
    pipeline: tilec.Pipeline | None,
) -> None:
    """Time a kernel on the GPU, and compare that with the card's limits."""
    call = timed_call(file, files, name, definitions, target, pipeline)
    figures = _figures(call, untuned)
    click.echo(json.dumps(figures, indent=2) if as_json else "\n".join([call.heading, *_lines(figures)]))


def _figures(call: TimedCall, untuned: bool) -> dict[str, Any]:
    from tilec.cost.roofline import work_of_call
    from tilec.dialects.queries import kernels_in

    with call.kernel.kernel_cache.quoting_source():
        plain = call.kernel.using(tuning=False)
        compiled = (plain if untuned else call.kernel).compile(**call.arguments)
        with plain.rig((), call.arguments) as rig:
            (seconds,) = rig.seconds([compiled], _ROUNDS)
    inputs = {name: array for name, array in call.inputs.tensors.items() if name not in rig.binding.written}
    work = work_of_call(next(kernels_in(call.inputs.instance.module)), rig.binding.values, inputs)
    card = data_sheet_of(call.device)
    return {
        "kernel": call.kernel.name,
        "gpu": call.device.name,
        "seconds": seconds,
        "tuned": compiled is not plain.compile(**call.arguments),
        "cold": rig.is_cold,
        "operations": sum(work.operations.values()),
        "bytes_read": work.bytes_read,
        "bytes_written": work.bytes_written,
        "exact": work.is_exact,
        "most_operations_per_second": work.most_operations_per_second(card),
        "most_bytes_per_second": card.most_bytes_per_second,
    }


def _lines(figures: Mapping[str, Any]) -> Iterator[str]:
    seconds, operations = figures["seconds"], figures["operations"]
    read, written = figures["bytes_read"], figures["bytes_written"]

    def rate(amount: float, limit: float | None, scale: float, unit: str) -> str:
        share = f", {amount / seconds / limit:.0%} of the card's {limit / scale:.0f}" if limit else ""
        return f"{amount / seconds / scale:.4g} {unit}{share}"

    about = "" if figures["exact"] else "about "
    source = "from memory" if figures["cold"] else "in L2"
    tuned = "tuned" if figures["tuned"] else "untuned"
    yield f"  time        {seconds * 1e6:.1f} µs a call, {tuned}, tensors {source}"
    if operations:
        yield f"  arithmetic  {rate(operations, figures['most_operations_per_second'], 1e12, 'TFLOP/s')}"
    yield f"  memory      {rate(read + written, figures['most_bytes_per_second'], 1e9, 'GB/s')}"
    products = f"{operations:.4g} operations in `@`; " * bool(operations)
    moved = f"{read / 1e6:.4g} MB read and {written / 1e6:.4g} MB written, each element once"
    yield f"  counted     {about}{products}{moved}"
    if seconds < _SHORT_SECONDS:
        yield "hint: so short a call mostly measures its launch; set larger sizes with -D"
