"""examples/gpt2 against `transformers`."""

import dataclasses

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpt2_steps import MOST_ERROR, error_of, our_step, peer_step, random_model
from examples.generation.batch import Batch
from examples.generation.files import InputError, find_folder
from examples.generation.loop import Sampling, generate
from examples.gpt2.checkpoint import convert, read_checkpoint
from examples.gpt2.model import Model

PROMPTS = [[5, 100, 7, 7, 31, 0, 64], [42], [9, 8, 77]]


def ours(original, backend, dtype=torch.float32):
    return Model(convert(original.config.to_dict(), original.state_dict()), dtype, backend)


@torch.no_grad()
def next_logits(original, sequences):
    """Each sequence alone, and with no cache."""
    return torch.stack([original(torch.tensor([s], device=original.device)).logits[0, -1] for s in sequences])


def greedy(original, prompts, count):
    sequences = prompts
    for _ in range(count):
        sequences = [[*s, int(row.argmax())] for s, row in zip(sequences, next_logits(original, sequences))]
    return [sequence[-count:] for sequence in sequences]


def logits_at_each_step(model, original, prompts, steps):
    """Ours and the right ones, for the prefill and then for each decoded token."""
    batch = Batch(model, prompts, room=steps + 1)
    batch.cache.fill_(torch.nan)
    for run in [model.prefill, *steps * [model.decode]]:
        sequences = [row[:length] for row, length in zip(batch.tokens.tolist(), batch.lengths.tolist())]
        logits = run(batch)
        yield logits, next_logits(original, sequences)
        model.kernels.append_token(logits, batch.tokens, batch.lengths, temperature=1, seed=3)


def test_the_real_weights_give_the_same_logits_and_text():
    try:
        folder = find_folder("openai-community/gpt2")
    except InputError as error:
        pytest.skip(f"needs GPT-2's weights: {error.message}")
    original = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    prompts = tokenizer(["The capital of France is", "Hello"]).input_ids
    model = Model(read_checkpoint(folder), torch.float32, "ref")
    for logits, expected in logits_at_each_step(model, original, prompts, steps=1):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
    continuations = generate(model, prompts, 4)
    assert continuations == greedy(original, prompts, 4)
    assert tokenizer.batch_decode(continuations) == [" the capital of the", ", I'm sorry"]


def test_a_tiny_model_on_the_simulator(tiny):
    prompts = [*PROMPTS, list(range(35))]  # so many rows that the prefill does not split its sums
    for logits, expected in logits_at_each_step(ours(tiny, "sim", torch.bfloat16), tiny, prompts, steps=1):
        assert error_of(logits, expected) < MOST_ERROR


@pytest.fixture(scope="module")
def full_size():
    return random_model("cuda")


def long_prompts(*lengths):
    numbers = torch.Generator().manual_seed(1)
    return [torch.randint(50257, [length], generator=numbers).tolist() for length in lengths]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_full_shape_on_the_gpu(full_size, dtype):
    model, prompts = ours(full_size, "gpu", dtype), long_prompts(1020, 1, 127, 300)
    for logits, expected in logits_at_each_step(model, full_size, prompts, steps=3):
        assert error_of(logits, expected) < MOST_ERROR
        if dtype == torch.float32:
            torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.gpu
def test_the_graph_generates_what_the_reference_does(tiny):
    on_gpu, on_ref, sampling = ours(tiny, "gpu"), ours(tiny, "ref"), Sampling(2.0, top_k=20, seed=5)
    assert generate(on_gpu, PROMPTS, 20) == greedy(tiny, PROMPTS, 20)
    assert generate(on_gpu, PROMPTS, 20, sampling) == generate(on_ref, PROMPTS, 20, sampling)


def test_the_seed_decides_the_text_and_each_text_stops_at_its_end(tiny):
    model = ours(tiny, "ref")
    texts = generate(model, PROMPTS, 6, Sampling(3.0, seed=1))
    assert generate(model, PROMPTS, 6, Sampling(3.0, seed=2)) != texts
    assert generate(model, PROMPTS, 6, Sampling(3.0, top_k=1)) == greedy(tiny, PROMPTS, 6)
    end = texts[1][2]
    assert end not in texts[0] + texts[1][:2] + texts[2]
    model.config = dataclasses.replace(model.config, end_tokens=(end,))
    assert generate(model, PROMPTS, 6, Sampling(3.0, seed=1)) == [texts[0], texts[1][:2], texts[2]]


def test_generation_stops_once_every_text_has_ended(tiny):
    model, steps = ours(tiny, "ref"), []
    model.config = dataclasses.replace(model.config, end_tokens=tuple(greedy(tiny, [[42]], 1)[0]))
    model.decode = lambda batch: steps.append(1) or Model.decode(model, batch)
    assert generate(model, [[42]], 39) == [[]]
    assert len(steps) < 16


def test_pytorch_only_allocates_and_makes_views(tiny):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.add(operation)
            return operation(*args, **kwargs or {})

    model, operations = ours(tiny, "ref"), set()
    batch = Batch(model, PROMPTS, room=0)
    with Recorder():
        model.prefill(batch)
        model.decode(batch)
    assert {op.overloadpacket.__name__ for op in operations if not op.is_view} == {"empty"}


@pytest.mark.parametrize("decode", [False, True])
def test_the_benchmark_asks_both_sides_for_the_same_logits(tiny, decode):
    tokens = torch.arange(24).view(2, 12)
    expected = next_logits(tiny, tokens.tolist())
    assert error_of(next_logits(tiny, tokens.roll(1, 0).tolist()), expected) > 10 * MOST_ERROR
    for step in (
        our_step(ours(tiny, "ref", torch.bfloat16), tokens, decode),
        peer_step(tiny, tokens, decode),
    ):
        assert [error_of(step(), expected) < MOST_ERROR for _ in range(2)] == [True, True]
