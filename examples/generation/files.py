"""Reads a model's files in Hugging Face's format, from a folder or from the hub."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from tokenizers import Tokenizer

import tilec

_NEEDED = ["config.json", "tokenizer.json"]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION = "generation_config.json"


class InputError(tilec.Error):
    """The model or the request is one that this example cannot run."""


def find_folder(name: str) -> Path:
    """The folder of that name if there is one, or else a download of the hub's model."""
    folder = Path(name)
    if not folder.is_dir():
        try:
            patterns = [*_NEEDED, "model*.safetensors", _INDEX, _GENERATION]
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
        except Exception as error:  # the classes depend on the hub's HTTP client
            raise InputError(f"`{name}` is no folder, and the hub did not give it: {error}") from error
    needed = _NEEDED if (folder / _INDEX).is_file() else [*_NEEDED, _WEIGHTS]
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise InputError(f"`{name}` has no {' and no '.join(missing)}")
    return folder


def read_settings(folder: Path) -> dict[str, Any]:
    """A model for chat may name more end tokens in its settings for generation."""

    def read(name: str) -> dict[str, Any]:
        return _read(folder / name, lambda file: dict(json.loads(file.read_bytes())))

    ends = read(_GENERATION).get("eos_token_id") if (folder / _GENERATION).is_file() else None
    return read("config.json") | ({} if ends is None else {"eos_token_id": ends})


def read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """From one file, or from the shards that an index names."""
    shards = {_WEIGHTS}
    if (folder / _INDEX).is_file():
        shards = _read(
            folder / _INDEX, lambda x: {*map(str, json.loads(x.read_bytes())["weight_map"].values())}
        )
    parts = (_read(folder / shard, safetensors.torch.load_file) for shard in sorted(shards))
    return {name: tensor for part in parts for name, tensor in part.items()}


def read_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = _read(folder / "tokenizer.json", lambda file: Tokenizer.from_str(file.read_text("utf-8-sig")))
    # One that was saved after training still has the length of its batches.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def require_settings(settings: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """`fixed` is what the kernels compute. A configuration that leaves one of these out means the same."""
    for key, value in fixed.items():
        if settings.get(key, value) != value:
            raise InputError(f"the model's `{key}` is {settings[key]!r}; only {value!r} is implemented")


def end_tokens_in(settings: Mapping[str, Any]) -> tuple[int, ...]:
    ends = settings.get("eos_token_id")
    tokens = () if ends is None else tuple(ends) if isinstance(ends, list | tuple) else (ends,)
    if not all(isinstance(token, int) for token in tokens):
        raise InputError(f"the model's `eos_token_id` is {ends!r}, not a token or a list of them")
    return tokens


def count_in(settings: Mapping[str, Any], key: str, default: int | None = None) -> int:
    count = default if settings.get(key) is None else settings[key]
    if not isinstance(count, int) or count < 1:
        raise InputError(f"the model's `{key}` is {count!r}, not a whole number above 0")
    return count


def positive_in(settings: Mapping[str, Any], key: str, default: float | None = None) -> float:
    number = settings.get(key, default)
    if not isinstance(number, int | float) or not 0 < number < math.inf:
        raise InputError(f"the model's `{key}` is {number!r}, not a number above 0")
    return number


def _read(file: Path, reader: Callable[[Path], Any]) -> Any:
    try:
        return reader(file)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(f"cannot read {file}: {error}") from error
