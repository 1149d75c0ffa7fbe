"""The two kernels: the forward with the stores of what it saves, and the backward from its stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, FunctionType, ModuleOp, StringAttr
from xdsl.ir import Block, Operation, Region, SSAValue

from tilec.abi.signature import ScalarParameter, Signature, TensorParameter
from tilec.abi.sizes import Size
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import ops_in, values_in
from tilec.dialects.types import (
    Axis,
    AxisAttr,
    Tensor,
    TensorType,
    dtype_of,
    extents_of,
    is_tile,
    retype,
    value_type,
)
from tilec.errors import Place
from tilec.gradients import building as b
from tilec.gradients.graph import Buffer, Node, Source, Task, Write, make
from tilec.gradients.keeping import Save
from tilec.gradients.memory import Version, replaces_all
from tilec.gradients.reading import Forward
from tilec.gradients.whole import filling
from tilec.gradients.writing import Kernel, Writer
from tilec.transforms.dce import remove_dead_code

Parameter = TensorParameter | ScalarParameter


class Names:
    """Hands out names that no parameter has."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def new(self, wanted: str) -> str:
        wanted = wanted if wanted.isidentifier() else "part"
        name = next(
            x
            for x in itertools.chain([wanted], (f"{wanted}{n}" for n in itertools.count(2)))
            if x not in self._taken
        )
        self._taken.add(name)
        return name

    def of_gradient(self, tensor: str) -> str:
        """One of those that an operator's `backward=` knows."""
        usual = (f"{prefix}{tensor}" for prefix in ("d", "d_", "grad_"))
        return self.new(next((x for x in usual if x not in self._taken), f"d{tensor}"))


def _type_of(buffer: Buffer) -> TensorType:
    return TensorType(Tensor(buffer.dtype, buffer.shape))


def _arguments(kernel: func.FuncOp, signature: Signature) -> dict[Node, SSAValue]:
    named = zip(signature.argument_names, kernel.args)
    scalars = ((name, x) for name, x in named if not isinstance(x.type, TensorType))
    return {make("argument", (), (name, name in signature.sizes), dtype_of(x)): x for name, x in scalars}


def _finished(module: ModuleOp, kernel: func.FuncOp, signature: Signature) -> tuple[ModuleOp, Signature]:
    kernel.sym_name = StringAttr(signature.name)
    kernel.function_type = FunctionType.from_lists(list(kernel.body.block.arg_types), [])
    kernel.attributes["names"] = ArrayAttr(map(StringAttr, signature.argument_names))
    for name, argument in zip(signature.argument_names, kernel.args):
        argument.name_hint = name if SSAValue.is_valid_name(name) else None
    extents = (extent for value in values_in(kernel) for extent in extents_of(value))
    symbols = frozenset(name for extent in extents if isinstance(extent, Size) for name in extent.symbols)
    example = {name: value for name, value in signature.example.items() if name in signature.argument_names}
    module.verify()
    return module, replace(signature, extent_symbols=symbols, tunables={}, example=example)


def forward_kernel(
    module: ModuleOp,
    signature: Signature,
    forward: Forward,
    temps: Sequence[Version],
    saves: Mapping[Buffer, Save],
    place: Place,
) -> tuple[ModuleOp, Signature]:
    """Changes the module, which `forward` was read from. The `temps` and the `saves` become outputs."""
    kernel, block = forward.kernel, forward.kernel.body.block
    tensors = {
        version.buffer: version.tensor for stage in forward.stages for version in stage.versions.values()
    }
    tensors |= {version.buffer: version.tensor for version in forward.inputs.values()}
    arguments, parameters = _arguments(kernel, signature), list(signature.parameters)
    for buffer in (*(version.buffer for version in temps), *saves):
        argument = block.insert_arg(_type_of(buffer), len(parameters))
        parameters.append(TensorParameter(buffer.name, "out", buffer.dtype, buffer.shape, place))
        if (temp := tensors.get(buffer)) is not None:
            temp.replace_all_uses_with(argument)
            tensors = {key: argument if tensor is temp else tensor for key, tensor in tensors.items()}
            assert isinstance(temp.owner, Operation)
            temp.owner.detach()
        tensors[buffer] = argument
    for source in dict.fromkeys(source for buffer in saves for source in buffer.pins):
        pin(forward, source)
    shared = Kernel(tensors, {op.axis.data.name for op in ops_in(kernel, tile.RangeOp)})
    for buffer, save in saves.items():
        _store(
            Writer(shared, Builder.after_definition(save.origin.value), values=dict(arguments)),
            forward,
            buffer,
            save,
        )
    # No output may be left with elements that nothing wrote.
    first = next((op for op in block.ops if tile.stages_in(op)), None)
    top = Writer(shared, Builder(block, first, kernel.location), values=arguments)
    partial = [version.buffer for version in temps if not any(map(replaces_all, version.history))]
    fills = [
        filling(x) for x in (*partial, *(buffer for buffer, save in saves.items() if not save.layout.is_full))
    ]
    grids = dict.fromkeys(task.grid for task in fills)
    merged = [Task(grid, tuple(task.writes[0] for task in fills if task.grid == grid)) for grid in grids]
    top.stages(merged, signature.name)
    return _finished(
        module, kernel, replace(signature, name=f"{signature.name}_forward", parameters=tuple(parameters))
    )


def pin(forward: Forward, source: Source) -> None:
    cut = forward.counters[source]
    assert isinstance(cut, tile.RangeOp)
    old, new = cut.axis.data, Axis(cut.axis.data.name, source.size or source.fitting_size)
    for op in forward.kernel.walk():
        if isinstance(op, tile.RangeOp | tile.CountOp) and op.axis.data == old:
            op.axis = AxisAttr(new)
    for value in filter(is_tile, values_in(forward.kernel)):
        retype(value, value_type(dtype_of(value), [new if e == old else e for e in extents_of(value)]))


def _store(writer: Writer, forward: Forward, buffer: Buffer, save: Save) -> None:
    origin, access = save.origin, save.layout.access
    for level in origin.scope:
        counter = forward.counters[level.source]
        if isinstance(counter, tile.RangeOp):
            writer.axes[level] = counter.axis.data
            writer.values |= {
                level.start: counter.start,
                level.stop: counter.stop,
                level.number: counter.number,
            }
            writer.values |= {level.low: counter.low}
        else:
            writer.values[level.start] = counter
    saved = make("saved", (), buffer, dtype_of(origin.value), access.extents)
    writer.values[saved] = origin.value
    writer.write(
        Write("store", buffer, origin.scope, access, b.cast(saved, buffer.dtype), writer.builder.location)
    )


def backward_kernel(
    signature: Signature,
    forward: Forward,
    parameters: Sequence[tuple[Parameter, Sequence[Buffer]]],
    stages: Sequence[Task],
    temps: Sequence[Buffer],
) -> tuple[ModuleOp, Signature]:
    """Each parameter comes with the buffers that it holds."""
    signature = replace(
        signature, name=f"{signature.name}_backward", parameters=tuple(x for x, _ in parameters)
    )
    types = [
        TensorType(Tensor(x.dtype, x.shape)) if isinstance(x, TensorParameter) else value_type(x.dtype)
        for x in signature.parameters
    ]
    block = Block(arg_types=[*types, *(value_type(b.constant(0).dtype) for _ in signature.sizes)])
    kernel = func.FuncOp(signature.name, (block.arg_types, ()), Region(block))
    module = ModuleOp([kernel])
    module.location = kernel.location = forward.kernel.location
    tensors: dict[Buffer, SSAValue] = {
        x: argument for (_, own), argument in zip(parameters, block.args) for x in own
    }
    writer = Writer(
        Kernel(tensors), Builder(block, None, kernel.location), values=_arguments(kernel, signature)
    )
    for holds, message in forward.requirements:
        writer.builder.add(tile.RequireOp(writer.value(holds), message))
    for buffer in temps:
        temp = tensors[buffer] = writer.builder.add(tile.TempOp(buffer.name, _type_of(buffer))).result
        temp.name_hint = buffer.name if SSAValue.is_valid_name(buffer.name) else None
    writer.stages(stages, signature.name)
    writer.builder.add(func.ReturnOp())
    remove_dead_code(kernel)
    return _finished(module, kernel, signature)
