"""Derives a kernel's backward pass, as a transformation from the tile dialect to the tile dialect.

`reading` turns the kernel into a graph. `versions` goes through its stages in reverse, and `reverse` through
each stage's values. `placing` finds a nest for each sum into a tensor, `schedule` orders those, and `kernels`
writes the IR.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilec import dtypes
from tilec.abi.signature import Signature, TensorParameter
from tilec.abi.sizes import Size
from tilec.dialects.queries import kernels_in
from tilec.errors import ArgumentError, CompileError
from tilec.gradients.breaks import remove_breaks
from tilec.gradients.graph import Buffer, current, new_graph, refusal
from tilec.gradients.kernels import Names, Parameter, backward_kernel, forward_kernel, pin
from tilec.gradients.reading import Forward, read
from tilec.gradients.schedule import stages_for
from tilec.gradients.tilings import shifting_work
from tilec.gradients.versions import Backward
from tilec.system.recursion import room_to_recurse

__all__ = ["Pair", "differentiate"]

_FRAMES = 30_000  # the graph is walked by recursion, and is as deep as the longest chain of operations


@dataclass(frozen=True)
class Pair:
    """`K_forward` takes K's parameters, and then has the `saved` outputs.

    `K_backward` takes the outputs' gradients, then K's scalars and those of `K_forward`'s tensors that it
    reads, under the same names, and has the inputs' gradients as its outputs. Both have all of K's sizes.
    """

    forward: tuple[ModuleOp, Signature]
    backward: tuple[ModuleOp, Signature]
    saved: tuple[str, ...]
    output_gradients: Mapping[str, str]  # by the output's name
    input_gradients: Mapping[str, str]
    read_early: tuple[str, ...]  # outputs whose first contents it may read, which it takes for zeros
    added_spans: tuple[Size | None, ...]  # as in `Derivation`


def differentiate(
    module: ModuleOp,
    signature: Signature,
    wrt: Sequence[str] | None = None,
    of: Sequence[str] | None = None,
    unordered: bool = False,
) -> Pair:
    """The gradients of the inputs `wrt`, from those of the outputs `of`; by default, of all that hold floats.

    With `unordered`, sums may go by atomics where that saves products.
    """
    tensors = [x for x in signature.parameters if isinstance(x, TensorParameter)]
    for parameter in (x for x in tensors if x.access == "inout"):
        message = f"the gradient of a kernel with an `inout` tensor, such as `{parameter.name}`, is not built"
        raise CompileError(message, parameter.place, "read one tensor and write another")
    inputs, outputs = _chosen(signature, tensors, "in", wrt), _chosen(signature, tensors, "out", of)
    with new_graph(), room_to_recurse(_FRAMES):
        try:
            return _derive(module.clone(), signature, inputs, outputs, unordered)
        except RecursionError:
            raise refusal("this chain of operations is too long to differentiate") from None


def _chosen(
    signature: Signature, tensors: Sequence[TensorParameter], access: str, names: Sequence[str] | None
) -> list[TensorParameter]:
    floats = [x for x in tensors if x.access == access and x.dtype.is_float]
    for x in (x for x in floats if x.dtype is dtypes.f8e8m0 and access == "in"):
        if x.name in (names or ()):
            raise ArgumentError(f"`{x.name}` is f8e8m0, which has no sign and no 0 for a gradient", x.place)
        names = [other.name for other in floats if other.dtype is not x.dtype] if names is None else names
    what = "input" if access == "in" else "output"
    for name in names or ():
        if all(x.name != name for x in floats):
            hint = f"it has {', '.join(x.name for x in floats)}" if floats else None
            raise ArgumentError(
                f"{signature.name} has no {what} `{name}` that is a tensor of floats", hint=hint
            )
    chosen = [x for x in floats if names is None or x.name in names]
    if not chosen:
        raise ArgumentError(f"a gradient of {signature.name} needs an {what} that is a tensor of floats")
    return chosen


def _read_pinned(kernel: func.FuncOp, inputs: Sequence[str], sizes: Sequence[str]) -> Forward:
    """First it gives a `size=` to the tiles that both kernels must cut alike."""
    forward = read(kernel, inputs, sizes)
    levels = [level for stage in forward.stages for level in shifting_work(stage.writes)]
    for level in levels:
        pin(forward, level.source)
    return read(kernel, inputs, sizes) if levels else forward


def _derive(
    module: ModuleOp,
    signature: Signature,
    inputs: Sequence[TensorParameter],
    outputs: Sequence[TensorParameter],
    unordered: bool,
) -> Pair:
    kernel, names = next(kernels_in(module)), Names(signature.argument_names)
    current().location = kernel.location
    remove_breaks(kernel)
    arguments = dict(zip(signature.argument_names, kernel.args))
    tensors = [x for x in signature.parameters if isinstance(x, TensorParameter)]
    given, wanted = (
        {x.name: Buffer(names.of_gradient(x.name), x.dtype, x.shape) for x in own}
        for own in (outputs, inputs)
    )
    forward = _read_pinned(kernel, [x.name for x in tensors if x.access == "in"], signature.sizes)
    backward = Backward(
        forward,
        {arguments[name]: buffer for name, buffer in wanted.items()},
        {arguments[name]: buffer for name, buffer in given.items()},
        [arguments[x.name] for x in tensors if x.access == "out"],
        unordered,
    )
    stages, buffers = stages_for(list(wanted.values()))
    for source in (source for buffer in buffers for source in buffer.pins):
        source.is_pinned = True

    kept = [version for buffer, version in backward.kept.items() if buffer in buffers]
    temps = [version for version in kept if version.tensor not in arguments.values()]
    saves = {buffer: save for buffer, save in backward.saves.items() if buffer in buffers}
    saved = [*(version.buffer for version in temps), *saves]
    own = [buffer for buffer in buffers if buffer.tasks and buffer not in wanted.values()]
    for buffer in (*saved, *own):  # a saved variable's own name stays free for it
        is_variable = buffer in saves and buffer.name != "saved"
        buffer.name = names.new(f"saved_{buffer.name}" if is_variable else buffer.name)

    def like(model: TensorParameter, buffer: Buffer, access: str) -> tuple[Parameter, list[Buffer]]:
        return replace(model, name=buffer.name, dtype=buffer.dtype, shape=buffer.shape, access=access), [
            buffer
        ]

    parameters = [like(x, given[x.name], "in") for x in outputs]
    for x in signature.parameters:
        if not isinstance(x, TensorParameter):
            parameters.append((x, []))
        else:
            parameters += [
                like(x, version.buffer, "in") for version in kept if version.tensor is arguments[x.name]
            ]
    parameters += [like(outputs[0], buffer, "in") for buffer in saved]
    parameters += [like(x, wanted[x.name], "out") for x in inputs]
    derived = backward_kernel(signature, forward, parameters, stages, own)
    return Pair(
        forward_kernel(module, signature, forward, temps, saves, outputs[0].place),
        derived,
        tuple(buffer.name for buffer in saved),
        {name: buffer.name for name, buffer in given.items()},
        {name: buffer.name for name, buffer in wanted.items()},
        tuple(x.name for x in tensors if x.access == "out" and arguments[x.name] in forward.read_early),
        tuple(current().added_spans),
    )
