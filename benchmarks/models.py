"""The rows of `torch_backend.py`: a model of `transformers` with random weights, and one step of its work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

Step = Callable[[], Tensor]
Compile = Callable[[Callable[..., Any]], Callable[..., Any]]
_CACHED, _SPARE = 1024, 128  # tokens; each timed call adds one


class Workload(NamedTuple):
    model: Any
    # From the model or a copy of it, and what compiles a function, to a step. Its result is what is checked.
    start: Callable[[Any, Compile], Step]


def _as_for(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _inference(model: Any, **inputs: Tensor) -> Workload:
    def start(model: Any, compile: Compile) -> Step:
        given, forward = _as_for(model, inputs), compile(model)
        return torch.no_grad()(lambda: forward(**given)[0])

    return Workload(model.eval(), start)


def _training(model: Any, **inputs: Tensor) -> Workload:
    def start(model: Any, compile: Compile) -> Step:
        given, parameters = _as_for(model, inputs), list(model.parameters())
        first = next(number for number, x in enumerate(parameters) if x.ndim == 2)
        loss = compile(lambda: model(**given).loss)
        return lambda: torch.autograd.grad(loss(), parameters)[first]

    return Workload(model.train(), start)


def _attention(is_masked: bool) -> dict[str, str]:
    """`transformers` makes no mask for a kind of attention that it does not know."""
    transformers.AttentionInterface.register("unmasked", transformers.AttentionInterface()["sdpa"])
    return {"attn_implementation": "sdpa" if is_masked else "unmasked"}


def gpt2(is_masked: bool) -> Workload:
    config = transformers.GPT2Config(use_cache=False, **_attention(is_masked))
    ids = torch.randint(config.vocab_size, (8, 1024))
    return _inference(transformers.GPT2LMHeadModel(config), input_ids=ids)


def bert(is_masked: bool) -> Workload:
    config = transformers.BertConfig(**_attention(is_masked))
    ids = torch.randint(config.vocab_size, (32, 512))
    mask = {"attention_mask": torch.ones_like(ids)} if is_masked else {}  # as a tokenizer gives it
    return _inference(transformers.BertModel(config), input_ids=ids, **mask)


def _llama() -> Any:
    """The widths of Llama 3.2 1B, with 4 of its 16 layers."""
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(
        **widths, **heads, num_hidden_layers=4, tie_word_embeddings=True, use_cache=False
    )
    return transformers.LlamaForCausalLM(config)


def llama_training() -> Workload:
    model = _llama()
    ids = torch.randint(model.config.vocab_size, (4, 2048))
    return _training(model, input_ids=ids, labels=ids)


def llama_decoding() -> Workload:
    model = _llama().eval()
    prompt, token = torch.randint(model.config.vocab_size, (1, _CACHED + 1)).split([_CACHED, 1], 1)

    @torch.no_grad()
    def start(model: Any, compile: Compile) -> Step:
        cache = transformers.StaticCache(config=model.config, max_cache_len=_CACHED + _SPARE)
        model(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
        forward = compile(model)
        return torch.no_grad()(lambda: forward(token, past_key_values=cache, use_cache=True).logits)

    return Workload(model, start)


def experts() -> Workload:
    """The widths of Qwen3-30B-A3B, with 2 layers and half of its experts, without its output layer."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=2,
        num_experts=64,
        head_dim=128,
        use_cache=False,
        experts_implementation="grouped_mm",
    )
    return _inference(
        transformers.Qwen3MoeModel(config), input_ids=torch.randint(config.vocab_size, (2, 2048))
    )


def vit_training(is_masked: bool) -> Workload:
    """With the mask, PyTorch 2.11 has no fused attention for it, and takes its products in f32."""
    config = transformers.ViTConfig(num_labels=1000, **_attention(is_masked))
    model = transformers.ViTForImageClassification(config)
    return _training(model, pixel_values=torch.randn(64, 3, 224, 224), labels=torch.randint(1000, (64,)))


def resnet() -> Workload:
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return _inference(model, pixel_values=torch.randn(64, 3, 224, 224))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "gpt2": partial(gpt2, is_masked=True),
    "gpt2-unmasked": partial(gpt2, is_masked=False),
    "bert": partial(bert, is_masked=True),
    "bert-unmasked": partial(bert, is_masked=False),
    "llama-training": llama_training,
    "llama-decoding": llama_decoding,
    "experts": experts,
    "vit-training": partial(vit_training, is_masked=True),
    "vit-training-unmasked": partial(vit_training, is_masked=False),
    "resnet": resnet,
}
