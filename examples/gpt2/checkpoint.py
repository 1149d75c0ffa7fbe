"""Reads a model in Hugging Face's format, from a folder or from the hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from tokenizers import Tokenizer

import tilec

FILE_NAMES = ["config.json", "model.safetensors", "tokenizer.json"]
# What the kernels compute. A config.json that leaves one of these out means the same.
_FIXED_SETTINGS = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}
_NORMS, _LINEARS = ("ln_1", "ln_2"), ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")


class InputError(tilec.Error):
    """The model or the request is one that this example cannot run."""


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    width: int
    vocabulary: int
    positions: int
    eps: float
    end_token: int | None


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    weights: dict[str, torch.Tensor]


def find_folder(name: str) -> Path:
    """The folder of that name if there is one, or else a download of the hub's model."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=FILE_NAMES))
        except Exception as error:  # the classes depend on the hub's HTTP client
            raise InputError(f"`{name}` is no folder, and the hub did not give it: {error}") from error
    if missing := [file for file in FILE_NAMES if not (folder / file).is_file()]:
        raise InputError(f"`{name}` has no {' and no '.join(missing)}")
    return folder


def read_checkpoint(folder: Path) -> Checkpoint:
    settings = _read(folder / "config.json", lambda file: dict(json.loads(file.read_bytes())))
    return convert(settings, _read(folder / "model.safetensors", safetensors.torch.load_file))


def read_tokenizer(folder: Path) -> Tokenizer:
    return _read(folder / "tokenizer.json", lambda file: Tokenizer.from_str(file.read_text("utf-8-sig")))


def _read(file: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(file)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(f"cannot read {file}: {error}") from error


def convert(settings: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Checkpoint:
    """From the configuration and the state of `transformers`' GPT-2."""
    for key, value in _FIXED_SETTINGS.items():
        if settings.get(key, value) != value:
            raise InputError(f"the model's `{key}` is {settings[key]!r}; only {value!r} is implemented")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    try:
        words, places = tensors["wte.weight"], tensors["wpe.weight"]
        config = Config(
            layers=settings["n_layer"],
            heads=settings["n_head"],
            width=words.shape[1],
            vocabulary=len(words),
            positions=len(places),
            eps=settings["layer_norm_epsilon"],
            end_token=settings.get("eos_token_id"),
        )
        weights = {"wte.weight": words, "wpe.weight": places}
        for layer in ["ln_f", *(f"h.{i}.{part}" for i in range(config.layers) for part in _NORMS + _LINEARS)]:
            # With a row for each output, a few outputs' weights are one piece of memory.
            weights[f"{layer}.weight"] = tensors[f"{layer}.weight"].t().contiguous()
            weights[f"{layer}.bias"] = tensors[f"{layer}.bias"]
    except KeyError as error:
        raise InputError(f"the model has no {error}") from error
    if config.heads < 1 or config.width % config.heads:
        raise InputError(f"the model's {config.width} channels cannot be shared among {config.heads} heads")
    return Checkpoint(config, weights)
