"""Times examples/gpt2 beside `transformers` under Inductor, in bf16, both in CUDA graphs.

    python -m benchmarks.gpt2

Nearly all of its time goes to Inductor, so each row compiles in a process of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import click

from benchmarks.side_by_side import lines_of

# Sequences, the tokens of each, and whether all but the last are in the cache.
ROWS = {"prefill-8x1024": (8, 1024, False), "decode-1": (1, 512, True), "decode-32": (32, 512, True)}


def prepare(name: str, mode: str, profile: bool) -> Callable[[], str]:
    # Imported here, to spare the parent, and the process that holds the locks, many seconds each.
    from benchmarks.gpt2_steps import checked_steps, profile_of
    from benchmarks.timing import median_seconds

    sequences, length, decode = ROWS[name]
    steps, errors = checked_steps(sequences, length, decode, mode)

    def measure() -> str:
        ours, peer = median_seconds(steps, [()], graphs=True, arithmetic=not decode)
        profiles = [f"\n{profile_of(step)}\n" for step in steps if profile]
        times = f"{ours * 1e6:.0f} | {peer * 1e6:.0f} | {peer / ours:.2f}"
        return "".join([f"| `{name}` | {times} | {errors[0]:.2%} | {errors[1]:.2%} |", *profiles])

    return measure


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--autotune", is_flag=True, help="Give Inductor its slowest and most thorough mode.")
@click.option("--profile", is_flag=True, help="Also list each side's kernels.")
def main(names: tuple[str, ...], autotune: bool, profile: bool) -> None:
    mode = "max-autotune-no-cudagraphs" if autotune else "default"  # the timer captures the graph
    click.echo("| row | tilec, µs | peer, µs | ratio | tilec's error | peer's error |")
    click.echo("| --- | --: | --: | --: | --: | --: |")
    for line in lines_of(functools.partial(prepare, mode=mode, profile=profile), names or tuple(ROWS)):
        click.echo(line)


if __name__ == "__main__":
    main()
