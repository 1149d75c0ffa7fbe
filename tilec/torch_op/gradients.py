"""Joins a backward kernel to autograd, by the names of its parameters.

`x` is the forward kernel's input, scalar or output `x`. `dx`, `d_x` or `grad_x` is the gradient of `x`: a
parameter if `x` is an output, and an `out` if `x` is an input.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import scalars_of
from tilec.torch_op.schema import Schema
from tilec.torch_op.shapes import instance_for, sizes_for

_PREFIXES = ("d", "d_", "grad_")


@dataclass(frozen=True)
class Backward:
    operator: Callable[..., Any]
    schema: Schema

    @property
    def identity(self) -> str:
        return f"{self.schema.kernel_cache.declaration.name} {self.schema.kernel_cache.program.digest}"


def _differentiated(name: str, among: Collection[str]) -> str | None:
    return next((other for other in among for prefix in _PREFIXES if name == prefix + other), None)


class Gradients:
    def __init__(self, forward: Schema, backward: Backward) -> None:
        self._forward, self._backward = forward, backward
        self._name, declaration = (
            forward.kernel_cache.declaration.name,
            backward.schema.kernel_cache.declaration,
        )
        for schema in (forward, backward.schema):
            if schema.updated:
                raise ArgumentError(
                    f"`{schema.updated[0]}` is `inout`, and autograd cannot follow an update in place",
                    schema.kernel_cache.declaration.place,
                )
        tensors = [*forward.inputs, *forward.outputs]
        self._saved = [name for name in backward.schema.inputs if name in tensors]
        self._incoming: dict[str, str] = {}  # for a parameter, the output whose gradient it takes
        self._outgoing: list[str] = []  # for each `out`, the input whose gradient it is
        for name in backward.schema.inputs:
            if name not in tensors:
                if (output := _differentiated(name, forward.outputs)) is None:
                    raise ArgumentError(
                        f"`{name}` is neither a tensor of `{self._name}` nor the gradient of an output",
                        declaration.place,
                        f"the gradient of `{forward.outputs[0]}` is named `d{forward.outputs[0]}`",
                    )
                self._incoming[name] = output
        for name in backward.schema.outputs:
            found = _differentiated(name, forward.inputs)
            if found is None or found in self._outgoing:
                raise ArgumentError(
                    f"`{name}` is not the one gradient of an input of `{self._name}`",
                    declaration.place,
                    f"the gradient of `{forward.inputs[0]}` is named `d{forward.inputs[0]}`",
                )
            self._outgoing.append(found)
        if not self._incoming:
            raise ArgumentError(f"`{declaration.name}` takes the gradient of no output", declaration.place)

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        named = self._forward.named(inputs, keyword_only_inputs or {})
        outputs = dict(zip(self._forward.outputs, output if isinstance(output, tuple | list) else [output]))
        for name in self._forward.inputs:
            if name in named and named[name].requires_grad and name not in self._outgoing:
                raise ArgumentError(
                    f"`{name}` requires a gradient, but the backward kernel has no `out d{name}`",
                    self._backward.schema.kernel_cache.declaration.place,
                    f"pass {name}.detach()",
                )
        ctx.save_for_backward(*[(named | outputs).get(name) for name in self._saved])
        ctx.mark_non_differentiable(
            *[t for name, t in outputs.items() if name not in self._incoming.values()]
        )
        ctx.numbers = self._shared_numbers(named)

    def _shared_numbers(self, named: Mapping[str, Any]) -> dict[str, Any]:
        """The forward call's scalars, sizes and constants, defaults too, that the backward kernel has."""
        kernel_cache, backward = self._forward.kernel_cache, self._backward.schema
        instance, its_own = instance_for(kernel_cache, named), backward.kernel_cache.declaration
        numbers = {
            **instance.signature.constants,
            **{s.name: named.get(s.name, s.default) for s in scalars_of(instance.signature)},
            **sizes_for(kernel_cache, instance.signature, named),
        }
        wanted = {*backward.positional, *backward.keywords} - {*backward.inputs, *its_own.tunables}
        return {name: value for name, value in numbers.items() if name in wanted}

    def compute(self, ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        of_outputs = dict(zip(self._forward.outputs, gradients))
        named = {name: of_outputs[output] for name, output in self._incoming.items()}
        named |= dict(zip(self._saved, ctx.saved_tensors)) | ctx.numbers
        positional = [named.pop(name, None) for name in self._backward.schema.positional]
        results = self._backward.operator(*positional, **named)
        of_inputs = dict(zip(self._outgoing, results if isinstance(results, tuple | list) else [results]))
        wanted = zip(self._forward.positional, ctx.needs_input_grad)  # an input that was left out takes none
        return tuple(of_inputs.get(name) if is_wanted else None for name, is_wanted in wanted)
