"""From a checkpoint of the Llama or Qwen families to the tensors that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from examples.generation.batch import Limits
from examples.generation.files import (
    InputError,
    count_in,
    end_tokens_in,
    positive_in,
    read_settings,
    read_tensors,
    require_settings,
)

_FAMILIES = ("llama", "qwen2", "qwen3")
_FIXED_SETTINGS = {
    "hidden_act": "silu",
    "mlp_bias": False,
    "use_sliding_window": False,
    "quantization_config": None,
}
# The kernels' tensors, each with the parts of a layer that it has end to end.
_IN_A_LAYER = {
    "attention_gain": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{x}_proj.weight" for x in "qkv"],
    "mix": ["self_attn.o_proj.weight"],
    "mlp_gain": ["post_attention_layernorm.weight"],
    "gate": ["mlp.gate_proj.weight"],
    "up": ["mlp.up_proj.weight"],
    "down": ["mlp.down_proj.weight"],
}
_IN_SOME_MODELS = {
    "qkv_bias": [f"self_attn.{x}_proj.bias" for x in "qkv"],
    "q_gain": ["self_attn.q_norm.weight"],
    "k_gain": ["self_attn.k_norm.weight"],
}
MATRICES = ("qkv", "mix", "gate", "up", "down")


@dataclass(frozen=True)
class Config(Limits):
    layers: int
    heads: int
    key_heads: int
    head_width: int
    eps: float


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    frequencies: Tensor
    weights: dict[str, Tensor]  # of the embedding, the last norm and the output
    layers: list[dict[str, list[Tensor]]]


def read_checkpoint(folder: Path) -> Checkpoint:
    return convert(read_settings(folder), read_tensors(folder))


def convert(settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Checkpoint:
    """From the configuration and the state of a model of `transformers`."""
    if (family := settings.get("model_type")) not in _FAMILIES:
        raise InputError(f"the model's `model_type` is {family!r}, not one of {', '.join(_FAMILIES)}")
    require_settings(settings, _FIXED_SETTINGS)
    unused = {name.removeprefix("model."): x for name, x in tensors.items() if "rotary_emb" not in name}
    try:
        words, heads = unused.pop("embed_tokens.weight"), count_in(settings, "num_attention_heads")
        config = Config(
            vocabulary=count_in(settings, "vocab_size"),
            positions=count_in(settings, "max_position_embeddings"),
            end_tokens=end_tokens_in(settings),
            layers=count_in(settings, "num_hidden_layers"),
            heads=heads,
            key_heads=count_in(settings, "num_key_value_heads", heads),
            head_width=count_in(settings, "head_dim", count_in(settings, "hidden_size") // heads),
            eps=positive_in(settings, "rms_norm_eps"),
        )
        _check_tensors({**unused, "embed_tokens.weight": words}, settings, config)
        # An output layer that was trained apart counts, whatever the configuration says.
        if settings.get("tie_word_embeddings") and unused.get("lm_head.weight", words).equal(words):
            unused["lm_head.weight"] = words
        weights = {"words": words, "gain": unused.pop("norm.weight"), "head": unused.pop("lm_head.weight")}
        present = {name: x for name, x in _IN_SOME_MODELS.items() if f"layers.0.{x[0]}" in unused}
        layers = [
            {
                name: [unused.pop(f"layers.{i}.{x}") for x in parts]
                for name, parts in (_IN_A_LAYER | present).items()
            }
            for i in range(config.layers)
        ]
        frequencies = _frequencies(settings, config.head_width)
    except KeyError as error:
        raise InputError(f"the model has no {error}") from error
    if unused:
        raise InputError(f"the model's `{min(unused)}` is not implemented")
    return Checkpoint(config, frequencies, weights, layers)


def _check_tensors(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], config: Config) -> None:
    width, hidden = count_in(settings, "hidden_size"), count_in(settings, "intermediate_size")
    head, queries, keys = (config.head_width * count for count in (1, config.heads, config.key_heads))
    if head % 2 or config.heads % config.key_heads:
        raise InputError("the model's heads must have an even width, and be a multiple of its key heads")
    shapes = {
        **dict.fromkeys(("embed_tokens", "lm_head"), (config.vocabulary, width)),
        **dict.fromkeys(("norm", "input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("q_norm", "k_norm"), (head,)),
        **dict.fromkeys(("k_proj", "v_proj"), (keys, width)),
        **dict.fromkeys(("gate_proj", "up_proj"), (hidden, width)),
        **{"q_proj": (queries, width), "o_proj": (width, queries), "down_proj": (width, hidden)},
    }
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if kind not in ("weight", "bias") or not (shape := shapes.get(module.rpartition(".")[2])):
            continue  # it is refused as one that is not used
        shape = shape[:1] if kind == "bias" else shape
        if tensor.shape != shape:
            raise InputError(f"the model's `{name}` has the shape {tuple(tensor.shape)}, not {shape}")
        if not tensor.is_floating_point():
            raise InputError(f"the model's `{name}` holds {tensor.dtype}, not floats")


def _frequencies(settings: Mapping[str, Any], head_width: int) -> Tensor:
    """Of the rotary embedding. Llama 3.1 slows the long waves down, and blends those in between."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"  # as `transformers` chooses
    if not isinstance(own := settings.get(key) or {}, Mapping):
        raise InputError(f"the model's `{key}` is {own!r}, not a table of settings")
    rope = {**settings, **own}
    require_settings(rope, {"partial_rotary_factor": 1})
    plain = 1 / positive_in(rope, "rope_theta", 10000.0) ** (torch.arange(0, head_width, 2) / head_width)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise InputError(f"the model's rotary embedding is {kind!r}; only 'llama3' is implemented")
    factor, low, high = (positive_in(rope, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    turns = positive_in(rope, "original_max_position_embeddings") * plain / (2 * math.pi)
    return torch.lerp(plain / factor, plain, ((turns - low) / (high - low)).clamp(0, 1))
