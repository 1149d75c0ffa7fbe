"""`tilec bench`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

import tilec
from tilec.api.inputs import Inputs
from tilec.cli.call import Call, call_options, heading
from tilec.cli.options import pipeline_options
from tilec.hardware.targets import data_sheet_of
from tilec.runtime import driver

_ROUNDS = 15
_SHORT_SECONDS = 10e-6  # below this, starting the launch is much of the time


@click.command("bench")
@call_options
@click.option("--untuned", is_flag=True, help="Ignore the tuning records.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@pipeline_options
def bench_command(call: Call, untuned: bool, as_json: bool, pipeline: tilec.Pipeline | None) -> None:
    """Time a kernel on the GPU, and compare that with the card's limits."""
    kernel, device = call.kernel(pipeline), driver.device_for_timing(0, call.target)
    inputs = call.inputs(kernel)
    figures = _figures(kernel, inputs, device, untuned)
    lines = [heading(inputs, call.on(device)), *_lines(figures)]
    click.echo(json.dumps(figures, indent=2) if as_json else "\n".join(lines))


def _figures(kernel: tilec.Kernel, inputs: Inputs, device: driver.Device, untuned: bool) -> dict[str, Any]:
    from tilec.cost.roofline import work_of_call
    from tilec.dialects.queries import kernels_in

    with kernel.kernel_cache.quoting_source():
        plain = kernel.using(tuning=False)
        compiled = (plain if untuned else kernel).compile(**inputs.arguments)
        with plain.rig((), inputs.arguments) as rig:
            (seconds,) = rig.seconds([compiled], _ROUNDS)
    read = {name: array for name, array in inputs.tensors.items() if name not in rig.binding.written}
    work = work_of_call(next(kernels_in(inputs.instance.module)), rig.binding.values, read)
    card = data_sheet_of(device)
    return {
        "kernel": kernel.name,
        "gpu": device.name,
        "seconds": seconds,
        "tuned": compiled is not plain.compile(**inputs.arguments),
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
