"""A Llama. Each step is one call of a `.tile` kernel; PyTorch only prepares the weights and allocates."""

from __future__ import annotations

import math
from pathlib import Path

import torch
from torch import Tensor

import tilec
from examples.generation.batch import Batch, Decoder
from examples.generation.files import InputError
from examples.llama.checkpoint import MATRICES, Checkpoint, Config

_STEPS = tilec.load(Path(__file__).with_name("steps.tile"))
_LARGEST_GROUP, _LEAST_GROUP = 128, 32  # of the weights that share a scale
_BLOCKS_TO_ATTEND = 128  # about what fills a GPU
_LEAST_SHARE = 128  # of a cache's tokens, for a block; fewer only add answers to weigh


class Model(Decoder):
    config: Config

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, backend: str, int4: bool = False) -> None:
        super().__init__(checkpoint.config, [_STEPS], dtype, backend)
        config, first = checkpoint.config, checkpoint.layers[0]
        # Copied, because a file's tensors may lie at any address. Tied weights stay one tensor.
        copies = {id(w): w.to(self.device, dtype, copy=True) for w in checkpoint.weights.values()}
        self.arguments: dict[str, object] = {
            **{name: copies[id(w)] for name, w in checkpoint.weights.items()},
            "frequencies": checkpoint.frequencies.to(self.device),
            "eps": config.eps,
            "H": config.heads,
        }
        group = math.gcd(_LARGEST_GROUP, *(first[name][0].shape[1] for name in MATRICES))
        if int4 and group < _LEAST_GROUP:
            raise InputError(f"4-bit weights need widths that are multiples of {_LEAST_GROUP}")
        if int4:
            self.arguments |= {"PER": 4, "GROUP": group}
        for name in first:
            matrices = (torch.cat(layer[name]).to(self.device, dtype) for layer in checkpoint.layers)
            if int4 and name in MATRICES:
                words, scales = zip(*(quantized(matrix, group) for matrix in matrices))
                self.arguments |= {name: torch.stack(words), f"{name}_scales": torch.stack(scales)}
            else:
                stacked = torch.stack(list(matrices))
                self.arguments[name] = stacked.mT if name in MATRICES else stacked

    def cache_shape(self, sequences: int, capacity: int) -> tuple[int, ...]:
        config = self.config  # keys, then values
        return 2, config.layers, sequences, config.key_heads, capacity, config.head_width

    def prefill(self, batch: Batch) -> Tensor:
        return self._step(batch, batch.tokens[:, : batch.longest], SPLITS=0)

    def decode(self, batch: Batch) -> Tensor:
        sequences, capacity = batch.tokens.shape
        splits = min(_BLOCKS_TO_ATTEND // (sequences * self.config.key_heads), capacity // _LEAST_SHARE)
        return self._step(batch, batch.tokens, SPLITS=min(1 << max(splits.bit_length() - 1, 0), 16))

    def _step(self, batch: Batch, tokens: Tensor, **constants: int) -> Tensor:
        logits = self.new_logits(len(tokens))
        return self.kernels.step(
            tokens, batch.lengths, *batch.cache, **self.arguments, **constants, logits=logits
        )


def quantized(matrix: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """[N, K] as 16-bit words [K / 4, N], and scales [K / group, N]; rounded to the nearest.

    A word has a weight from each quarter of its group, so that one mask takes two neighbours from a register.
    """
    groups = matrix.T.unflatten(0, (-1, group))
    scales = (groups.abs().amax(1) / 7.5).clamp_min(torch.finfo(matrix.dtype).tiny)
    levels = (groups.float() / scales[:, None]).round().clamp(-8, 7).int() + 8
    shifts = 4 * torch.arange(4, device=matrix.device)[:, None, None]
    words = (levels.unflatten(1, (4, -1)) << shifts).sum(1).flatten(0, 1).short()
    return words.contiguous(), scales.contiguous()
