"""What autograd and JAX need of a call's derived kernels. `api/derived.py` provides it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilec.abi.signature import Derivation, Signature, TensorParameter
from tilec.errors import ArgumentError, Error
from tilec.runtime.binding.arguments import tensors_of

Names = tuple[str, ...]


@dataclass(frozen=True)
class Pair:
    """Two kernels that take all their arguments by keyword, the sizes too."""

    derivation: Derivation
    forward: Callable[..., Any]
    backward: Callable[..., Any]

    @cached_property
    def results(self) -> list[str]:
        """Of the forward kernel: the kernel's own, then the saved ones."""
        return outputs_of(self.derivation.forward)

    @cached_property
    def kept(self) -> list[str]:
        """The forward kernel's tensors that the backward one reads."""
        incoming = self.derivation.output_gradients.values()
        return [
            t.name
            for t in tensors_of(self.derivation.backward)
            if t.access == "in" and t.name not in incoming
        ]

    def for_passed(self, outputs: Sequence[TensorParameter]) -> Pair:
        """Itself, if it is right for a call that passes these."""
        for tensor in outputs:
            if tensor.name in self.derivation.read_early:
                message = f"`{tensor.name}` was passed to be written, and the kernel may read what it held"
                raise ArgumentError(
                    message, tensor.place, "let the call allocate it, or declare it with `= 0`"
                )
        return self

    def run_forward(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.results, _as_tuple(self.forward(**arguments), len(self.results))))

    def run_backward(self, arguments: Mapping[str, Any], gradients: Mapping[str, Any]) -> dict[str, Any]:
        """From the gradient of each output to that of each input, both under the tensor's own name."""
        incoming = {name: gradients[output] for output, name in self.derivation.output_gradients.items()}
        inputs = self.derivation.input_gradients
        return dict(zip(inputs, _as_tuple(self.backward(**incoming, **arguments), len(inputs))))


# From the inputs that need gradients, and the outputs that have one, or None for all. It raises an Error.
Derive = Callable[[Names, Names | None], Pair]


def outputs_of(signature: Signature) -> list[str]:
    return [tensor.name for tensor in tensors_of(signature) if tensor.access == "out"]


def _as_tuple(returned: Any, count: int) -> Sequence[Any]:
    return [returned] if count == 1 else returned or ()


def narrowed(pair: Pair, derive: Derive, outputs: Collection[str]) -> Pair:
    """The pair for the gradients of just these outputs, if it can do with what `pair` has kept."""
    whole = pair.derivation
    if len(outputs) == len(whole.output_gradients):
        return pair
    try:
        other = derive(tuple(whole.input_gradients), tuple(outputs))
    except Error:
        return pair
    means_the_same = other.derivation.digest == whole.digest or not other.derivation.saved
    return other if means_the_same and set(other.kept) <= set(pair.kept) else pair
