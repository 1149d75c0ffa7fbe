"""Times a decode step of examples/llama, in a CUDA graph, with 1,024 tokens in each sequence's cache.

    python -m benchmarks.llama

The floor is the time to read the weights and the cache once, at the rate of a large GEMV.
The peer of the 1B rows is `transformers` under Inductor, and that of 4-bit weights is our own bf16.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import click

from benchmarks.side_by_side import lines_of

# The model, its sequences, and its peer.
ROWS = {"1b-1": ("1b", 1, "inductor"), "1b-32": ("1b", 32, "inductor"), "8b-1": ("8b", 1, "int4")}
LENGTH = 1024


def prepare(name: str, inductor: bool, profile: bool) -> Callable[[], str]:
    # Imported here, to spare the parent, and the process that holds the locks, many seconds each.
    from benchmarks.gpt2_steps import profile_of
    from benchmarks.llama_steps import checked_steps, reading_rate
    from benchmarks.timing import median_seconds

    size, sequences, other = ROWS[name]
    steps = checked_steps(size, sequences, LENGTH, other if inductor or other != "inductor" else None)

    def measure() -> str:
        rate, lines = reading_rate(), []
        times = median_seconds([step.run for step in steps], [()], graphs=True, arithmetic=False)
        for step, seconds in zip(steps, times):
            shares = f"{step.bytes / rate / seconds:.2f} | {times[0] / seconds:.2f} | {step.error:.2%}"
            lines.append(f"| `{name}` | {step.name} | {seconds * 1e6:.0f} | {shares} |")
        return "\n".join(lines + [f"\n{profile_of(step.run)}\n" for step in steps if profile])

    return measure


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--inductor/--no-inductor", default=True, help="It takes minutes to compile.")
@click.option("--profile", is_flag=True, help="Also list each side's kernels.")
def main(names: tuple[str, ...], inductor: bool, profile: bool) -> None:
    click.echo("| row | by | µs | floor ÷ time | speed over tilec's bf16 | error |")
    click.echo("| --- | --- | --: | --: | --: | --: |")
    for line in lines_of(
        functools.partial(prepare, inductor=inductor, profile=profile), names or tuple(ROWS)
    ):
        click.echo(line)


if __name__ == "__main__":
    main()
