"""The command line of a language model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click
import torch
from tokenizers import Tokenizer

import tilec
from examples.generation.batch import Decoder
from examples.generation.files import InputError, find_folder, read_tokenizer
from examples.generation.loop import Sampling, generate

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def command_for(load: Callable[..., Decoder], default_model: str) -> click.Command:
    """`load` takes a folder, a type, a backend, and any options that are added to the command."""

    @click.command(context_settings={"show_default": True})
    @click.argument("prompts", nargs=-1, required=True)
    @click.option("--model", "name", default=default_model, help="A folder, or a name on the hub.")
    @click.option("--tokens", default=20, help="The most to add to each prompt.")
    @click.option("--temperature", default=0.0, help="0 takes the likeliest token.")
    @click.option("--top-k", default=0, help="Draw among this many of the likeliest tokens; 0 for all.")
    @click.option("--top-p", default=1.0, help="Draw among the likeliest tokens that hold this share.")
    @click.option("--seed", default=0)
    @click.option("--on", type=click.Choice(["gpu", "ref", "sim"]), help="Default: gpu if present, or ref.")
    @click.option("--dtype", type=click.Choice(list(DTYPES)), help="Default: bf16 on gpu, or f32.")
    def main(
        prompts: tuple[str, ...],
        name: str,
        tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int,
        on: str | None,
        dtype: str | None,
        **own: Any,
    ) -> None:
        """Continue each of the PROMPTS, in one batch."""
        on = on or ("gpu" if torch.cuda.is_available() else "ref")
        try:
            sampling = Sampling(temperature, top_k, seed, top_p)
            folder = find_folder(name)
            tokenizer = read_tokenizer(folder)
            model = load(folder, DTYPES[dtype or ("bf16" if on == "gpu" else "f32")], on, **own)
            endings = generate(model, starts := [_encoded(tokenizer, x) for x in prompts], tokens, sampling)
        except tilec.Error as error:
            raise click.ClickException(error.message) from error
        added = (_added_text(tokenizer, start, ending) for start, ending in zip(starts, endings))
        click.echo("\n---\n".join(text + more for text, more in zip(prompts, added)))

    return main


def _encoded(tokenizer: Tokenizer, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the prompt {text!r} is not UTF-8") from error
    return tokenizer.encode(text).ids


def _added_text(tokenizer: Tokenizer, start: list[int], ending: list[int]) -> str:
    """Decoded alone, it would lose its first space under a tokenizer such as Llama 2's."""
    return tokenizer.decode(start + ending)[len(tokenizer.decode(start)) :]
