"""From Dynamo's graph to a function, by way of AOTAutograd, which gives a forward and a backward graph."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import fx
from torch._decomp import get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import get_donated_idxs
from torch.multiprocessing.reductions import StorageWeakRef

import tilec
from tilec.torch_backend.attention import route_attention
from tilec.torch_backend.host import Boxed, HostProgram
from tilec.torch_backend.host_constants import move_constants
from tilec.torch_backend.losses import LOSSES
from tilec.torch_backend.operations import Buffer
from tilec.torch_backend.scheduling import schedule
from tilec.torch_backend.translation import Translation
from tilec.torch_backend.writer import KernelCall

aten = torch.ops.aten
# What the partitioner must see through, to save less.
_BEFORE_PARTITIONING: dict[Any, Callable[..., Any]] = {
    **LOSSES,
    **get_decompositions([aten.silu_backward, aten.log_sigmoid_forward, aten.log_sigmoid_backward]),
    **get_decompositions([aten.binary_cross_entropy_with_logits]),  # which needs the log-sigmoid's
    aten.detach.default: aten.alias.default,
}


@dataclass(frozen=True)
class Report:
    """What became of one graph. Public. As a string it is a `.tile` file."""

    direction: str  # "forward" or "backward"
    kernels: Mapping[str, str]  # the source of each, by name
    calls: Sequence[str]  # the kernels' names, in the order in which a run calls them
    taken: Mapping[str, int]  # how many nodes of each ATen operator became tile code; views do not count
    left: Mapping[str, str]  # the operators of which PyTorch runs some node, and why

    def __str__(self) -> str:
        calls, kernels = _counted(self.calls, "call"), _counted(self.kernels, "kernel")
        lines = [f"# A {self.direction} graph: {calls} of {kernels}."]
        lines += [f"# Left to PyTorch: {name}, because {reason}." for name, reason in self.left.items()]
        return "\n\n".join(["\n".join(lines), *(source.rstrip() for source in self.kernels.values())]) + "\n"


def _counted(things: Sized, noun: str) -> str:
    return f"{len(things)} {noun}{'s' * (len(things) != 1)}"


@dataclass(frozen=True)
class _Options:
    backend: str | None = None  # for CPU tensors; by default `ref`
    target: str | None = None
    pipeline: tilec.Pipeline | None = None
    report: Callable[[Report], object] | None = None
    cuda_graphs: bool = False


# PyTorch's modes, and whether each replays CUDA graphs.
_MODES = {
    "default": False,
    "lite": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}


def _checked(options: Mapping[str, Any], mode: str) -> _Options:
    names = [field.name for field in fields(_Options)]
    if mode not in _MODES:
        raise tilec.ArgumentError(
            f"the backend `tilec` has no mode {mode!r}", hint=f"it has {', '.join(_MODES)}"
        )
    for name in options.keys() - names:
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"it has {', '.join(names)}"
        raise tilec.ArgumentError(f"the backend `tilec` has no option `{name}`", hint=hint)
    checked = _Options(**{"cuda_graphs": _MODES[mode], **options})
    if not isinstance(checked.cuda_graphs, bool):
        raise tilec.ArgumentError(
            f"the option `cuda_graphs` must be True or False, not {checked.cuda_graphs!r}"
        )
    if checked.backend not in (None, "ref", "sim", "gpu"):
        raise tilec.ArgumentError(f"the option `backend` must be ref, sim or gpu, not {checked.backend!r}")
    if not isinstance(checked.pipeline, tilec.Pipeline | None):
        raise tilec.ArgumentError(f"the option `pipeline` must be a tilec.Pipeline, not {checked.pipeline!r}")
    if checked.report is not None and not callable(checked.report):
        raise tilec.ArgumentError(f"the option `report` must be a function, not {checked.report!r}")
    return checked


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The backend that `torch.compile(model, backend="tilec")` calls. Public."""
    checked, graphs = _checked(options or {}, mode or "default"), None
    if checked.cuda_graphs:
        from tilec.torch_backend.cuda_graphs import CudaGraphs  # which takes a second or two

        graphs = CudaGraphs()
    route_attention(graph)

    def compile_part(kind: str, module: fx.GraphModule, inputs: Sequence[Any]) -> Boxed:
        if kind == "inference":
            move_constants(module)
            _return_mutated_inputs(module.graph)
        run = _compile(module, "backward" if kind == "backward" else "forward", checked)
        run = graphs.recording(run, module, inputs, kind) if graphs else run
        vars(run)["_boxed_call"] = True  # tells AOTAutograd to pass one list
        return run

    return aot_autograd(
        fw_compiler=lambda *given: compile_part("forward", *given),
        bw_compiler=lambda *given: compile_part("backward", *given),
        inference_compiler=lambda *given: compile_part("inference", *given),
        partition_fn=_partition,
        decompositions=_BEFORE_PARTITIONING,
        keep_inference_input_mutations=True,
    )(graph, example_inputs)


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    move_constants(joint)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _return_mutated_inputs(graph: fx.Graph) -> None:
    """In place of their new values, which then need no memory of their own."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, *sources = node.all_input_nodes
        if target.op == "placeholder" and sources and sources[0].op != "placeholder":
            graph.output_node().replace_input_with(sources[0], target)


@functools.lru_cache(maxsize=4096)
def _kernel(
    name: str, ir: str, backend: str | None, target: str | None, pipeline: tilec.Pipeline | None
) -> tilec.Kernel:
    """Cached, so that layers and graphs with the same IR share a kernel and its binaries."""
    return tilec.loads(ir, f"<{name}>.mlir")[name].using(backend=backend, target=target, pipeline=pipeline)


@functools.lru_cache(maxsize=4096)
def _launcher(kernel: tilec.Kernel) -> Callable[..., None]:
    def launch(**arguments: Any) -> None:
        kernel(**arguments)

    launch.__name__ = kernel.name
    return launch


def _compile(module: fx.GraphModule, direction: str, options: _Options) -> Boxed:
    def kernel_of(call: KernelCall) -> tilec.Kernel:
        backend = "gpu" if call.device.type == "cuda" else options.backend
        return _kernel(call.name, call.ir, backend, options.target, options.pipeline)

    translation = Translation(module)
    for name in ("flex_attention", "flex_attention_backward"):
        if name in translation.left:
            message = f"PyTorch runs {name}, with all its scores in memory, because {translation.left[name]}"
            warnings.warn(message, tilec.TileWarning, stacklevel=2)
    try:
        scheduled = schedule(
            translation.operations, _donated(module, translation) if direction == "backward" else ()
        )
        calls = [step for step in scheduled.steps if isinstance(step, KernelCall)]
        if options.report:
            sources, names = {call.name: call.source for call in calls}, [call.name for call in calls]
            options.report(Report(direction, sources, names, dict(translation.taken), translation.left))
        kernels = {kernel_of(call): call.sizes for call in calls}
        compiled = {
            kernel: sizes for kernel, sizes in kernels.items() if kernel.options.backend not in (None, "ref")
        }
        # To keep a backward graph's inputs for another try is to keep every activation.
        can_start_again = not scheduled.homes and (direction == "forward" or not compiled)
        for kernel, sizes in () if can_start_again else compiled.items():
            kernel.compile(**{name: int(size.subs(translation.hints)) for name, size in sizes.items()})
        ours = HostProgram(module, translation, scheduled).build(lambda call: _launcher(kernel_of(call)))
    except tilec.CompileError as error:
        if options.pipeline:  # a pass's errors must show
            raise
        return _instead(module, error)
    return _with_fallback(ours, module) if can_start_again and not options.pipeline else ours


def _donated(module: fx.GraphModule, translation: Translation) -> list[Buffer]:
    """The saved tensors that AOTAutograd lets it overwrite, and whose memory no other input shares."""
    inputs = module.graph.find_nodes(op="placeholder")
    storages = {x: StorageWeakRef(x.meta["val"].untyped_storage()) for x in inputs if x in translation.views}
    counts, given = Counter(storages.values()), (inputs[number] for number in get_donated_idxs() or ())
    return [
        translation.views[node].buffer for node in given if node in storages and counts[storages[node]] == 1
    ]


def _instead(module: fx.GraphModule, error: tilec.CompileError) -> Boxed:
    warnings.warn(f"PyTorch runs this graph, because of {error}", tilec.TileWarning, stacklevel=3)
    return lambda inputs: module(*inputs)


def _with_fallback(ours: Boxed, module: fx.GraphModule) -> Boxed:
    """Kernels are compiled at their first call. If the compiler refuses one, PyTorch runs the graph."""
    pytorchs: Boxed | None = None

    def run(inputs: list[Any]) -> Any:
        nonlocal pytorchs
        given = list(inputs)
        inputs.clear()
        if pytorchs is None:
            try:
                return ours(list(given))
            except tilec.CompileError as error:
                pytorchs = _instead(module, error)
        return pytorchs(given)

    return run
