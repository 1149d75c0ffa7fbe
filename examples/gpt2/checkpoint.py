"""From a checkpoint of GPT-2 to the tensors that the kernels take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from examples.generation.batch import Limits
from examples.generation.files import (
    InputError,
    count_in,
    end_tokens_in,
    read_settings,
    read_tensors,
    require_settings,
)

_FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_NORMS, _LINEARS = ("ln_1", "ln_2"), ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


@dataclass(frozen=True)
class Config(Limits):
    layers: int
    heads: int
    width: int
    eps: float


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, torch.Tensor]


def read_checkpoint(folder: Path) -> Checkpoint:
    return convert(read_settings(folder), read_tensors(folder))


def convert(settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Checkpoint:
    """From the configuration and the state of `transformers`' GPT-2."""
    require_settings(settings, _FIXED_SETTINGS)
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    try:
        words, places = tensors["wte.weight"], tensors["wpe.weight"]
        config = Config(
            layers=count_in(settings, "n_layer"),
            heads=count_in(settings, "n_head"),
            width=words.shape[1],
            vocabulary=len(words),
            positions=len(places),
            eps=settings["layer_norm_epsilon"],
            end_tokens=end_tokens_in(settings),
        )
        weights = {"wte.weight": words, "wpe.weight": places}
        for layer in ["ln_f", *(f"h.{i}.{part}" for i in range(config.layers) for part in _NORMS + _LINEARS)]:
            # With a row for each output, a few outputs' weights are one piece of memory.
            weights[f"{layer}.weight"] = tensors[f"{layer}.weight"].t().contiguous()
            weights[f"{layer}.bias"] = tensors[f"{layer}.bias"]
    except KeyError as error:
        raise InputError(f"the model has no {error}") from error
    if not tensors.get("lm_head.weight", words).equal(words):
        raise InputError("the model's `lm_head.weight` differs from its embedding, which is not implemented")
    if config.width % config.heads:
        raise InputError(f"the model's {config.width} channels cannot be shared among {config.heads} heads")
    return Checkpoint(config, weights)
