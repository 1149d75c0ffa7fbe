import pytest


@pytest.fixture(scope="session")
def tiny():
    """A `transformers` model with random weights, and a vocabulary as odd as the real one."""
    from benchmarks.gpt2_steps import random_model

    shape = {"n_layer": 2, "n_head": 2, "n_embd": 128, "n_positions": 40, "vocab_size": 101}
    return random_model("cpu", **shape, bos_token_id=None, eos_token_id=None)
