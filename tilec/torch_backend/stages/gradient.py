"""Attention's backward pass, as `tilec.gradients` derives it from the forward stage's model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp

import tilec
from tilec import dtypes
from tilec.abi.signature import Signature
from tilec.dialects import tile
from tilec.dialects.build import Builder
from tilec.dialects.queries import kernels_in
from tilec.dialects.types import Tensor, TensorType
from tilec.gradients import Pair, differentiate
from tilec.ir.interface import with_interface
from tilec.ir.program import IrProgram
from tilec.torch_backend.operations import Buffer, View
from tilec.torch_backend.stages.attention import BAND, CLEARING, Attention
from tilec.torch_backend.stages.standalone import Standalone
from tilec.torch_backend.writer import KernelCall, Writer, with_digest


@dataclass(eq=False)
class Gradient(Standalone):
    model: Attention  # its results are only described: nothing reads or writes them
    wrt: Sequence[int]  # for each result, which of the model's reads it is the gradient of
    given: Sequence[View]  # the gradients of the model's results
    known: Mapping[str, View]  # the forward's result and statistics, and any band, by the model's names

    @staticmethod
    def of(
        model: Attention, results: Mapping[int, Buffer], given: Sequence[View], known: Mapping[str, View]
    ) -> Gradient:
        reads = (*model.reads, *given, *known.values())
        return Gradient(reads, tuple(results.values()), model, list(results), given, known)

    def write(self, writer: Writer) -> None:
        raise AssertionError("it is a kernel by itself, which `call` gives")

    def call(self) -> KernelCall:
        # One tensor may be both keys and values, and each has a gradient.
        reads = [replace(view, buffer=copy.copy(view.buffer)) for view in self.model.reads]
        model = replace(self.model, reads=tuple(reads), origin=self.origin)
        forward = Writer([model], (), {}).finish()
        declared = forward.inputs | forward.outputs
        names = {view.buffer: name for name, view in declared.items()}
        wrt = tuple(names[reads[number].buffer] for number in self.wrt)
        name, ir, pair = _derived(forward.name, forward.ir, self.origin, wrt)

        def ordered(view: View, like: View) -> View:
            return view.dims(like.memory_order)

        result = model.results[0].whole
        views = {**self.known, "o": ordered(self.known["o"], result)}
        views |= {name: self.known[name.removeprefix("saved_")] for name in pair.saved}
        for own, real in zip(reads, self.model.reads):
            if own.buffer in names:
                views[names[own.buffer]] = replace(declared[names[own.buffer]], buffer=real.buffer)
        for buffer, view in zip(model.results, self.given):
            views[pair.output_gradients[names[buffer]]] = ordered(view, buffer.whole)
        outputs = {
            pair.input_gradients[name]: ordered(buffer.whole, reads[number])
            for name, number, buffer in zip(wrt, self.wrt, self.results)
        }
        inputs = {name: views[name] for name in pair.backward[1].argument_names if name in views}
        return replace(forward, name=name, ir=ir, inputs=inputs, outputs=outputs)


@functools.lru_cache(maxsize=256)
def _derived(name: str, ir: str, stem: str, wrt: tuple[str, ...]) -> tuple[str, str, Pair]:
    pair = differentiate(*IrProgram(ir, f"<{name}>.mlir").build(name, {}), wrt)
    if more := {name.removeprefix("saved_") for name in pair.saved} - set(Attention.STATISTICS):
        raise tilec.CompileError(f"the gradient of this attention needs `{min(more)}` from its forward pass")
    return *with_digest(_with_band_in_memory(*pair.backward), stem), pair


def _with_band_in_memory(module: ModuleOp, signature: Signature) -> ModuleOp:
    """Only the GPU knows the band. But the derivation turns a loop round only if parameters bound it.

    They have 32 bits in memory, which proves that no position overflows.
    """
    module = with_interface(module, signature)
    kernel = next(kernels_in(module))
    for name, scalar in zip(signature.argument_names, kernel.args):
        if name in (*BAND, *CLEARING):
            tensor = kernel.body.block.insert_arg(TensorType(Tensor(dtypes.i32, ())), scalar.index)
            for stage in tile.stages_in(kernel):
                builder = Builder(stage.body.block, stage.body.block.first_op, stage.location)
                zero = builder.constant(0, dtypes.i32)
                loaded = builder.cast(
                    builder.add(tile.LoadOp(tensor, [], zero, zero.type)).result, dtypes.i64
                )
                scalar.replace_uses_with_if(loaded, lambda use, at=stage: at.is_ancestor(use.operation))
            kernel.body.block.erase_arg(scalar)
            tensor.name_hint = name
    kernel.update_function_type()
    return module
