"""examples/llama against `transformers`."""

import json

import pytest
from click.testing import CliRunner

pytest.importorskip("torch")
pytest.importorskip("transformers")

import tokenizers
import torch
import transformers

from benchmarks.gpt2_steps import MOST_ERROR, error_of
from benchmarks.llama_steps import ours, random_model, round_to_int4
from examples.generation.files import InputError, find_folder
from examples.generation.loop import Sampling, generate
from examples.llama.__main__ import main
from examples.llama.checkpoint import convert, read_checkpoint
from examples.llama.model import Model
from tests.gpt2.test_model import PROMPTS, greedy, logits_at_each_step

TINY = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "vocab_size": 101,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64},
}


def tiny(family="llama", device="cpu", **settings):
    return random_model(device, family, **TINY | FAMILIES[family] | settings)


def test_weights_are_rounded_to_the_nearest_level():
    original = tiny()
    before = original.model.layers[1].mlp.down_proj.weight.clone()
    round_to_int4(original, ours(original, torch.float32, "ref", int4=True))
    after = original.model.layers[1].mlp.down_proj.weight
    steps = before.unflatten(1, (-1, 64)).abs().amax(2).repeat_interleave(64, 1) / 7.5
    assert ((after - before).abs() <= 0.501 * steps).all() and len(after[0, :64].unique()) <= 16


def test_the_real_weights_give_the_same_logits():
    try:
        folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        pytest.skip(f"needs SmolLM2's weights: {error.message}")
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = Model(read_checkpoint(folder), torch.float32, "ref")
    for logits, expected in logits_at_each_step(model, original, [[504, 3575, 282, 4649, 314]], steps=1):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(("family", "int4"), [("llama", True), ("qwen2", False), ("qwen3", False)])
def test_each_family_on_the_reference(family, int4):
    original = tiny(family)
    model = ours(original, torch.float32, "ref", int4)
    if int4:
        round_to_int4(original, model)
    for logits, expected in logits_at_each_step(model, original, PROMPTS, steps=1):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "int4"), [("llama", False), ("qwen2", True), ("qwen3", False)])
def test_each_family_on_the_gpu(family, int4):
    original = tiny(family, "cuda", hidden_size=512, intermediate_size=1408, vocab_size=5003)
    model = ours(original, torch.bfloat16, "gpu", int4)
    if int4:
        round_to_int4(original, model)
    for logits, expected in logits_at_each_step(model, original, [*PROMPTS, [*range(300)]], steps=2):
        assert error_of(logits, expected) < MOST_ERROR


@pytest.mark.gpu
def test_the_graph_generates_what_the_reference_does():
    original, sampling = tiny(), Sampling(2.0, top_k=20, seed=5, top_p=0.8)
    on_gpu, on_ref = (ours(original, torch.float32, backend) for backend in ("gpu", "ref"))
    assert generate(on_gpu, PROMPTS, 10, sampling) == generate(on_ref, PROMPTS, 10, sampling)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_output_layer_is_tied_only_if_the_weights_agree(family):
    original = tiny(family)
    settings = original.config.to_dict() | {"tie_word_embeddings": True}
    weights = convert(settings, original.state_dict()).weights
    assert weights["head"].equal(original.lm_head.weight)
    assert (weights["head"] is weights["words"]) == (family == "qwen2")


def test_the_command_reads_shards(tmp_path):
    original = tiny()
    original.save_pretrained(tmp_path, max_shard_size="300KB")
    assert (
        len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values()))
        > 1
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(101)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = ["--on", "ref", "--tokens", "1", "--temperature", "9", "--top-p", "0.001"]
    result = CliRunner().invoke(main, ["w5 w6", "--model", str(tmp_path), *options], catch_exceptions=False)
    assert result.stdout == f"w5 w6 w{greedy(original, [[5, 6]], 1)[0][0]}\n"


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"model_type": "gemma"}, "`model_type` is 'gemma'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rotary embedding is 'yarn'"),
        ({"rope_scaling": {"type": "linear"}}, "rotary embedding is 'linear'"),
        ({"num_attention_heads": 0}, "`num_attention_heads` is 0, not a whole number"),
        ({"rope_parameters": {"rope_theta": 0}}, "`rope_theta` is 0, not a number above 0"),
        ({"intermediate_size": 64}, r"gate_proj.weight` has the shape \(192, 128\), not \(64, 128\)"),
        ({"num_hidden_layers": 1}, "`layers.1.input_layernorm.weight` is not implemented"),
        ({"num_hidden_layers": 3}, "has no 'layers.2.input_layernorm.weight'"),
    ],
)
def test_another_kind_of_model_is_refused(setting, cause):
    original = tiny()
    with pytest.raises(InputError, match=cause):
        convert(original.config.to_dict() | setting, original.state_dict())


def test_integer_weights_and_nan_logits_are_refused():
    original, name = tiny(), "model.layers.1.mlp.up_proj.weight"
    settings, state = original.config.to_dict(), original.state_dict()
    with pytest.raises(InputError, match="not floats"):
        convert(settings, state | {name: state[name].to(torch.int8)})
    model = Model(convert(settings, state | {name: state[name] * 1e7}), torch.float16, "ref")
    with pytest.raises(InputError, match="the logits are NaN"):
        generate(model, [[5, 6]], 1)
