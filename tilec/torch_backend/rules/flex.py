"""`flex_attention` and its backward pass, which reach the graph as operators that hold graphs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._python_dispatch import _disable_current_modes

from tilec.torch_backend.attention import WIDEST_HEAD
from tilec.torch_backend.element_functions import ElementFunction
from tilec.torch_backend.operations import Buffer, Unsupported, View
from tilec.torch_backend.recorder import Recorder, aten, composite
from tilec.torch_backend.rules.attention import band
from tilec.torch_backend.rules.matmuls import uses_tf32
from tilec.torch_backend.stages.attention import BAND, LEAST
from tilec.torch_backend.stages.flex import BlockStates, FlexAttention
from tilec.torch_backend.stages.gradient import Gradient

_NO_BLOCKS = 1 << 30  # PyTorch's block size where it was given no mask


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    score_mod: fx.GraphModule
    block_mask: Sequence[Any]  # two lengths and the lists; at its end, the block's sides and `mask_mod`
    scale: Any
    options: dict[str, Any]
    score_captures: Sequence[Any] = ()
    mask_captures: Sequence[Any] = ()

    @property
    def block(self) -> tuple[int, int] | None:
        rows, columns = map(int, self.block_mask[-3:-1])
        return None if rows == columns == _NO_BLOCKS else (rows, columns)

    @property
    def unit(self) -> float:
        """Of the log-sum-exp that PyTorch expects."""
        return 1 if self.options.get("BACKEND") == "FLASH" else math.log(2)


def _spell_constants(module: fx.GraphModule, device: torch.device) -> None:
    """`torch.tensor(-inf)` is an attribute of the module, which a kernel could not read."""
    for node in module.graph.find_nodes(op="get_attr"):
        held = getattr(module, node.target)
        if type(held) is Tensor and not held.ndim:
            with _disable_current_modes(), module.graph.inserting_before(node):
                settings = {"dtype": held.dtype, "device": device}
                spelled = module.graph.call_function(aten.scalar_tensor.default, (held.item(),), settings)
            node.replace_all_uses_with(spelled)
            module.graph.erase_node(node)


def _function(recorder: Recorder, module: fx.GraphModule, count: int) -> ElementFunction:
    """Its first inputs are `count` numbers, and the others what it captures."""
    given = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    first = given[0].float() if given[0].is_floating_point() else given[0]  # a score had the queries' type
    _spell_constants(module, first.device)
    FakeTensorProp(module, first.fake_mode).propagate_dont_convert_inputs(first, *given[1:])
    operations, inputs, result = recorder.translate_inner(module)
    return ElementFunction(operations, inputs[:count], inputs[count:], result)


def _states(recorder: Recorder, call: _Call, columns: int) -> tuple[Buffer, ...]:
    """Every layer of a model has the same mask, so it is looked through once."""
    lists = tuple(recorder.view(x) for x in call.block_mask[2:6] if x is not None)
    count = recorder.known((call.k.shape[2] + columns - 1) // columns)
    if (key := (BlockStates, lists, count)) not in recorder.shared:
        recorder.add(recorder.shared.setdefault(key, BlockStates.of(lists, count)))
    return recorder.shared[key].results


def _stage(recorder: Recorder, call: _Call, results: tuple[Buffer, ...], is_model: bool) -> FlexAttention:
    q, k, v = call[:3]
    if q.dtype not in (torch.float16, torch.bfloat16, torch.float32) or not q.dtype == k.dtype == v.dtype:
        raise Unsupported("its operands are not all of one type of 16 or 32 bits")
    if max(q.shape[3], v.shape[3]) > WIDEST_HEAD:
        raise Unsupported(f"its heads are wider than {WIDEST_HEAD}")
    with recorder:
        k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    captured = [x for x in (*call.score_captures, *call.mask_captures) if isinstance(x, Tensor)]
    reads, block = [recorder.view(x) for x in (q, k, v, *captured)], call.block
    if block:
        reads += [buffer.whole for buffer in _states(recorder, call, block[1])[: 1 if is_model else None]]
    return FlexAttention(
        *(tuple(reads), results, float(call.scale), uses_tf32(q), is_model, is_model and bool(block)),
        score=_function(recorder, call.score_mod, 5),
        mask=_function(recorder, call.block_mask[-1], 4),
        block=block,
    )


@composite(flex_attention)
def _flex_attention(recorder: Recorder, promised: Sequence[Tensor], *arguments: Any) -> Sequence[Tensor]:
    call, result = _Call(*arguments), promised[0]
    top, total = (result.new_empty(result.shape[:3], dtype=torch.float32) for _ in range(2))
    recorder.add(_stage(recorder, call, tuple(map(recorder.new, (result, top, total))), is_model=False))
    with recorder:
        top = top.masked_fill(top == LEAST, -math.inf)
        return result, (top + total.log()) / call.unit, top / call.unit


def _band(recorder: Recorder, call: _Call) -> dict[str, View]:
    if not (block := call.block):
        return {}
    ends = _states(recorder, call, block[1])[1:3]
    if (BAND, ends) not in recorder.shared:
        first, last = (
            torch.empty(call.block_mask[2].shape, dtype=torch.int32, device=call.q.device) for _ in ends
        )
        recorder.bind(first, ends[0].whole)
        recorder.bind(last, ends[1].whole)
        with recorder:
            row, is_empty = torch.arange(first.shape[2], device=first.device) * block[0], first == last
            behind = (row + (block[0] - 1) - first.long() * block[1]).masked_fill(is_empty, 0)
            ahead = last.long() * block[1] - row - 1
        recorder.shared[BAND, ends] = band(recorder, behind, ahead)
    return recorder.shared[BAND, ends]


@composite(flex_attention_backward)
def _flex_attention_backward(recorder: Recorder, promised: Sequence[Any], *arguments: Any) -> Sequence[Any]:
    q, k, v, result, lse, gradient, lse_gradient, score_mod, _, *rest = arguments
    call = _Call(q, k, v, score_mod, *rest)
    with recorder:
        top, total = (lse * call.unit).clamp_min(LEAST), torch.ones_like(lse)
        given = [torch.zeros_like(result) if gradient is None else gradient]
        given += [] if lse_gradient is None else [lse_gradient / call.unit]
    described = tuple(map(recorder.describe, (result, lse)[: len(given)]))
    model = _stage(recorder, call, described, is_model=True)
    known = {"o": recorder.view(result), "top": recorder.view(top), "total": recorder.view(total)}
    is_shared = bool(k.shape[0] != q.shape[0])  # one batch of keys serves all
    dq, dk, dv, captured = promised
    dk, dv = (x.new_empty(q.shape[0], *x.shape[1:]) if is_shared else x for x in (dk, dv))
    tables = [x for x, own in zip(captured, call.score_captures) if isinstance(own, Tensor)]
    tables = [x if x is None or x.is_floating_point() else None for x in tables]
    wanted = {number: recorder.new(x) for number, x in enumerate((dq, dk, dv, *tables)) if x is not None}
    recorder.add(Gradient.of(model, wanted, list(map(recorder.view, given)), known | _band(recorder, call)))
    with recorder:
        dk, dv = (x.sum(0, keepdim=True) if is_shared else x for x in (dk, dv))
    return dq, dk, dv, captured
