"""The rows of `gradients.py`: a plain forward kernel, and what its forward and backward pass compete with."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

import tilec
from benchmarks import drawn
from benchmarks.attention import library
from benchmarks.case import Data, Function, example, torch_compiled

_TOKENS, _CHANNELS, _LENGTH = 16384, 2048, 4096


@dataclass(frozen=True)
class Step:
    kernel: tilec.Kernel
    arguments: tuple[Tensor, ...]
    plain: Function  # in eager PyTorch
    peer_name: str
    make_peer: Callable[[], Function]
    keywords: Mapping[str, Any] = field(default_factory=dict[str, Any])
    compiles: bool = True  # whether the peer must
    is_plain_a_peer: bool = False  # whether `plain` is worth timing in its place
    backward_alone: bool = False

    def ours(self, *arguments: Tensor) -> Any:
        return self.kernel(*arguments, **self.keywords)


def _beside_inductor(name: str, plain: Function, *arguments: Tensor) -> Step:
    return Step(
        example(name), arguments, plain, "Inductor", lambda: torch_compiled(plain)()[0], is_plain_a_peer=True
    )


def _heads(data: Data, head: int, group: int = 1) -> tuple[Tensor, ...]:
    return tuple(
        data.normal(_TOKENS // _LENGTH, _CHANNELS // head // g, _LENGTH, head) for g in (1, group, group)
    )


def attention(
    data: Data, head: int, causal: bool, group: int, unordered: bool, backward_alone: bool = False
) -> Step:
    def by_hand() -> Function:
        forward, backward = (
            example(f"attention_{way}", "attention_backward") for way in ("forward", "backward")
        )
        return partial(forward.as_torch_op(backward=backward), causal=causal)

    plain, kernel = partial(library, "cuDNN", causal), example("attention").using(unordered=unordered)
    peer = ("cuDNN", lambda: plain) if unordered else ("our hand-written pair", by_hand)
    keywords = {"causal": causal}
    return Step(
        kernel,
        _heads(data, head, group),
        plain,
        *peer,
        keywords,
        compiles=False,
        backward_alone=backward_alone,
    )


def _flex(is_visible: Function, length: int, device: str, **more: Any) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: is_visible(i, j), None, None, length, length, device=device)
    return partial(torch_compiled(flex_attention)()[0], block_mask=mask, **more)


def window(data: Data, cap: float = 50.0) -> Step:
    arguments = _heads(data, 128)
    length = arguments[0].shape[2]

    def is_visible(i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (i - j < length // 4)

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        at, scores = torch.arange(length, device=q.device), capped((q @ k.mT).float() * q.shape[3] ** -0.5)
        return scores.masked_fill(~is_visible(at[:, None], at), -torch.inf).softmax(-1).to(v.dtype) @ v

    def peer() -> Function:
        return _flex(is_visible, length, data.device, score_mod=lambda score, b, h, i, j: capped(score))

    keywords = {"window": length // 4, "cap": cap}
    return Step(example("window_attention"), arguments, plain, "FlexAttention", peer, keywords)


def packed(data: Data) -> Step:
    q, k, v = (data.normal(_TOKENS, _CHANNELS // 128, 128) for _ in range(3))
    cuts = torch.randint(len(q), (7,), generator=torch.Generator().manual_seed(0))
    starts = [0, *sorted(cuts.tolist()), len(q)]

    def heads_first(function: Function, *inputs: Tensor) -> Tensor:
        return function(*(x.transpose(0, 1)[None] for x in inputs[:3]))[0].transpose(0, 1)

    def plain(*inputs: Tensor) -> Tensor:
        parts = ([x[low:high] for x in inputs[:3]] for low, high in itertools.pairwise(starts) if low < high)
        return torch.cat([heads_first(partial(library, "FlashAttention-2", True), *part) for part in parts])

    def peer() -> Function:
        sequence = torch.bucketize(torch.arange(len(q)), torch.tensor(starts), right=True).to(data.device)
        return partial(
            heads_first, _flex(lambda i, j: (i >= j) & (sequence[i] == sequence[j]), len(q), data.device)
        )

    return Step(example("packed_attention"), (q, k, v, data.integers(starts)), plain, "FlexAttention", peer)


def product(data: Data, name: str, m: int, n: int, k: int) -> Step:
    plain, more = {
        "matmul": (lambda x, w: x @ w, []),
        "dense": (lambda x, w, bias: functional.gelu(torch.addmm(bias, x, w)), [(n,)]),
        "gated_matmul": (lambda x, w_gate, w_up: functional.silu(x @ w_gate) * (x @ w_up), [(k, n)]),
    }[name]
    weights = [data.normal(*shape) for shape in [(k, n), *more]]
    return _beside_inductor(
        name, plain, data.normal(m, k), *(w if data.blank else w * k**-0.5 for w in weights)
    )


def row_kernel(data: Data, shape: drawn.RowKernel) -> Step:
    x = data.normal(shape.m, shape.n)
    if shape.kernel == "cross_entropy":
        labels = data.integers(torch.randint(x.shape[1], x.shape[:1]))
        return _beside_inductor(
            shape.kernel,
            lambda x, at: functional.cross_entropy(x.float(), at.long(), reduction="none"),
            x,
            labels,
        )
    plain, count = {
        "softmax": (lambda x: x.softmax(1), 0),
        "rms_norm": (lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6), 1),
        "layer_norm": (lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias), 2),
    }[shape.kernel]
    return _beside_inductor(shape.kernel, plain, x, *(data.normal(shape.n) for _ in range(count)))


def gated_delta(data: Data) -> Step:
    q, k, v = (data.normal(2, 4096, 32, 128) for _ in range(3))
    g, beta = (torch.rand(q.shape[:3], device=data.device) * scale for scale in (-0.1, 1))
    q, k = (x if data.blank else functional.normalize(x, dim=-1) for x in (q, k))

    def plain(*inputs: Tensor) -> Tensor:
        """In chunks, since autograd would keep the state of every token."""
        state, outputs = g.new_zeros(len(q), *q.shape[2:], q.shape[3]), []
        for queries, keys, values, gates, rates in zip(
            *(x.float().transpose(1, 2).split(64, 2) for x in inputs)
        ):
            decay, rates = gates.cumsum(-1)[..., None], rates[..., None]
            between, last = (decay - decay.mT).tril().exp().tril(), decay[:, :, -1:]
            wanted = rates * (values - decay.exp() * keys @ state)
            fresh = torch.linalg.solve_triangular(
                keys @ keys.mT * between * rates, wanted, upper=False, unitriangular=True
            )
            outputs.append(decay.exp() * queries @ state + (queries @ keys.mT * between) @ fresh)
            state = state * last.exp() + keys.mT @ (fresh * (last - decay).exp())
        return torch.cat(outputs, 2).transpose(1, 2) * q.shape[3] ** -0.5

    def peer() -> Function:
        return partial(
            importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule,
            output_final_state=True,
        )

    kernel = tilec.load(Path(__file__).parent / "field" / "gated_delta.tile").gated_delta.using(tuning=False)
    return Step(kernel, (q, k, v, g, beta), plain, "fla-core", peer)


def steps(seed: int, count: int) -> dict[str, Callable[[Data], Step]]:
    """`count` widths are drawn from `seed`."""
    shapes = [*itertools.product((64, 128), (False, True), [1]), (128, True, 4)]
    rows: dict[str, Callable[[Data], Step]] = {}
    for stem, (head, causal, group) in itertools.product(("attention", "unordered", "backward"), shapes):
        if stem != "backward" or (head, group) == (128, 1):
            rows[f"{stem}-{head}{'-causal' * causal}{'-grouped' * (group > 1)}"] = partial(
                attention,
                head=head,
                causal=causal,
                group=group,
                unordered=stem != "attention",
                backward_alone=stem == "backward",
            )
    rows |= {"flex-window": window, "flex-packed": packed}
    for name, (m, n, k) in itertools.product(
        ("matmul", "dense", "gated_matmul"), ((4096, 4096, 4096), (16384, 3072, 768))
    ):
        rows[f"products-{name.replace('_', '-')}-{m}x{n}x{k}"] = partial(product, name=name, m=m, n=n, k=k)
    rows |= {str(shape): partial(row_kernel, shape=shape) for shape in drawn.row_kernels(seed, count)}
    return rows | {"delta": gated_delta}
