"""Continues a batch of prompts, a token at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from examples.generation.batch import Batch, Decoder
from examples.generation.files import InputError

_STEPS_BETWEEN_LOOKS = 16  # to see whether every sequence has ended, the host must wait for the GPU


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # 0 takes the likeliest token
    top_k: int = 0  # 0 allows every token
    seed: int = 0
    top_p: float = 1  # 1 allows every token

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf or self.top_k < 0:
            raise InputError("the temperature and top-k must be finite, and not negative")
        if not 0 < self.top_p <= 1:
            raise InputError("top-p must be above 0, and at most 1")


GREEDY = Sampling()


def generate(
    model: Decoder, prompts: Sequence[Sequence[int]], count: int, sampling: Sampling = GREEDY
) -> list[list[int]]:
    """`count` more tokens for each prompt, or those that come before the end of its text."""
    if count < 1:
        raise InputError(f"cannot generate {count} tokens")
    batch, ends = Batch(model, prompts, room=count), model.config.end_tokens

    def append(logits: torch.Tensor) -> None:
        if sampling.top_k:
            model.kernels.keep_largest(logits, sampling.top_k)
        if sampling.top_p < 1 and sampling.temperature:
            model.kernels.keep_likeliest(logits, sampling.top_p, sampling.temperature)
        model.kernels.append_token(logits, batch.tokens, batch.lengths, sampling.temperature, sampling.seed)

    def step() -> None:
        append(model.decode(batch))

    def continuations(length: int) -> list[list[int]]:
        rows = (row[len(prompt) :][:length] for prompt, row in zip(prompts, batch.tokens.tolist()))
        return [list(itertools.takewhile(lambda token: token not in ends, row)) for row in rows]

    if (logits := model.prefill(batch)).isnan().any():  # sampling would hide that
        raise InputError(f"the logits are NaN: a weight is, or an activation overflows {model.dtype}")
    append(logits)
    made = 1
    while made < count:
        if made == 2 and model.device.type == "cuda":  # the first step has loaded the kernels
            step = _captured(step)
        step()
        made += 1
        if made % _STEPS_BETWEEN_LOOKS == 0 and all(len(tokens) < made for tokens in continuations(made)):
            break
    return continuations(made)


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
