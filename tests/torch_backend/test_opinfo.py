"""PyTorch's own samples for each operator that the backend takes, with their gradients.

By default each operator gets three samples of one type. TILEC_EXHAUSTIVE=1 runs many more, in every type,
and with dynamic shapes.
"""

import functools
import os
import re
import zlib

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
from torch.utils._pytree import tree_leaves, tree_map_only  # noqa: E402

EXHAUSTIVE = bool(os.getenv("TILEC_EXHAUSTIVE"))


FLOATS = [torch.float32, torch.bfloat16, torch.float16]
WHOLE = [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
TYPES_AND_OPERATORS = [
    (
        [*FLOATS, torch.float64, *WHOLE],
        """abs add sub rsub mul neg div.no_rounding_mode reciprocal sqrt rsqrt square maximum minimum clamp
        clamp_min clamp_max floor ceil round trunc sign eq ne lt le gt ge isnan isinf logical_and logical_or
        logical_xor logical_not where masked_fill nan_to_num lerp addcmul addcdiv clone float long bool
        half byte
        zeros_like ones_like full_like new_full new_zeros new_ones tril triu sum prod mean amax amin any all
        max.reduction_no_dim max.reduction_with_dim min.reduction_with_dim argmax argmin var std var_mean
        std_mean cat stack repeat constant_pad_nd slice_scatter select_scatter gather index_select
        nn.functional.embedding nn.functional.relu nn.functional.relu6 nn.functional.hardtanh
        nn.functional.threshold nn.functional.leaky_relu nn.functional.hardswish
        nn.functional.hardshrink nn.functional.mse_loss nn.functional.huber_loss nn.functional.smooth_l1_loss
        nn.functional.nll_loss nn.functional.layer_norm native_layer_norm nn.functional.rms_norm
        nn.functional.group_norm nn.functional.batch_norm native_dropout_backward flip roll
        cumsum cumprod sort topk index_put index_copy index_add index_fill scatter scatter_add
        nn.functional.pixel_shuffle nn.functional.pixel_unshuffle""",
    ),
    (
        [*FLOATS, torch.float64],
        """mm bmm addmm baddbmm mv dot matmul einsum nn.functional.linear nn.functional.normalize
        linalg.vector_norm logaddexp xlogy nn.functional.logsigmoid nn.functional.prelu
        nn.functional.binary_cross_entropy_with_logits""",
    ),
    (
        [*FLOATS, torch.int32],
        """exp exp2 expm1 log log2 log10 log1p sin cos tanh sigmoid erf logsumexp softmax log_softmax
        softmax.with_dtype nn.functional.gelu nn.functional.silu nn.functional.elu nn.functional.celu
        nn.functional.selu nn.functional.mish nn.functional.softplus nn.functional.glu
        nn.functional.cross_entropy nn.functional.hardsigmoid""",
    ),
    (
        FLOATS,
        """pow nn.functional.conv1d nn.functional.conv2d nn.functional.conv_transpose2d
        nn.functional.max_pool2d nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d""",
    ),
    # These samples saturate the softmax, where any fused attention's 16-bit gradients are rounding noise.
    ([torch.float32], "nn.functional.scaled_dot_product_attention"),
    (WHOLE, "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift"),
]
# The samples that the manual says are left to PyTorch.
KNOWN_LIMITS = "is empty|no dimension|ignores its product|than 6|by a mask"
KNOWN_LIMITS += "|has groups|and a dilation|differ in size|than 16 elements"
RARER_LIMITS = "not fit|SymInt|on cpu|no atomic|is dynamic"  # not met by the default samples on the CPU
# Two units in the last place for the narrow types, since PyTorch's kernels round at other steps than ours.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


def cases():
    for dtypes, names in TYPES_AND_OPERATORS:
        for name in names.split():
            yield name, None, False
            if EXHAUSTIVE:
                yield name, None, True
                yield from ((name, dtype, False) for dtype in dtypes)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def samples_of(info, dtype, device, with_gradients, most):
    samples = [
        (s.input, s.args, s.kwargs) for s in info.sample_inputs(device, dtype, requires_grad=with_gradients)
    ]
    samples = [
        s
        for s in samples
        if not s[2].get("dropout_p") and not s[2].get("max_norm") and not s[2].get("sparse")
    ]
    if not EXHAUSTIVE or most <= 3:  # so few might all be empty
        samples = [sample for sample in samples if all(x.numel() for x in tensors_in(sample))]
    return samples[:: -max(1, len(samples) // most)][:most]


def outcome(function, samples, widen=False):
    """The results, then the inputs as they are afterwards, then the gradients."""

    def copy(x):
        copied = x.detach().double() if widen and x.is_floating_point() else x.detach().clone()
        return copied.requires_grad_(x.requires_grad)

    samples = tree_map_only(torch.Tensor, copy, samples)
    if widen:  # or `cumsum(x, dtype=bf16)` would add in 16 bits on a GPU, and be far from exact
        samples = tree_map_only(torch.dtype, lambda x: torch.float64 if x.is_floating_point else x, samples)
    results, inputs = tensors_in(function(samples)), tensors_in(samples)
    outputs, leaves = ([x for x in tensors if x.requires_grad] for tensors in (results, inputs))
    gradients = []
    if outputs:
        seeds = [torch.linspace(-1, 2, x.numel()).bfloat16().view(x.shape).to(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    return [x.detach() for x in (*results, *inputs, *gradients)]


def assert_agree(got, eager, exact, dtype):
    """Each element is near the eager answer, or else about as near as that is to the answer in f64."""
    assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
    if not got.is_floating_point():
        assert torch.equal(got, eager)
        return
    tolerance = TOLERANCES[dtype if dtype.is_floating_point else got.dtype]
    differs = ~torch.isclose(got, eager, tolerance, tolerance, equal_nan=True)
    if differs.any():
        exact = exact().to(got.dtype)
        slack = 2 * float((eager - exact).abs().nan_to_num(0, 0, 0).max())
        torch.testing.assert_close(got[differs], exact[differs], rtol=tolerance, atol=tolerance + slack)


@pytest.mark.parametrize(("name", "dtype", "dynamic"), list(cases()), ids=str)
def test_an_operator_agrees_with_pytorch(compiler, name, dtype, dynamic):
    info = op_infos()[name]
    supported = info.supported_dtypes(compiler.device)
    most = 3 if dtype is None else 16
    if dtype is None:
        listed = next(dtypes for dtypes, names in TYPES_AND_OPERATORS if name in names.split())
        choices = [dtype for dtype in listed if dtype in supported]
        dtype = choices[zlib.crc32(name.encode()) % min(len(choices), 4)]
    if dtype not in supported:
        pytest.skip(f"PyTorch has no {name} of {dtype}")
    with_gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(compiler.device)
    samples = samples_of(info, dtype, compiler.device, with_gradients and dtype.is_floating_point, most)
    operator = torch.nn.functional.scaled_dot_product_attention if "attention" in name else info.op

    def run(samples):
        return [operator(first, *rest, **keywords) for first, rest, keywords in samples]

    exact = functools.cache(lambda: outcome(run, samples, widen=True))
    for number, pair in enumerate(
        zip(outcome(compiler(run, dynamic=dynamic), samples), outcome(run, samples), strict=True)
    ):
        assert_agree(*pair, lambda number=number: exact()[number], dtype)
    forward = [report for report in compiler.reports if report.direction == "forward"]
    assert any(report.calls for report in forward)
    left = {name: why for report in forward for name, why in report.left.items()}
    if "attention" in name:
        assert "attention" in compiler.taken
        # One sample's mask is learned, which is left to PyTorch. On a GPU that is one fused operator.
        left = {name: why for name, why in left.items() if not name.startswith("_scaled_dot_product")}
    limits = f"{KNOWN_LIMITS}|{RARER_LIMITS}" if EXHAUSTIVE or compiler.device != "cpu" else KNOWN_LIMITS
    assert {name: why for name, why in left.items() if not re.search(limits, why)} == {}
