"""FlashAttention and its gradients: an online softmax over tiles of keys, so no score reaches memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilec.torch_backend.elements import TYPE_NAMES, literal
from tilec.torch_backend.operations import View
from tilec.torch_backend.stages.mask_reach import QUERY_TILE
from tilec.torch_backend.stages.standalone import Standalone, indexed
from tilec.torch_backend.writer import Index, Writer

_LEAST_SCALE = torch.finfo(torch.float32).tiny
_LEAST = literal(torch.finfo(torch.float32).min, torch.float32)


class Settings(NamedTuple):
    causal: bool
    scale: float
    uses_tf32: bool


class _Text:
    """The pieces that all three stages are written with. Queries are the range `m`, and keys `n`."""

    def __init__(
        self, writer: Writer, settings: Settings, q: View, k: View, v: View, mask: View | None
    ) -> None:
        self._writer, self._settings, self._mask = writer, settings, mask
        self.batches, self.heads, self.queries, self.width = map(writer.size, q.shape)
        self.groups, self.keys, self.value_width = map(writer.size, v.shape[1:])
        self.scale = literal(settings.scale, torch.float32)
        self.is_grouped = self.heads != self.groups
        self.group = "g" if self.is_grouped else "h"
        self.narrowed = f".to({'tf32' if settings.uses_tf32 else TYPE_NAMES[q.buffer.dtype]})"
        self.q = self.operand(q, "b h m :", "q")
        self.k, self.v = (self.operand(x, f"b {self.group} n :", role) for x, role in ((k, "k"), (v, "v")))

    def load(self, view: View, indices: str, role: str) -> str:
        return self._writer.load(*indexed(view, indices, indices), role)

    def operand(self, view: View, indices: str, role: str) -> str:
        return self.load(view, indices, role) + ".to(tf32)" * self._settings.uses_tf32

    def store(self, view: View, indices: str, role: str, value: str) -> str:
        return self._writer.store(*indexed(view, indices, indices), role, value)

    def tiles(self, length: str, bounds: str = "") -> str:
        """Every loop must round a score alike, and a product with a side of 1 sums in its layout's order."""
        is_lone = length == "1" and self.narrowed == ".to(f32)"
        return f"tiles({bounds or length}{', size=2' * is_lone})"

    def queries_grid(self, size: int | None = None) -> list[str]:
        queries = f"tiles({self.queries}, size={size})" if size else self.tiles(self.queries)
        grid = f"grid b in range({self.batches}), h in range({self.heads}), m in {queries}:"
        return [grid, *[f"    g = h // ({self.heads} // {self.groups})"] * self.is_grouped]

    def keys_grid(self) -> str:
        heads = f"{self.group} in range({self.groups})"
        return f"grid b in range({self.batches}), {heads}, n in {self.tiles(self.keys)}:"

    @property
    def visible_keys(self) -> str:
        if not self._settings.causal:
            return self.keys
        return "m.stop" if self.keys == self.queries else f"minimum(m.stop, {self.keys})"

    def scores(self, keys_are_rows: bool = False, scaled: bool = True) -> str:
        product = f"{self.k} @ {self.q}.T" if keys_are_rows else f"{self.q} @ {self.k}.T"
        return f"s = {product} * {self.scale}" if scaled else f"s = {product}"

    def masking(self, keys_are_rows: bool = False) -> list[str]:
        as_queries, as_keys = ("[None, :]", "[:, None]") if keys_are_rows else ("[:, None]", "[None, :]")
        if self._settings.causal:
            return [f"s = where(m.index{as_queries} >= n.index{as_keys}, s, -inf)"]
        if self._mask is None:
            return []
        view, indices = indexed(self._mask, "b h m n")
        mask = self._writer.load(view, indices, "mask")
        has_queries, has_keys = (Index(name) in indices for name in "mn")
        mask += (
            ".T" * keys_are_rows
            if has_queries and has_keys
            else as_queries * has_queries + as_keys * has_keys
        )
        if view.buffer.dtype == torch.bool:
            return [f"s = where({mask}, s, -inf)"]
        # All three loops must round a score alike, so no unscaled product may start its sum from the mask.
        return [f"s = maximum(s, {_LEAST}) + {mask}" if self.scale == "1.0" else f"s = s + {mask}"]


def _indented(levels: int, *lines: str) -> list[str]:
    return [f"{'    ' * levels}{line}" for line in lines]


@dataclass(eq=False)
class Attention(Standalone):
    """Reads q, k and v, then any mask with the two results of its `MaskReach`."""

    settings: Settings

    def write(self, writer: Writer) -> list[str]:
        (q, k, v, *masks), (result, top, share) = self.reads, self.results
        text = _Text(writer, self.settings, q, k, v, masks[0] if masks else None)
        grid, keys, masking = text.queries_grid(), text.visible_keys, text.masking()
        factor = ""
        if masks:
            clear, reach = (
                writer.load(*indexed(view, "b h m.number"), role)
                for view, role in zip(masks[1:], ("clear", "reach"))
            )
            grid = text.queries_grid(QUERY_TILE)
            keys = f"minimum(cdiv({reach}, {QUERY_TILE}) * {QUERY_TILE}, {text.keys})"
            masking = [f"if n.stop > {clear}:", *_indented(1, *masking)]
            if masks[0].buffer.dtype == torch.bool and self.settings.scale >= _LEAST_SCALE:
                factor = f" * {text.scale}"  # after the `if`, it can fuse with the exponential
        return [
            *grid,
            f"    top = full([m], {_LEAST}, f32)",  # finite, so that no row takes -inf from -inf
            "    total = zeros([m], f32)",
            f"    acc = zeros([m, {text.value_width}], f32)",
            f"    for n in {text.tiles(text.keys, keys)}:",
            *_indented(2, text.scores(scaled=not factor), *masking),
            f"        new_top = maximum(top, max(s, axis=1){factor})",
            f"        p = exp(s{factor} - new_top[:, None])",
            "        keep = exp(top - new_top)",
            "        total = total * keep + sum(p, axis=1)",
            f"        acc = acc * keep[:, None] + p{text.narrowed} @ {text.v}",
            "        top = new_top",
            "    " + text.store(result.whole, "b h m :", "o", "acc / where(total == 0, 1, total)[:, None]"),
            "    " + text.store(top.whole, "b h m", "tops", "top"),
            "    " + text.store(share.whole, "b h m", "shares", "where(total == 0, 0, 1 / total)"),
        ]


@dataclass(eq=False)
class AttentionBackward(Standalone):
    """Reads q, k, v, the gradient, each row's top, share and `sum(gradient * result)`, and any mask.

    Two grids each work the probabilities out again, so that neither needs atomics.
    """

    settings: Settings

    def write(self, writer: Writer) -> list[str]:
        (q, k, v, gradient, top, share, delta, *mask), (dq, dk, dv) = self.reads, self.results
        text = _Text(writer, self.settings, q, k, v, mask[0] if mask else None)
        do = text.operand(gradient, "b h m :", "do")
        top, share = text.load(top, "b h m", "tops"), text.load(share, "b h m", "shares")
        delta = text.load(delta, "b h m", "delta")
        over_queries = [
            f"for m in {text.tiles(text.queries, 'n.start, ' * self.settings.causal + text.queries)}:",
            *_indented(1, text.scores(keys_are_rows=True), *text.masking(keys_are_rows=True)),
            f"    p = exp(s - {top}[None, :]) * {share}[None, :]",
            f"    ds = p * ({text.v} @ {do}.T - {delta}[None, :])",
            f"    v_acc += p{text.narrowed} @ {do}",
            f"    k_acc += ds{text.narrowed} @ {text.q}",
        ]
        if text.is_grouped:
            count = f"({text.heads} // {text.groups})"
            over_queries = [f"for h in range(g * {count}, (g + 1) * {count}):", *_indented(1, *over_queries)]
        return [
            *text.queries_grid(),
            f"    acc = zeros([m, {text.width}], f32)",
            f"    top, share = {top}[:, None], {share}[:, None]",
            f"    offset = {delta}[:, None] * share",
            f"    for n in {text.tiles(text.keys, text.visible_keys)}:",
            *_indented(2, text.scores(), *text.masking()),
            f"        ds = exp(s - top) * ({do} @ {text.v}.T * share - offset)",
            f"        acc += ds{text.narrowed} @ {text.k}",
            "    " + text.store(dq.whole, "b h m :", "dq", f"acc * {text.scale}"),
            text.keys_grid(),
            f"    k_acc = zeros([n, {text.width}], f32)",
            f"    v_acc = zeros([n, {text.value_width}], f32)",
            *_indented(1, *over_queries),
            "    " + text.store(dk.whole, f"b {text.group} n :", "dk", f"k_acc * {text.scale}"),
            "    " + text.store(dv.whole, f"b {text.group} n :", "dv", "v_acc"),
        ]
