"""python -m examples.gpt2 "A prompt" "Another" """

from __future__ import annotations

import click
import torch

import tilec
from examples.gpt2.checkpoint import find_folder, read_checkpoint, read_tokenizer
from examples.gpt2.generation import Sampling, generate
from examples.gpt2.model import Model

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


@click.command(context_settings={"show_default": True})
@click.argument("prompts", nargs=-1, required=True)
@click.option("--model", "name", default="openai-community/gpt2", help="A folder, or a name on the hub.")
@click.option("--tokens", default=20, help="The most to add to each prompt.")
@click.option("--temperature", default=0.0, help="0 takes the likeliest token.")
@click.option("--top-k", default=0, help="Draw among this many of the likeliest tokens; 0 for all.")
@click.option("--seed", default=0)
@click.option("--on", type=click.Choice(["gpu", "ref", "sim"]), help="Default: gpu if there is one, or ref.")
@click.option("--dtype", type=click.Choice(list(DTYPES)), help="Default: bf16 on gpu, or f32.")
def main(
    prompts: tuple[str, ...],
    name: str,
    tokens: int,
    temperature: float,
    top_k: int,
    seed: int,
    on: str | None,
    dtype: str | None,
) -> None:
    """Continue each of the PROMPTS with GPT-2, in one batch."""
    on = on or ("gpu" if torch.cuda.is_available() else "ref")
    try:
        sampling = Sampling(temperature, top_k, seed)
        folder = find_folder(name)
        tokenizer = read_tokenizer(folder)
        model = Model(read_checkpoint(folder), DTYPES[dtype or ("bf16" if on == "gpu" else "f32")], on)
        continuations = generate(model, [tokenizer.encode(text).ids for text in prompts], tokens, sampling)
    except tilec.Error as error:
        raise click.ClickException(error.message) from error
    click.echo("\n---\n".join(text + tokenizer.decode(more) for text, more in zip(prompts, continuations)))


if __name__ == "__main__":
    main()
