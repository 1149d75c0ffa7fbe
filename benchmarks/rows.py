"""What is measured: each row is one of our example kernels beside the library that people use for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilec

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_ATTENTION_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


@dataclass(frozen=True)
class Data:
    """Makes a row's inputs. The tests shrink them, to check the rows themselves on a CPU."""

    device: str = "cuda"
    longest: int | None = None

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        lengths = [min(length, self.longest or length) for length in shape]
        return torch.randn(lengths, dtype=dtype, device=self.device)


@dataclass(frozen=True)
class Case:
    kernel: tilec.Kernel
    arguments: tuple[torch.Tensor, ...]
    keywords: dict[str, bool]
    expected: Callable[[], torch.Tensor]
    peer_name: str
    peer: Callable[[], object]
    work: float  # of one call, in the unit's numerator
    unit: str

    def ours(self) -> torch.Tensor:
        return self.kernel(*self.arguments, **self.keywords)


@functools.cache
def example(name: str) -> tilec.Kernel:
    return tilec.load(EXAMPLES / f"{name}.tile")[name]


def _product(
    name: str,
    arguments: tuple[torch.Tensor, ...],
    a: torch.Tensor,
    b: torch.Tensor,
    finish: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Case:
    """The peer does only `a @ b`, so that a fused epilogue is shown to cost nothing, and wins nothing."""
    return Case(
        example(name),
        arguments,
        {},
        expected=lambda: finish((a @ b).float()) if finish else a @ b,
        peer_name="cuBLAS, no epilogue" if finish else "cuBLAS",
        peer=lambda: a @ b,
        work=2 * a.numel() * b.shape[-1] / 1e12,
        unit="TFLOP/s",
    )


def on_sm_80(case: Case) -> Case:
    return dataclasses.replace(case, kernel=case.kernel.using(target="sm_80"))


def matmul(data: Data, size: int, transposed: bool = False) -> Case:
    a, b = data.normal(size, size), data.normal(size, size)
    b = b.T if transposed else b
    return _product("matmul", (a, b), a, b)


def batched_matmul(data: Data) -> Case:
    a, b = data.normal(8, 2048, 2048), data.normal(8, 2048, 2048)
    return _product("batched_matmul", (a, b), a, b)


def dense(data: Data) -> Case:
    x, w, bias = data.normal(4096, 4096), data.normal(4096, 4096), data.normal(4096)
    return _product("dense", (x, w, bias), x, w, lambda h: functional.gelu(h + bias))


def gated_matmul(data: Data) -> Case:
    x, w_gate, w_up = (data.normal(4096, 4096) for _ in range(3))

    def finish(both: torch.Tensor) -> torch.Tensor:
        gate, up = both.chunk(2, dim=1)
        return functional.silu(gate) * up

    return _product("gated_matmul", (x, w_gate, w_up), x, torch.cat([w_gate, w_up], dim=1), finish)


def attention(data: Data, causal: bool, peer_name: str = "cuDNN") -> Case:
    q, k, v = (data.normal(4, 16, 4096, 128) for _ in range(3))

    def peer() -> torch.Tensor:
        with sdpa_kernel(_ATTENTION_PEERS[peer_name] if q.is_cuda else SDPBackend.MATH):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    work = (2 if causal else 4) * q.numel() * k.shape[2] / 1e12
    return Case(example("attention"), (q, k, v), {"causal": causal}, peer, peer_name, peer, work, "TFLOP/s")


def softmax(data: Data, dtype: torch.dtype) -> Case:
    x = data.normal(32768, 4096, dtype=dtype)
    copy = torch.empty_like(x)
    return Case(
        example("softmax"),
        (x,),
        {},
        expected=lambda: torch.softmax(x.float(), dim=1),
        peer_name="a copy",
        peer=lambda: copy.copy_(x),
        work=2 * x.nbytes / 1e9,
        unit="GB/s",
    )


ROWS: dict[str, Callable[[Data], Case]] = {
    "matmul-4096": functools.partial(matmul, size=4096),
    "matmul-8192": functools.partial(matmul, size=8192),
    "matmul-transposed": functools.partial(matmul, size=4096, transposed=True),
    "batched-matmul": batched_matmul,
    "dense": dense,
    "gated-matmul": gated_matmul,
    "attention": functools.partial(attention, causal=False),
    "attention-causal": functools.partial(attention, causal=True),
    "softmax-bf16": functools.partial(softmax, dtype=torch.bfloat16),
    "softmax-f32": functools.partial(softmax, dtype=torch.float32),
    "sm80-matmul": lambda data: on_sm_80(matmul(data, 4096)),
    "sm80-attention": lambda data: on_sm_80(attention(data, False, "FlashAttention-2")),
    "sm80-attention-causal": lambda data: on_sm_80(attention(data, True, "FlashAttention-2")),
}


def wrong_elements(case: Case) -> str | None:
    """As `tilec.comparing` judges, but on the device: the host would take minutes for these sizes."""
    ours = case.ours()
    got, expected = ours.float(), case.expected().float()
    if got.shape != expected.shape:
        return f"the shape is {list(got.shape)}, not {list(expected.shape)}"
    rows = expected.square().mean(dim=-1, keepdim=True)
    typical = torch.maximum(rows, rows.mean()).sqrt()
    noise = torch.finfo(ours.dtype).eps * (512 if ours.dtype == torch.float32 else 4)
    wrong = ~((got - expected).abs() <= noise * (expected.abs() + typical))  # NaN is wrong too
    if not wrong.any():
        return None
    first = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {list(first)}, "
        f"is {float(got[first]):.6g} for {float(expected[first]):.6g}"
    )
