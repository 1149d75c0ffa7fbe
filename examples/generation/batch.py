"""What the generation loop needs of a model, and the sequences that it works on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor

import tilec
from examples.generation.files import InputError

_SAMPLING = tilec.load(Path(__file__).with_name("sampling.tile"))


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    positions: int
    end_tokens: tuple[int, ...]


class Decoder(ABC):
    """A language model's weights and kernels, for the backend `gpu`, `ref` or `sim`."""

    def __init__(
        self, config: Limits, files: Sequence[tilec.Kernels], dtype: torch.dtype, backend: str
    ) -> None:
        if backend == "gpu" and not torch.cuda.is_available():
            raise InputError("PyTorch sees no GPU; the backend `ref` needs none")
        self.config, self.dtype = config, dtype
        self.device = torch.device("cuda" if backend == "gpu" else "cpu")
        self.kernels = SimpleNamespace(
            **{name: file[name].using(backend=backend) for file in (*files, _SAMPLING) for name in file}
        )

    @abstractmethod
    def cache_shape(self, sequences: int, capacity: int) -> tuple[int, ...]: ...

    @abstractmethod
    def prefill(self, batch: Batch) -> Tensor:
        """Fills the cache from the prompts, and gives the logits of each one's next token."""

    @abstractmethod
    def decode(self, batch: Batch) -> Tensor:
        """The same, for sequences whose last token alone is not yet in the cache."""

    def new_logits(self, rows: int) -> Tensor:
        # Rows of an odd length would each start at another alignment, which allows only narrow accesses.
        width = self.config.vocabulary
        return torch.empty(rows, width + -width % 64, dtype=torch.float32, device=self.device)[:, :width]


class Batch:
    """Prompts on the device, with room for more tokens, and their cache.

    Short prompts are padded at the end. No token attends to a later one, so the padding needs no mask.
    """

    def __init__(self, model: Decoder, prompts: Sequence[Sequence[int]], room: int) -> None:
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
        self.cache = torch.empty(
            model.cache_shape(len(prompts), capacity), dtype=model.dtype, device=model.device
        )
