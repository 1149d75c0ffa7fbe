"""python -m examples.llama "A prompt" "Another" """

import click

from examples.generation.command import command_for
from examples.llama.checkpoint import read_checkpoint
from examples.llama.model import Model

main = command_for(
    lambda folder, dtype, backend, int4: Model(read_checkpoint(folder), dtype, backend, int4),
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)
click.option("--int4", is_flag=True, help="Round the layers' weights to 4 bits.")(main)

if __name__ == "__main__":
    main()
