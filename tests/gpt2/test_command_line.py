import json
import shutil

import pytest
from click.testing import CliRunner

pytest.importorskip("torch")
pytest.importorskip("transformers")

import huggingface_hub
import tokenizers
import torch

from examples.generation.files import read_tokenizer
from examples.gpt2.__main__ import main


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """Its words are w0, w1, …; the last one has no weights."""
    folder = tmp_path_factory.mktemp("tiny")
    tiny.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(102)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def run(model, *arguments):
    return CliRunner().invoke(
        main, ["--model", str(model), "--on", "ref", *arguments], catch_exceptions=False
    )


def refusal(model, *arguments):
    result = run(model, *arguments)
    assert result.exit_code == 1 and result.stdout == ""
    return result.stderr


def test_each_prompt_is_printed_with_its_continuation(tiny, saved):
    first, second = (int(tiny(torch.tensor([prompt])).logits[0, -1].argmax()) for prompt in ([5, 6], [9]))
    assert run(saved, "w5 w6", "w9", "--tokens", "1").stdout == f"w5 w6 w{first}\n---\nw9 w{second}\n"


def test_a_tokenizer_saved_with_a_fixed_length_takes_the_prompt_as_it_is(saved, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(saved / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=2)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert [read_tokenizer(tmp_path).encode(text).ids for text in ("w1", "w1 w2 w3")] == [[1], [1, 2, 3]]


def test_a_text_stops_at_the_end_tokens_for_generation(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(101))}))
    assert run(folder, "w5 w6", "--tokens", "1").stdout == "w5 w6\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["w1", ""], "each must have a token"),
        (["w1 \udcff"], "is not UTF-8"),
        (["w101"], "the token 101 is outside the vocabulary of 101"),
        (["w1 w2", "--tokens", "39"], "2 tokens and 39 more exceed the model's 40"),
        (["w1", "--tokens", "0"], "cannot generate 0 tokens"),
        (["w1", "--temperature", "nan"], "must be finite"),
        (["w1", "--top-k", "-1"], "not negative"),
        (["w1", "--seed", "-1"], "seed"),
    ],
)
def test_a_bad_request_is_refused(saved, arguments, cause):
    assert cause in refusal(saved, *arguments)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"activation_function": "relu"}, "`activation_function` is 'relu'"),
        ({"n_layer": 3}, "has no 'h.2.ln_1.weight'"),
        ({"n_head": "4"}, "`n_head` is '4', not a whole number"),
        ({"n_head": 3}, "128 channels cannot be shared among 3 heads"),
    ],
)
def test_another_kind_of_model_is_refused(saved, tmp_path, setting, cause):
    config = shutil.copytree(saved, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | setting))
    assert cause in refusal(config.parent, "w1")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_or_missing_file_is_refused(saved, tmp_path, name):
    file = shutil.copytree(saved, tmp_path / "model") / name
    file.write_bytes(file.read_bytes()[:100])
    assert f"cannot read {file}" in refusal(file.parent, "w1")
    file.unlink()
    assert f"has no {name}" in refusal(file.parent, "w1")


def test_a_model_that_the_hub_does_not_give_is_refused(monkeypatch):
    def fail(name, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert "`some/model` is no folder, and the hub did not give it: no network" in refusal("some/model", "w1")


def test_asking_for_a_missing_gpu_is_refused(saved, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "PyTorch sees no GPU" in refusal(saved, "w1", "--on", "gpu")
