"""One step of a Llama, by examples/llama and by `transformers`, on the same seeded random weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch.nn.attention import sdpa_kernel

import tilec
from benchmarks.gpt2_steps import MOST_ERROR, PEER_ATTENTION, Step, error_of, our_step, repeated_step
from benchmarks.timing import median_seconds
from examples.llama.checkpoint import convert
from examples.llama.model import Model, quantized

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
SIZES = {
    "1b": {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "tie_word_embeddings": True,
    },
    "8b": {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}


@dataclass(frozen=True)
class Checked:
    name: str
    run: Step
    error: float  # against `transformers` in f32
    bytes: int  # that it must read


def random_model(device: str, family: str = "llama", **settings: object) -> transformers.PreTrainedModel:
    """In f32. The usual start, with gains of 1 and nearly even attention, would hide mistakes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, bos_token_id=None, eos_token_id=None, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(mean=float("norm" in name), std=weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.1)
    return model


def ours(original: transformers.PreTrainedModel, dtype: torch.dtype, on: str, int4: bool = False) -> Model:
    return Model(convert(original.config.to_dict(), original.state_dict()), dtype, on, int4)


def round_to_int4(original: transformers.PreTrainedModel, model: Model) -> None:
    """Gives `original` the values of the 4-bit weights that `model` has made from it."""
    group = model.arguments["GROUP"]
    for name, weight in original.named_parameters():
        if name.endswith("proj.weight"):
            words, scales = quantized(weight.to(model.dtype), group)
            words = words.unflatten(0, (len(scales), -1))
            levels = torch.cat([(words >> 4 * i) & 15 for i in range(4)], 1).flatten(0, 1)
            weight.copy_(((levels - 8) * scales.float().repeat_interleave(group, 0)).T)


def reading_rate() -> float:
    """In bytes a second: the better of our GEMV and cuBLAS's, on a matrix of 1 GB."""
    gemv = tilec.load(Path(__file__).parent.parent / "examples/gemv.tile").gemv
    matrix, vector = (torch.randn(x, device="cuda", dtype=torch.bfloat16) for x in ((65536, 8192), 8192))
    return matrix.nbytes / min(median_seconds([gemv, torch.mv], [(matrix, vector)], True, arithmetic=False))


def _bytes_of(model: Model, tokens: torch.Tensor) -> int:
    weights = [x for name, x in model.arguments.items() if isinstance(x, torch.Tensor) and name != "words"]
    return sum(x.nbytes for x in weights) + torch.Size(model.cache_shape(*tokens.shape)).numel() * 2


def _inductor_step(original: transformers.PreTrainedModel, tokens: torch.Tensor) -> Step:
    peer, frequencies = copy.deepcopy(original).to(torch.bfloat16), original.model.rotary_emb.inv_freq
    peer.config._attn_implementation, peer.model.rotary_emb.inv_freq = "unmasked", frequencies
    step = repeated_step(peer.model, lambda rows: peer.lm_head(rows[:, -1]), tokens)
    return torch.no_grad()(sdpa_kernel(PEER_ATTENTION)(torch.compile(step, fullgraph=True, dynamic=False)))


@torch.no_grad()
def checked_steps(size: str, sequences: int, length: int, other: str | None) -> list[Checked]:
    """Ours in bf16, and then the `other`: "inductor" or "int4"."""
    original = random_model("cuda", **_LLAMA_3, **SIZES[size])
    tokens = torch.randint(original.config.vocab_size, (sequences, length), device="cuda")

    def checked(name: str, step: Step, model: Model) -> Checked:
        expected = original(tokens[:2], use_cache=False, logits_to_keep=1).logits[:, 0]
        if not (error := error_of(step()[:2], expected)) < MOST_ERROR:
            raise ArithmeticError(f"the logits of {name} are off by {error:.3g}")
        return Checked(name, step, error, _bytes_of(model, tokens))

    model = ours(original, torch.bfloat16, "gpu")
    steps = [checked("tilec", our_step(model, tokens, decode=True), model)]
    if other == "inductor":
        steps.append(checked("Inductor", _inductor_step(original, tokens), model))
    if other == "int4":
        round_to_int4(original, model := ours(original, torch.bfloat16, "gpu", int4=True))
        steps.append(checked("tilec, int4", our_step(model, tokens, decode=True), model))
    return steps
