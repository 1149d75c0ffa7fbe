"""GPT-2. The `.tile` kernels do all the work; PyTorch allocates tensors and makes views of them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import tilec
from examples.generation.batch import Batch, Decoder
from examples.gpt2.checkpoint import Checkpoint, Config

_FILES = [tilec.load(Path(__file__).with_name(f"{name}.tile")) for name in ("layers", "attention")]
_FEW_ROWS = 128  # up to here, a product has too few tiles to fill the GPU


class Model(Decoder):
    config: Config

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, backend: str) -> None:
        super().__init__(checkpoint.config, _FILES, dtype, backend)
        # Copied, because a file's tensors may lie at any address.
        self.weights = {
            name: w.to(dtype, copy=True).to(self.device) for name, w in checkpoint.weights.items()
        }

    def cache_shape(self, sequences: int, capacity: int) -> tuple[int, ...]:
        return self.config.layers, 2, sequences, capacity, self.config.width  # keys, then values

    def prefill(self, batch: Batch) -> Tensor:
        x = self.kernels.embed(batch.tokens[:, : batch.longest], *self._embeddings)

        def attend(rows: Tensor, weight: Tensor, bias: Tensor, cache: Tensor) -> Tensor:
            keys, values = cache[:, :, : batch.longest]
            qkv = self.kernels.project(rows.view_as(x), weight, bias, k=keys, v=values)
            return self.kernels.attend_all(*map(self._by_head, qkv))

        rows = self._blocks(x.flatten(0, 1), batch, attend)
        return self._logits(self.kernels.take_last(rows.view_as(x), batch.lengths))

    def decode(self, batch: Batch) -> Tensor:
        x = self.kernels.embed_last(batch.tokens, batch.lengths, *self._embeddings)

        def attend(rows: Tensor, weight: Tensor, bias: Tensor, cache: Tensor) -> Tensor:
            qkv = [part[0] for part in self.kernels.project(rows[None], weight, bias)]
            return self.kernels.attend_last(*map(self._by_head, [*qkv, *cache]), batch.lengths)

        return self._logits(self._blocks(x, batch, attend))

    def _blocks(self, x: Tensor, batch: Batch, attend: Callable[..., Tensor]) -> Tensor:
        """`x` has a row for each token, and sums the residuals. A layer ends with the next norm."""
        norms = [*(f"h.{i}.ln_1" for i in range(self.config.layers)), "ln_f"]
        rows = self.kernels.layer_norm(x, *self._layer(norms[0]), self.config.eps)
        for i, cache in enumerate(batch.cache):
            mixed = attend(rows, *self._layer(f"h.{i}.attn.c_attn"), cache)
            rows = self._add_norm(mixed.view_as(x), f"h.{i}.attn.c_proj", x, f"h.{i}.ln_2")
            hidden = self.kernels.linear_gelu(rows, *self._layer(f"h.{i}.mlp.c_fc"))
            rows = self._add_norm(hidden, f"h.{i}.mlp.c_proj", x, norms[i + 1])
        return rows

    def _add_norm(self, rows: Tensor, linear: str, x: Tensor, norm: str) -> Tensor:
        return self.kernels.linear_add_norm(
            rows, *self._layer(linear), x, *self._layer(norm), self.config.eps, split=len(rows) <= _FEW_ROWS
        )

    def _logits(self, rows: Tensor) -> Tensor:
        return self.kernels.product(rows, self.weights["wte.weight"], y=self.new_logits(len(rows)))

    def _by_head(self, channels: Tensor) -> Tensor:
        return channels.unflatten(-1, (self.config.heads, -1))

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    @property
    def _embeddings(self) -> tuple[Tensor, Tensor]:
        return self.weights["wte.weight"], self.weights["wpe.weight"]
