"""python -m examples.gpt2 "A prompt" "Another" """

from examples.generation.command import command_for
from examples.gpt2.checkpoint import read_checkpoint
from examples.gpt2.model import Model

main = command_for(lambda folder, *options: Model(read_checkpoint(folder), *options), "openai-community/gpt2")

if __name__ == "__main__":
    main()
