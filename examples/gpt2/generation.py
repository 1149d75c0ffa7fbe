"""Continues a batch of prompts, a token at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from examples.gpt2.checkpoint import InputError
from examples.gpt2.model import Batch, Model

_STEPS_BETWEEN_LOOKS = 16  # to see whether every sequence has ended, the host must wait for the GPU


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # 0 takes the likeliest token
    top_k: int = 0  # 0 allows every token
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf or self.top_k < 0:
            raise InputError("the temperature and top-k must be finite, and not negative")


GREEDY = Sampling()


def generate(
    model: Model, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling = GREEDY
) -> list[list[int]]:
    """`count` more tokens for each prompt, or those that come before the end of its text."""
    if count < 1:
        raise InputError(f"cannot generate {count} tokens")
    batch, end = Batch(model, prompts, room=count), model.config.end_token

    def append(logits: torch.Tensor) -> None:
        if sampling.top_k:
            model.kernels.keep_largest(logits, sampling.top_k)
        model.kernels.append_token(logits, batch.tokens, batch.lengths, sampling.temperature, sampling.seed)

    def step() -> None:
        append(model.decode(batch))

    def continuations(length: int) -> list[list[int]]:
        return [row[len(prompt) :][:length] for prompt, row in zip(prompts, batch.tokens.tolist())]

    append(model.prefill(batch))
    made = 1
    while made < count:
        if made == 2 and model.device.type == "cuda":  # the first step has loaded the kernels
            step = _captured(step)
        step()
        made += 1
        if made % _STEPS_BETWEEN_LOOKS == 0 and all(end in tokens for tokens in continuations(made)):
            break
    return [tokens[: tokens.index(end)] if end in tokens else tokens for tokens in continuations(made)]


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
