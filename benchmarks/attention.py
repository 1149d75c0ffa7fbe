"""The rows of attention. The fixed ones have 16k tokens in all, and heads that add up to 2048 channels."""

from __future__ import annotations

import functools
from functools import partial

import torch
import torch.nn.functional as functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.case import TRITON, Case, Data, Function, Rows, example, triton_kernels
from benchmarks.drawn import Attention
from benchmarks.products import on_sm_80

_TOKENS, _CHANNELS = 16384, 2048
_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def _heads(data: Data, head: int, length: int, count: int) -> list[torch.Tensor]:
    return [data.normal(_TOKENS // length, _CHANNELS // head, length, head) for _ in range(count)]


def teraflop(q: torch.Tensor, causal: bool) -> float:
    return (2 if causal else 4) * q.numel() * q.shape[2] / 1e12


def library(peer_name: str, causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(_BACKENDS[peer_name] if q.is_cuda else SDPBackend.MATH):
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )


def _ages(q: torch.Tensor) -> torch.Tensor:
    """How far each key lies behind each query."""
    positions = torch.arange(q.shape[2], device=q.device, dtype=torch.int32)
    return positions[:, None] - positions[None, :]


def _scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    return q.float() @ k.float().mT * q.shape[-1] ** -0.5


def forward(data: Data, head: int, length: int, causal: bool, peer_name: str = "cuDNN") -> Case:
    return _forward(*_heads(data, head, length, 3), causal, peer_name)


def forward_of(data: Data, shape: Attention) -> Case:
    q, k, v = (data.normal(shape.batch, shape.heads, shape.length, shape.head) for _ in range(3))
    return _forward(q, k, v, shape.causal, "cuDNN")


def _forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, peer_name: str) -> Case:
    peer = partial(library, peer_name, causal)
    return Case(
        example("attention"),
        (q, k, v),
        peer,
        teraflop(q, causal),
        peer_name=peer_name,
        peer=peer,
        keywords={"causal": causal},
        others={TRITON: lambda: triton_kernels().attention_settings(q.shape[-1], causal)},
    )


def from_parts(data: Data, head: int, length: int) -> Case:
    """Causal attention as five small kernels, beside the one that is written as a loop."""
    q, k, v = (x.flatten(0, 1) for x in _heads(data, head, length, 3))

    def on_one_batch(function: Function) -> Function:
        return lambda *qkv: function(*(x[None] for x in qkv))[0]

    return Case(
        example("attention", "fusion/attention"),
        (q, k, v),
        on_one_batch(partial(library, "cuDNN", True)),
        teraflop(q[None], True),
        peer_name="attention.tile",
        peer=on_one_batch(partial(example("attention"), causal=True)),
        keywords={"causal": True},
    )


def windowed(data: Data, cap: float = 50.0) -> Case:
    q, k, v = _heads(data, 128, 16384, 3)
    length = q.shape[2]
    window = length // 4

    def head_by_head(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        hidden, o = (_ages(q) < 0) | (_ages(q) >= window), torch.empty_like(q)
        for h in range(q.shape[1]):
            scores = cap * torch.tanh(_scores(q[:, h], k[:, h]) / cap)
            o[:, h] = scores.masked_fill_(hidden, -torch.inf).softmax(-1) @ v[:, h].float()
        return o

    @functools.cache
    def flex() -> Function:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        mask = create_block_mask(
            lambda b, h, i, j: (i >= j) & (i - j < window), None, None, length, length, device=data.device
        )
        torch.compiler.reset()
        return partial(
            torch.compile(flex_attention, dynamic=False) if q.is_cuda else flex_attention,
            score_mod=lambda score, b, h, i, j: cap * torch.tanh(score / cap),
            block_mask=mask,
        )

    keys_seen = window - window * (window - 1) / (2 * length)  # by the average query
    return Case(
        example("window_attention"),
        (q, k, v),
        head_by_head,
        4 * q.numel() * keys_seen / 1e12,
        peer_name="FlexAttention",
        peer=lambda q, k, v: flex()(q, k, v),
        keywords={"window": window, "cap": cap},
        graphs=False,
    )


def backward(data: Data, head: int, causal: bool) -> Case:
    """The work is counted as five products, as is usual, however many a kernel really does."""
    do, q, k, v, o = _heads(data, head, 4096, 5)
    lse = data.normal(*q.shape[:3], dtype=torch.float32)
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    recorded = functools.cache(lambda: library("cuDNN", causal, *leaves))

    def fill() -> None:
        o.copy_(recorded().detach())
        hidden = (_ages(q) < 0) & causal
        for h in range(q.shape[1]):
            lse[:, h] = _scores(q[:, h], k[:, h]).masked_fill_(hidden, -torch.inf).logsumexp(-1)

    def peer(do: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(recorded(), leaves, do, retain_graph=True)

    return Case(
        example("attention_backward"),
        (do, q, k, v, o, lse),
        peer,
        2.5 * teraflop(q, causal),
        peer_name="cuDNN",
        peer=peer,
        keywords={"causal": causal},
        fill=fill,
        graphs=False,
    )


def decode(data: Data, sequences: int, length: int) -> Case:
    """Pages lie in random order, and lengths fall a little short of `length`, each by another amount."""
    q = data.normal(sequences, 8, 4, 128)
    k, v = (data.normal(sequences * length // 64, 64, 8, 128) for _ in range(2))
    pages = data.integers(torch.randperm(len(k)).view(len(q), -1))
    room = pages.shape[1] * k.shape[1]
    lengths = [room - 37 * b % (room // 8) for b in range(len(q))]

    def one_by_one(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        o = torch.empty_like(q)
        for b, used in enumerate(lengths):
            keys, values = (cache[pages[b].long()].flatten(0, 1)[:used].transpose(0, 1) for cache in (k, v))
            o[b] = _scores(q[b], keys).softmax(-1) @ values.float()
        return o

    moved = 2 * sum(lengths) * k[0, 0].nbytes + 2 * q.nbytes
    arguments = (q, k, v, pages, data.integers(lengths))
    return Case(example("paged_decode"), arguments, one_by_one, moved / 1e9, "GB/s", cold=True)


def latent_decode(data: Data) -> Case:
    """128 heads share each sequence's cache, so the products bound it. The peer stores its scores."""

    def plain(
        q: torch.Tensor, q_rope: torch.Tensor, cache: torch.Tensor, k_rope: torch.Tensor
    ) -> torch.Tensor:
        scale = (q.shape[2] + q_rope.shape[2]) ** -0.5
        scores = torch.baddbmm(q_rope @ k_rope.mT, q, cache.mT, beta=scale, alpha=scale)
        return scores.softmax(-1) @ cache

    arguments = tuple(data.normal(128, rows, width) for rows in (128, 4096) for width in (512, 64))
    q, _, cache, k_rope = arguments
    return Case(
        example("latent_decode"),
        arguments,
        lambda *arguments: plain(*(x.float() for x in arguments)),
        2 * q.shape[1] * (2 * cache.numel() + k_rope.numel()) / 1e12,
        peer_name="cuBLAS and a softmax",
        peer=plain,
    )


def _forward_rows(head: int) -> Rows:
    return {
        f"attention-{head}-{length}k{'-causal' * causal}": partial(
            forward, head=head, length=length * 1024, causal=causal
        )
        for causal in (False, True)
        for length in (1, 4, 16)
    }


HEAD_128, HEAD_64, HEAD_256 = map(_forward_rows, (128, 64, 256))
FROM_PARTS: Rows = {f"parts-causal-{head}": partial(from_parts, head=head, length=4096) for head in (64, 128)}
WINDOW: Rows = {"window-attention": windowed}
BACKWARD: Rows = {
    f"backward-{head}{'-causal' * causal}": partial(backward, head=head, causal=causal)
    for head in (64, 128)
    for causal in (False, True)
}
DECODE: Rows = {
    "decode-64x4k": partial(decode, sequences=64, length=4096),
    "decode-8x32k": partial(decode, sequences=8, length=32768),
}
LATENT_DECODE: Rows = {"latent-decode": latent_decode}
SM_80: Rows = {
    "sm80-attention": lambda data: on_sm_80(forward(data, 128, 4096, False, "FlashAttention-2")),
    "sm80-attention-causal": lambda data: on_sm_80(forward(data, 128, 4096, True, "FlashAttention-2")),
}
