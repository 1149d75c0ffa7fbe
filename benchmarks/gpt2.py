"""Times examples/gpt2 beside `transformers` under Inductor, in bf16, on random weights of GPT-2's shape.

    python -m benchmarks.gpt2 [--mode max-autotune-no-cudagraphs] [--profile] [ROW ...]

Nearly all of its time is Inductor's compiling, so each row has a process. They take turns to be timed.
"""

from __future__ import annotations

import collections
import copy
import multiprocessing
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import click
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.timing import median_seconds
from examples.gpt2.checkpoint import convert
from examples.gpt2.model import Batch, Model

Step = Callable[[], torch.Tensor]  # gives the logits of each sequence's next token
MOST_ERROR = 0.03  # of a sequence's logits, by norm; rounding each layer to bf16 makes about 0.01

# Compiled, `transformers` always builds a mask, which keeps PyTorch from its fastest attention. It builds
# none for an attention that it does not know, and no row needs one: a prompt is causal, and a cache is full.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


@dataclass(frozen=True)
class Row:
    sequences: int
    length: int
    decode: bool  # whether all tokens but the last are in the cache
    peer_attention: str  # the fastest of PyTorch's for this shape


ROWS = {
    "prefill-8x1024": Row(8, 1024, False, "CUDNN_ATTENTION"),
    "decode-1": Row(1, 512, True, "CUDNN_ATTENTION"),
    "decode-32": Row(32, 512, True, "CUDNN_ATTENTION"),
}


def random_model(device: str, **settings: object) -> transformers.GPT2LMHeadModel:
    """In f32. The usual start, with no biases and nearly even attention, would hide mistakes."""
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        weight.normal_(mean=float(is_gain), std=len(weight) ** -0.5 if ".c_" in name else 0.1)
    return model


def our_step(model: Model, tokens: torch.Tensor, decode: bool) -> Step:
    batch = Batch(model, tokens.tolist(), room=0)
    if not decode:
        return lambda: model.prefill(batch)
    model.prefill(batch)
    batch.cache[:, :, :, :, -1] = torch.nan  # the step must work out the last token's for itself
    return lambda: model.decode(batch)


def peer_step(original: transformers.GPT2LMHeadModel, tokens: torch.Tensor, decode: bool) -> Step:
    """Not yet compiled."""
    model = copy.deepcopy(original).to(torch.bfloat16)
    model.config._attn_implementation = "unmasked"
    if not decode:  # it is spared the cache, since views of its projections could serve as one
        return lambda: model(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]
    cache = transformers.StaticCache(model.config, max_cache_len=tokens.shape[1])
    model(tokens[:, :-1], cache, logits_to_keep=1)
    last, position = tokens[:, -1:].clone(), cache.get_seq_length().clone()

    def step() -> torch.Tensor:
        # Each call repeats one position. Inductor removes the copies, and the additions to them.
        for layer in cache.layers:
            layer.cumulative_length = position.clone()
        logits = model(last, cache).logits[:, 0]
        for layer in cache.layers:
            layer.cumulative_length = position
        return logits

    return step


def error_of(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((logits.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def profile_of(step: Step) -> str:
    """Each kernel's time in one replay. Launches that overlap are both counted."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.replay()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return "\n".join(f"{sum(t):8.1f} µs in {len(t):2} of {name[:90]}" for name, t in times.items())


@torch.no_grad()
def measure(name: str, mode: str, profile: bool, ready: threading.Barrier, turn: threading.Lock) -> str:
    row = ROWS[name]
    try:
        original = random_model("cuda")
        tokens = torch.randint(original.config.vocab_size, (row.sequences, row.length), device="cuda")
        expected = original(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]
        model = Model(convert(original.config.to_dict(), original.state_dict()), torch.bfloat16, "gpu")
        peer = torch.compile(
            peer_step(original, tokens, row.decode), mode=mode, fullgraph=True, dynamic=False
        )
        steps = [our_step(model, tokens, row.decode), peer]
        with sdpa_kernel(getattr(SDPBackend, row.peer_attention)):
            errors = [error_of(step(), expected) for step in steps]
    finally:
        ready.wait()
    if not all(error < MOST_ERROR for error in errors):
        raise click.ClickException(f"{name}: our logits and the peer's are off by {errors}")
    with turn, sdpa_kernel(getattr(SDPBackend, row.peer_attention)):
        ours, theirs = median_seconds(steps, [()], graphs=True, arithmetic=not row.decode)
        profiles = [f"\n{profile_of(step)}\n" for step in steps if profile]
    figures = (
        f"{ours * 1e6:.0f} | {theirs * 1e6:.0f} | {theirs / ours:.2f} | {errors[0]:.4f} | {errors[1]:.4f}"
    )
    return "".join([f"| `{name}` | {figures} |", *profiles])


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option("--mode", default="default", type=click.Choice(["default", "max-autotune-no-cudagraphs"]))
@click.option("--profile", is_flag=True, help="Also list each side's kernels.")
def main(names: tuple[str, ...], mode: str, profile: bool) -> None:
    names, context = names or tuple(ROWS), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        ready, turn = manager.Barrier(len(names)), manager.Lock()
        lines = [pool.submit(measure, name, mode, profile, ready, turn) for name in names]
        click.echo("| row | tilec, µs | peer, µs | ratio | tilec's error | peer's error |")
        click.echo("| --- | --: | --: | --: | --: | --: |")
        for line in lines:
            click.echo(line.result())


if __name__ == "__main__":
    main()
