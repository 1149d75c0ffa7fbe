"""Whole models of `transformers`, at small sizes."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LAYERS = 2


def gpt2(layers=LAYERS):
    sizes = {"n_layer": layers, "n_embd": 64, "n_head": 2, "n_positions": 64, "vocab_size": 101}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    )


def bert():
    sizes = {
        "num_hidden_layers": LAYERS,
        "hidden_size": 64,
        "num_attention_heads": 2,
        "intermediate_size": 96,
    }
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, vocab_size=101))


def llama():
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, intermediate_size=96, vocab_size=101, use_cache=False)
    )


def prepared(make, device):
    model = make().eval()
    with torch.no_grad():
        for parameter in model.parameters():  # biases start as zeros, and weights too small to matter
            parameter += 0.05 * torch.randn_like(parameter)
    ids, mask = torch.randint(101, (3, 24)), torch.arange(24) < torch.tensor([[24], [17], [5]])
    return model.to(device), ids.to(device), mask.long().to(device)


@pytest.mark.parametrize("make", [gpt2, bert, llama])
def test_a_model_and_its_gradients(compiler, make):
    model, ids, mask = prepared(make, compiler.device)

    def outcome(function):
        logits = function(ids, attention_mask=mask).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.roll(1).flatten())
        return logits, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(outcome(compiler(model)), outcome(model), rtol=1e-4, atol=1e-5)
    forward, backward = compiler.reports
    assert compiler.left == {}
    assert "attention" in forward.taken
    assert "attention_backward" in backward.taken


def test_more_layers_need_no_more_kernels(compiler_on):
    compiler = compiler_on("ref")
    for layers in (3, 4):
        model, ids, _ = prepared(lambda layers=layers: gpt2(layers), "cpu")
        with torch.inference_mode():
            torch.testing.assert_close(compiler(model)(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-5)
    shallow, deep = compiler.reports
    assert deep.kernels == shallow.kernels
    assert len(deep.calls) == len(shallow.calls) + 5


@pytest.mark.parametrize("backend", ["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_bf16_is_as_accurate_as_in_eager_pytorch(compiler_on, backend):
    compiler = compiler_on(backend)
    model, ids, mask = prepared(lambda: gpt2(1), compiler.device)
    models = compiler(model.bfloat16()), model, copy.deepcopy(model).float()
    with torch.no_grad():
        got, eager, exact = (each(ids, attention_mask=mask).logits for each in models)
    assert (got - exact).norm() <= 1.2 * (eager - exact).norm()
