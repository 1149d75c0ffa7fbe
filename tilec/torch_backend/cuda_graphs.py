"""The mode `reduce-overhead`: PyTorch's own CUDA graph trees record a graph's function, and replay it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.cudagraphs import find_input_mutations, get_stack_traces
from torch._guards import TracingContext
from torch._inductor import cudagraph_trees
from torch._inductor.cudagraph_utils import get_placeholder_info, log_cudagraph_skip_and_bump_counter
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node
from torch.utils._pytree import tree_leaves

from tilec.torch_backend.host import Boxed


class CudaGraphs:
    """Serves the forward and the backward graph of one of Dynamo's."""

    def __init__(self) -> None:
        self._forward_device: int | None = None  # if the forward graph is recorded

    def recording(self, run: Boxed, module: fx.GraphModule, inputs: Sequence[Any], kind: str) -> Boxed:
        """`kind` is "inference", "forward" or "backward". What cannot be recorded runs as it is."""
        values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
        devices = {x.device for x in values if isinstance(x, torch.Tensor)}
        if all(device.type != "cuda" for device in devices):
            return run
        if kind == "backward" and self._forward_device is None:  # what that saved has no fixed address
            return run
        if reason := _obstacle(module, devices):
            log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {reason}")
            return self._between_recordings(run) if kind == "backward" else run
        if kind == "backward":
            fixed = range(count_tangents(module))
        else:
            metadata = TracingContext.get().fw_metadata
            fixed = metadata.static_input_indices if metadata else []
        self._forward_device = device = devices.pop().index
        fixed = [number for number in fixed if isinstance(inputs[number], torch.Tensor)]
        recorded: list[Boxed] = []
        settings = {
            "device_index": device,
            "is_backward": kind == "backward",
            "is_inference": kind == "inference",
            "stack_traces": get_stack_traces(module),
            "placeholders": tuple(get_placeholder_info(module.graph)),
            "mutated_input_idxs": tuple(find_input_mutations(module.graph)),
        }

        def listed(inputs: list[Any]) -> list[Any]:
            return list(run(inputs))

        def replay(inputs: list[Any]) -> Any:
            if not recorded:  # it tells sizes from tensors by their types, so it needs real ones
                recorded.append(cudagraph_trees.cudagraphify_impl(listed, inputs, fixed, **settings))
            return recorded[0](inputs)

        return replay

    def _between_recordings(self, run: Boxed) -> Boxed:
        """The trees wait for a recorded forward's backward pass before they reuse its memory."""
        device = self._forward_device
        assert device is not None

        def backward(inputs: list[Any]) -> Any:
            if manager := cudagraph_trees.get_manager(device, create_if_none_exists=False):
                manager.set_to_running_backward()
            return run(inputs)

        return backward


def _obstacle(module: fx.GraphModule, devices: set[torch.device]) -> str | None:
    if len(devices) > 1:
        return f"tensors on {' and '.join(sorted(map(str, devices)))}"
    node = get_first_incompatible_cudagraph_node(module)
    return node and f"incompatible op ({node.name})"
