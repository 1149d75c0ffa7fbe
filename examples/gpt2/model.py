"""GPT-2. The `.tile` kernels do all the work; PyTorch allocates tensors and makes views of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

import tilec
from examples.gpt2.checkpoint import Checkpoint, InputError

_FILES = [
    tilec.load(Path(__file__).with_name(f"{name}.tile")) for name in ("layers", "attention", "sampling")
]
_FEW_ROWS = 128  # up to here, a product has too few tiles to fill the GPU


class Model:
    """The weights and the kernels, for the backend `gpu`, `ref` or `sim`."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, backend: str) -> None:
        if backend == "gpu" and not torch.cuda.is_available():
            raise InputError("PyTorch sees no GPU; the backend `ref` needs none")
        self.config, self.dtype = checkpoint.config, dtype
        self.device = torch.device("cuda" if backend == "gpu" else "cpu")
        # Copied, because a file's tensors may lie at any address.
        self.weights = {
            name: w.to(dtype, copy=True).to(self.device) for name, w in checkpoint.weights.items()
        }
        self.kernels = SimpleNamespace(
            **{name: file[name].using(backend=backend) for file in _FILES for name in file}
        )

    def prefill(self, batch: Batch) -> Tensor:
        """Fills the cache from the prompts, and gives the logits of each one's next token."""
        x = self.kernels.embed(batch.tokens[:, : batch.longest], *self._embeddings)

        def attend(rows: Tensor, weight: Tensor, bias: Tensor, cache: Tensor) -> Tensor:
            keys, values = cache[:, :, : batch.longest]
            qkv = self.kernels.project(rows.view_as(x), weight, bias, k=keys, v=values)
            return self.kernels.attend_all(*map(self._by_head, qkv))

        rows = self._blocks(x.flatten(0, 1), batch, attend)
        return self._logits(self.kernels.take_last(rows.view_as(x), batch.lengths))

    def decode(self, batch: Batch) -> Tensor:
        """The same, for sequences whose last token alone is not yet in the cache."""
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
        # Rows of 50257 would each start at another alignment, which allows only narrow accesses.
        width = self.config.vocabulary
        padded = torch.empty(len(rows), width + -width % 64, dtype=torch.float32, device=self.device)
        return self.kernels.product(rows, self.weights["wte.weight"], y=padded[:, :width])

    def _by_head(self, channels: Tensor) -> Tensor:
        return channels.unflatten(-1, (self.config.heads, -1))

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    @property
    def _embeddings(self) -> tuple[Tensor, Tensor]:
        return self.weights["wte.weight"], self.weights["wpe.weight"]


class Batch:
    """Prompts on the device, with room for more tokens, and their cache.

    Short prompts are padded at the end. No token attends to a later one, so the padding needs no mask.
    """

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]], room: int) -> None:
        config = model.config
        if not prompts or not all(prompts):
            raise InputError("there must be a prompt, and each must have a token")
        if strays := [token for prompt in prompts for token in prompt if not 0 <= token < config.vocabulary]:
            raise InputError(f"the token {strays[0]} is outside the vocabulary of {config.vocabulary}")
        self.longest = max(map(len, prompts))
        capacity = self.longest + room
        if capacity > config.positions:
            raise InputError(
                f"a prompt of {self.longest} tokens and {room} more exceed the model's {config.positions}"
            )
        padded = [[*prompt, *[0] * (capacity - len(prompt))] for prompt in prompts]
        self.tokens = torch.tensor(padded, dtype=torch.int32, device=model.device)
        self.lengths = torch.tensor(list(map(len, prompts)), dtype=torch.int32, device=model.device)
        shape = (config.layers, 2, len(prompts), capacity, config.width)  # keys, then values
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
