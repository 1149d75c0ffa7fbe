"""From Dynamo's graph to a function, by way of AOTAutograd, which gives a forward and a backward graph."""

from __future__ import annotations

import difflib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

import tilec
from tilec.torch_backend.attention import route_attention
from tilec.torch_backend.host import Boxed, HostProgram
from tilec.torch_backend.scheduling import schedule
from tilec.torch_backend.translation import Translation
from tilec.torch_backend.writer import KernelText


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


def _checked(options: Mapping[str, Any], mode: str | None) -> _Options:
    names = [field.name for field in fields(_Options)]
    if mode not in (None, "default"):
        hint = "to use CUDA graphs, capture a call of the compiled model with torch.cuda.graph"
        raise tilec.ArgumentError(f"the backend `tilec` has no mode {mode!r}", hint=hint)
    for name in options.keys() - names:
        close = difflib.get_close_matches(str(name), names, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"it has {', '.join(names)}"
        raise tilec.ArgumentError(f"the backend `tilec` has no option `{name}`", hint=hint)
    checked = _Options(**options)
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
    checked = _checked(options or {}, mode)
    route_attention(graph)
    return aot_autograd(
        fw_compiler=lambda module, _: _compile(module, "forward", checked),
        bw_compiler=lambda module, _: _compile(module, "backward", checked),
        partition_fn=min_cut_rematerialization_partition,
    )(graph, example_inputs)


@functools.lru_cache(maxsize=4096)
def _launcher(
    name: str, source: str, backend: str | None, target: str | None, pipeline: tilec.Pipeline | None
) -> Callable[..., None]:
    """Cached, so that layers and graphs with the same text share a kernel and its binaries."""
    kernel = tilec.loads(source, f"<{name}>")[name].using(backend=backend, target=target, pipeline=pipeline)

    def launch(**arguments: Any) -> None:
        kernel(**arguments)

    launch.__name__ = name
    return launch


def _compile(module: fx.GraphModule, direction: str, options: _Options) -> Boxed:
    translation = Translation(module.graph)
    steps = schedule(translation.operations)
    texts = [step for step in steps if isinstance(step, KernelText)]
    if options.report:
        kernels, calls = {text.name: text.source for text in texts}, [text.name for text in texts]
        options.report(Report(direction, kernels, calls, dict(translation.taken), translation.left))

    def load(text: KernelText, device: torch.device) -> Callable[..., None]:
        backend = "gpu" if device.type == "cuda" else options.backend
        return _launcher(text.name, text.source, backend, options.target, options.pipeline)

    ours = HostProgram(module, translation, steps).build(load)
    run = ours if options.pipeline else _with_fallback(ours, module, direction)  # a pass's errors must show
    vars(run)["_boxed_call"] = True  # tells AOTAutograd to pass one list
    return run


def _with_fallback(ours: Boxed, pytorchs: fx.GraphModule, direction: str) -> Boxed:
    """Kernels are compiled at their first call. If the compiler refuses one, PyTorch runs the graph."""
    has_run = has_failed = False

    def run(inputs: list[Any]) -> Any:
        nonlocal has_run, has_failed
        if has_run and direction == "backward":  # to keep its inputs is to keep every activation
            return ours(inputs)
        if not has_failed:
            try:
                outputs = ours(list(inputs))
            except tilec.CompileError as error:
                warnings.warn(f"PyTorch runs this graph, because of {error}", tilec.TileWarning, stacklevel=2)
                has_failed = True
            else:
                has_run = True
                return outputs
        return pytorchs(*inputs)

    return run
