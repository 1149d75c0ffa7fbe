"""GPT-2. The `.tile` kernels do all the work; PyTorch allocates tensors and makes views of them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch

import tilec
from examples.gpt2.checkpoint import Checkpoint, InputError

FILES = [tilec.load(Path(__file__).with_name(f"{name}.tile")) for name in ("layers", "attention", "sampling")]


class Model:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, backend: str) -> None:
        self.config, self.dtype = checkpoint.config, dtype
        self.device = torch.device("cuda" if backend == "gpu" else "cpu")
        self.weights = {
            name: w.to(dtype, copy=True).to(self.device) for name, w in checkpoint.weights.items()
        }
        self.kernels = SimpleNamespace(
            **{name: file[name].using(backend=backend) for file in FILES for name in file}
        )

    def prefill(self, batch: Batch) -> torch.Tensor:
        """Fills the cache from the prompts, and gives the logits of each one's next token."""
        x = self.kernels.embed(batch.tokens[:, : batch.longest], *self._embeddings)
        self._run_blocks(x, batch, whole=True)
        return self._logits(self.kernels.take_last(x, batch.lengths))

    def decode(self, batch: Batch) -> torch.Tensor:
        """The same for sequences whose last token alone is not in the cache."""
        x = self.kernels.embed_last(batch.tokens, batch.lengths, *self._embeddings)
        self._run_blocks(x[:, None], batch, whole=False)
        return self._logits(x)

    def _run_blocks(self, x: torch.Tensor, batch: Batch, whole: bool) -> None:
        """Updates x, which is [sequences, tokens, channels]."""
        kernels, rows = self.kernels, x.view(-1, self.config.width)
        for i, (keys, values) in enumerate(batch.cache):
            qkv = kernels.linear(self._norm(rows, f"h.{i}.ln_1"), *self._layer(f"h.{i}.attn.c_attn"))
            q, k, v = qkv.view(*x.shape[:2], 3, self.config.heads, -1).unbind(2)
            if whole:
                mixed = kernels.attend_all(q, k, v, keys, values)
            else:
                mixed = kernels.attend_last(q, k, v, keys, values, batch.lengths)
            kernels.linear_add(mixed.view_as(rows), *self._layer(f"h.{i}.attn.c_proj"), rows)
            hidden = kernels.linear_gelu(self._norm(rows, f"h.{i}.ln_2"), *self._layer(f"h.{i}.mlp.c_fc"))
            kernels.linear_add(hidden, *self._layer(f"h.{i}.mlp.c_proj"), rows)

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        # Rows of 50257 would each start at another alignment, which allows only narrow accesses.
        vocabulary = self.config.vocabulary
        padded = torch.empty(len(x), vocabulary + -vocabulary % 64, dtype=torch.float32, device=self.device)
        return self.kernels.product(
            self._norm(x, "ln_f"), self.weights["wte.weight"], y=padded[:, :vocabulary]
        )

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return self.kernels.layer_norm(x, *self._layer(name), self.config.eps)

    def _layer(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    @property
    def _embeddings(self) -> tuple[torch.Tensor, torch.Tensor]:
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
        shape = (config.layers, 2, len(prompts), config.heads, capacity, config.width // config.heads)
        self.cache = torch.empty(shape, dtype=model.dtype, device=model.device)
