"""The rows of `users.tile`. Each peer gets its operands in the form that it likes, made beforehand."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as functional

import tilec
from benchmarks.attention import library, teraflop
from benchmarks.case import Case, Data, Rows
from benchmarks.narrow import fp8


def _kernel(name: str) -> tilec.Kernel:
    return tilec.load(Path(__file__).with_suffix(".tile"))[name].using(tuning=False)


def two_scores(data: Data) -> Case:
    q, q_rope, k, v = (data.normal(1, 4096, 64, head) for head in (128, 64, 128, 128))
    k_rope = data.normal(1, 4096, 64)
    joined: list[torch.Tensor] = []

    def join() -> None:
        keys = torch.cat([k, k_rope[:, :, None].expand_as(q_rope)], -1)
        joined[:] = (x.transpose(1, 2) for x in (torch.cat([q, q_rope], -1), keys, v))

    def peer(*_: torch.Tensor) -> torch.Tensor:
        return library("cuDNN", True, *joined).transpose(1, 2)

    work = (q.numel() + q_rope.numel() + v.numel()) * q.shape[1] / 1e12
    arguments = (q, q_rope, k, k_rope, v)
    return Case(_kernel("two_scores"), arguments, peer, work, peer_name="cuDNN", peer=peer, fill=join)


def fp8_keys_and_values(data: Data, causal: bool) -> Case:
    q = data.normal(4, 16, 4096, 128)
    k, v = fp8(data, *q.shape), fp8(data, *q.shape)
    widened: list[torch.Tensor] = []

    def widen() -> None:
        widened[:] = k.to(q.dtype), v.to(q.dtype)

    def peer(q: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        return library("cuDNN", causal, q, *widened)

    return Case(
        _kernel("fp8_keys_and_values"),
        (q, k, v),
        peer,
        teraflop(q, causal),
        peer_name="cuDNN on bf16",
        peer=peer,
        keywords={"causal": causal},
        fill=widen,
    )


def dense_short(data: Data) -> Case:
    """The peer's GELU is the cheaper form, with tanh."""
    x, w, bias = data.normal(25216, 768), data.normal(3072, 768), data.normal(3072)
    return Case(
        _kernel("dense_short"),
        (x, w, bias),
        lambda x, w, bias: functional.gelu(torch.addmm(bias.float(), x.float(), w.float().T)),
        2 * x.numel() * len(w) / 1e12,
        peer_name="cuBLAS, fused",
        peer=lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True),
    )


TWO_SCORES: Rows = {"user-two-scores": two_scores}
FP8_KEYS_AND_VALUES: Rows = {
    f"user-fp8-attention{'-causal' * causal}": partial(fp8_keys_and_values, causal=causal)
    for causal in (False, True)
}
DENSE_SHORT: Rows = {"user-dense-short": dense_short}
