"""The operators for which PyTorch's own decomposition serves."""

from __future__ import annotations

from typing import Any

from torch._decomp import get_decompositions

from tilec.torch_backend.recorder import DECOMPOSITIONS, aten, decomposition

_ACTIVATIONS = """
    celu elu elu_backward gelu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward
    sigmoid_backward silu silu_backward softplus softplus_backward tanh_backward threshold threshold_backward
    _prelu_kernel _prelu_kernel_backward
"""
_ARITHMETIC = "addcdiv addcmul lerp logaddexp nan_to_num native_dropout_backward tril triu xlogy"
_NORMS = """
    _fused_rms_norm _fused_rms_norm_backward
    _native_batch_norm_legit _native_batch_norm_legit_functional
    linalg_vector_norm native_batch_norm_backward native_layer_norm native_layer_norm_backward
"""
_SOFTMAX = "_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data"
_LOSSES = """
    huber_loss huber_loss_backward mse_loss mse_loss_backward nll_loss_backward nll_loss_forward
    nll_loss2d_backward nll_loss2d_forward smooth_l1_loss smooth_l1_loss_backward
"""
_SHAPES = "eye pixel_unshuffle select_backward slice_backward stack"

_NAMES = " ".join([_ACTIVATIONS, _ARITHMETIC, _NORMS, _SOFTMAX, _LOSSES, _SHAPES]).split()
DECOMPOSITIONS.update(get_decompositions([getattr(aten, name) for name in _NAMES if hasattr(aten, name)]))


@decomposition(aten._native_batch_norm_legit_no_training.default)
def _batch_norm_in_inference(*arguments: Any) -> Any:
    """PyTorch's goes by way of an operator that may work in place."""
    *tensors, momentum, eps = arguments
    return aten._native_batch_norm_legit_functional(*tensors, False, momentum, eps)[:3]
