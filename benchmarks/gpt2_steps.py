"""One step of GPT-2, by examples/gpt2 and by `transformers`, on the same random weights."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.timing import captured
from examples.generation.batch import Batch, Decoder
from examples.gpt2.checkpoint import convert
from examples.gpt2.model import Model

Step = Callable[[], torch.Tensor]  # gives the logits of each sequence's next token
MOST_ERROR = 0.03  # of a sequence's logits, by norm; rounding each layer to bf16 makes about 0.01
PEER_ATTENTION = SDPBackend.CUDNN_ATTENTION  # FlashAttention-2 is slower

# Compiled, `transformers` always builds a mask, which keeps PyTorch from its fastest attention. It builds
# none for an attention that it does not know, and no row needs one: a prompt is causal, and a cache is full.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


def random_model(device: str, **settings: object) -> transformers.GPT2LMHeadModel:
    """In f32. The usual start, with no biases and nearly even attention, would hide mistakes."""
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**settings)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        weight.normal_(mean=float(is_gain), std=len(weight) ** -0.5 if ".c_" in name else 0.1)
    return model


def our_step(model: Decoder, tokens: torch.Tensor, decode: bool) -> Step:
    batch = Batch(model, tokens.tolist(), room=0)
    if not decode:
        return lambda: model.prefill(batch)
    model.prefill(batch)
    batch.cache[..., -1, :] = torch.nan  # the step must work out the last token's for itself
    return lambda: model.decode(batch)


def peer_step(original: transformers.GPT2LMHeadModel, tokens: torch.Tensor, decode: bool) -> Step:
    """Not yet compiled."""
    body = copy.deepcopy(original.transformer).to(torch.bfloat16)
    body.config._attn_implementation = "unmasked"
    # The model's own head takes up to seven times as long, for its odd width and strided input.
    vocabulary = body.config.vocab_size
    head = torch.nn.functional.pad(body.wte.weight, (0, 0, 0, -vocabulary % 64))

    def logits_of(rows: torch.Tensor) -> torch.Tensor:
        return (rows[:, -1] @ head.T)[:, :vocabulary]

    if not decode:  # it is spared the cache, since views of its projections could serve as one
        return lambda: logits_of(body(tokens, use_cache=False).last_hidden_state)
    return repeated_step(body, logits_of, tokens)


def repeated_step(
    body: transformers.PreTrainedModel,
    logits_of: Callable[[torch.Tensor], torch.Tensor],
    tokens: torch.Tensor,
) -> Step:
    """The last token's step, with all the others in the cache."""
    cache = transformers.StaticCache(body.config, max_cache_len=tokens.shape[1])
    body(tokens[:, :-1], past_key_values=cache)
    last, position = tokens[:, -1:].clone(), cache.get_seq_length().clone()

    def step() -> torch.Tensor:
        # Each call repeats one position. Inductor removes the copies, and the additions to them.
        for layer in cache.layers:
            layer.cumulative_length = position.clone()
        logits = logits_of(body(last, past_key_values=cache).last_hidden_state)
        for layer in cache.layers:
            layer.cumulative_length = position
        return logits

    return step


def error_of(logits: torch.Tensor, expected: torch.Tensor) -> float:
    return float(((logits.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def profile_of(step: Step) -> str:
    """Each kernel's time in one replay. Launches that overlap are both counted."""
    replay = captured(step)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        replay()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profiler.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return "\n".join(f"{sum(t):8.1f} µs in {len(t):2} of {name[:90]}" for name, t in times.items())


@torch.no_grad()
def checked_steps(sequences: int, length: int, decode: bool, mode: str) -> tuple[list[Step], list[float]]:
    """Ours and the peer's, both compiled, and their errors against `transformers` in f32."""
    original = random_model("cuda")
    tokens = torch.randint(original.config.vocab_size, (sequences, length), device="cuda")
    expected = original(tokens, use_cache=False, logits_to_keep=1).logits[:, 0]
    model = Model(convert(original.config.to_dict(), original.state_dict()), torch.bfloat16, "gpu")
    peer = torch.compile(peer_step(original, tokens, decode), mode=mode, fullgraph=True, dynamic=False)
    peer = torch.no_grad()(sdpa_kernel(PEER_ATTENTION)(peer))
    steps = [our_step(model, tokens, decode), peer]
    errors = [error_of(step(), expected) for step in steps]
    if not all(error < MOST_ERROR for error in errors):
        raise ArithmeticError(f"our logits and the peer's are off by {errors[0]:.3g} and {errors[1]:.3g}")
    return steps, errors
