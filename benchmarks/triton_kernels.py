"""The same work in plain Triton: pointer loads, as its tutorials teach, at a few settings each.

Each `*_settings` gives functions that take a row's arguments. The first is the setting to try first.
"""
# ruff: noqa: ANN001, ANN202
# Triton reads the annotations of a kernel, so they cannot be Python's types.

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks.case import Function


def _launch(kernel: Any, grid: tuple[int, ...], compile_only: bool, *arguments: Any, **setting: Any) -> None:
    if compile_only:
        triton.jit(kernel.fn).warmup(*arguments, grid=grid, **setting)  # a new function remembers nothing
    else:
        kernel[grid](*arguments, **setting)


@triton.jit
def _matmul(a, b, c, M, N, K, a_m, a_k, b_k, b_n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    # Tiles go down bands of 8, so that blocks which run together share operands in L2.
    band_tiles = 8 * tl.cdiv(N, COLUMNS)
    top, place = tl.program_id(0) // band_tiles * 8, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(M, ROWS) - top, 8)
    m = (top + place % height) * ROWS + tl.arange(0, ROWS)[:, None]
    n = place // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = tl.arange(0, 64)
    left, right = a + m * a_m + k[None, :] * a_k, b + k[:, None] * b_k + n * b_n
    acc = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, K, 64):
        x = tl.load(left, (m < M) & (k[None, :] < K - done), 0.0)
        y = tl.load(right, (k[:, None] < K - done) & (n < N), 0.0)
        acc = tl.dot(x, y, acc)
        left += 64 * a_k
        right += 64 * b_k
    tl.store(c + m * N + n, acc, (m < M) & (n < N))


def matmul_settings(rows: int) -> list[Function]:
    def matmul(a: torch.Tensor, b: torch.Tensor, compile_only: bool = False, **setting: int) -> torch.Tensor:
        (m, k), n = a.shape, b.shape[1]
        c = a.new_empty(m, n)
        grid = (triton.cdiv(m, setting["ROWS"]) * triton.cdiv(n, setting["COLUMNS"]),)
        _launch(_matmul, grid, compile_only, a, b, c, m, n, k, *a.stride(), *b.stride(), **setting)
        return c

    if rows <= 16:
        settings = [(16, 64, 4, 6), (16, 32, 2, 6), (16, 128, 4, 5)]
    elif rows <= 1024:
        settings = [(64, 128, 4, 5), (64, 64, 4, 6), (128, 128, 8, 4)]
    else:
        settings = [(128, 256, 8, 3), (128, 256, 8, 4), (128, 128, 8, 4)]
    return [partial(matmul, ROWS=m, COLUMNS=n, num_warps=w, num_stages=s) for m, n, w, s in settings]


@triton.jit
def _absorb(
    top,
    total,
    acc,
    queries,
    k,
    v,
    m,
    start,
    stop,
    scale,
    KEYS: tl.constexpr,
    D: tl.constexpr,
    MASK: tl.constexpr,
):
    for first in range(start, stop, KEYS):
        n = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        at = n[:, None] * D + tl.arange(0, D)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at)))
        if MASK:
            scores = tl.where(m[:, None] >= n[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        p = tl.exp2(scores * scale - new_top[:, None])
        keep = tl.exp2(top - new_top)
        total = total * keep + tl.sum(p, 1)
        acc = tl.dot(p.to(queries.dtype), tl.load(v + at), acc * keep[:, None])
        top = new_top
    return top, total, acc


@triton.jit
def _attention(
    q, k, v, o, S, scale, ROWS: tl.constexpr, KEYS: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr
):
    """S must be a multiple of ROWS, and ROWS of KEYS."""
    head = tl.program_id(1) * S * D
    first = tl.program_id(0) * ROWS
    m = first + tl.arange(0, ROWS)
    at = head + m[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + at)
    top = tl.full((ROWS,), -1e30, tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, D), tl.float32)
    k, v = k + head, v + head
    if CAUSAL:
        top, total, acc = _absorb(top, total, acc, queries, k, v, m, 0, first, scale, KEYS, D, False)
        top, total, acc = _absorb(
            top, total, acc, queries, k, v, m, first, first + ROWS, scale, KEYS, D, True
        )
    else:
        top, total, acc = _absorb(top, total, acc, queries, k, v, m, 0, S, scale, KEYS, D, False)
    tl.store(o + at, acc / total[:, None])


def attention_settings(head: int, causal: bool) -> list[Function]:
    def attention(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, compile_only: bool = False, **setting: int
    ) -> torch.Tensor:
        o, length = torch.empty_like(q), q.shape[2]
        grid = (length // setting["ROWS"], q.shape[0] * q.shape[1])
        scale = 1.4426950408889634 * head**-0.5  # for powers of 2
        _launch(_attention, grid, compile_only, q, k, v, o, length, scale, D=head, CAUSAL=causal, **setting)
        return o

    stages = 2 if head > 128 else 3
    settings = [(128, 64 if head > 128 else 128, 8), (128, 32 if head > 128 else 64, 8), (64, 64, 4)]
    return [partial(attention, ROWS=m, KEYS=n, num_warps=w, num_stages=stages) for m, n, w in settings]


# A program takes one row. If it fits in WIDTH it is read once; if not, once for each sweep.
@triton.jit
def _part(row, first, N, fill: tl.constexpr, WIDTH: tl.constexpr):
    n = first + tl.arange(0, WIDTH)
    return tl.load(row + n, n < N, fill).to(tl.float32)


@triton.jit
def _put(row, first, N, values, WIDTH: tl.constexpr):
    n = first + tl.arange(0, WIDTH)
    tl.store(row + n, values, n < N)


@triton.jit
def _log_sum_exp(row, N, WIDTH: tl.constexpr):
    values = _part(row, 0, N, float("-inf"), WIDTH)
    top = tl.max(values, 0)
    total = tl.sum(tl.exp(values - top), 0)
    for first in range(WIDTH, N, WIDTH):
        values = _part(row, first, N, float("-inf"), WIDTH)
        new_top = tl.maximum(top, tl.max(values, 0))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top), 0)
        top = new_top
    return top + tl.log(total)


@triton.jit
def _softmax(x, y, N, WIDTH: tl.constexpr, FITS: tl.constexpr):
    x, y = x + tl.program_id(0) * N, y + tl.program_id(0) * N
    if FITS:
        values = _part(x, 0, N, float("-inf"), WIDTH)
        powers = tl.exp(values - tl.max(values, 0))
        _put(y, 0, N, powers / tl.sum(powers, 0), WIDTH)
    else:
        lse = _log_sum_exp(x, N, WIDTH)
        for first in range(0, N, WIDTH):
            _put(y, first, N, tl.exp(_part(x, first, N, 0.0, WIDTH) - lse), WIDTH)


@triton.jit
def _norm(x, weight, bias, y, N, eps, CENTRE: tl.constexpr, WIDTH: tl.constexpr, FITS: tl.constexpr):
    """Layer norm with CENTRE, RMS norm without."""
    x, y = x + tl.program_id(0) * N, y + tl.program_id(0) * N
    values = _part(x, 0, N, 0.0, WIDTH)
    sums, squares = values, values * values
    if not FITS:
        for first in range(WIDTH, N, WIDTH):
            more = _part(x, first, N, 0.0, WIDTH)
            sums += more
            squares += more * more
    mean = tl.sum(sums, 0) / N if CENTRE else 0.0
    scale = tl.rsqrt(tl.sum(squares, 0) / N - mean * mean + eps)
    for first in range(0, WIDTH if FITS else N, WIDTH):
        part = values if FITS else _part(x, first, N, 0.0, WIDTH)
        result = (part - mean) * scale * _part(weight, first, N, 0.0, WIDTH)
        if CENTRE:
            result += _part(bias, first, N, 0.0, WIDTH)
        _put(y, first, N, result, WIDTH)


@triton.jit
def _cross_entropy(logits, labels, loss, lse, N, WIDTH: tl.constexpr, FITS: tl.constexpr):
    m = tl.program_id(0)
    normalizer = _log_sum_exp(logits + m * N, N, WIDTH)
    tl.store(lse + m, normalizer)
    tl.store(loss + m, normalizer - tl.load(logits + m * N + tl.load(labels + m)).to(tl.float32))


def row_settings(name: str, columns: int) -> list[Function]:
    def by_rows(x: torch.Tensor, *rest: torch.Tensor, **setting: int) -> Any:
        grid = (len(x),)
        if name == "cross_entropy":
            loss, lse = (x.new_empty(grid, dtype=torch.float32) for _ in range(2))
            _cross_entropy[grid](x, *rest, loss, lse, columns, **setting)
            return loss, lse
        y = torch.empty_like(x)
        if name == "softmax":
            _softmax[grid](x, y, columns, **setting)
        else:
            centre = name == "layer_norm"
            _norm[grid](x, rest[0], rest[-1], y, columns, 1e-5 if centre else 1e-6, centre, **setting)
        return y

    whole = triton.next_power_of_2(columns)
    if whole <= 4096:
        settings = [(whole, 4), (whole, 2 if whole <= 1024 else 8)]
    else:
        settings = [(min(whole, 32768), 32), (8192, 16)]
    return [partial(by_rows, WIDTH=width, FITS=columns <= width, num_warps=w) for width, w in settings]
