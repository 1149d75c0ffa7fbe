"""A kernel as a PyTorch custom operator, for `Kernel.as_torch_op`.

`schema` declares it, `shapes` tells a tracer what it returns, and `gradients` joins a backward kernel to
autograd, or else `derived` the derived one.
"""

from __future__ import annotations

import collections
import hashlib
import importlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilec.api.compile_cache import KernelCache
from tilec.api.derived import Pairs
from tilec.errors import ArgumentError
from tilec.runtime.call import returned_as_one
from tilec.torch_op.derived import DerivedGradients
from tilec.torch_op.gradients import Backward, Gradients
from tilec.torch_op.schema import Schema
from tilec.torch_op.shapes import output_types

__all__ = ["Backward", "Schema", "make_operator"]

_MADE: collections.Counter[str] = collections.Counter()


def make_operator(
    run: Callable[..., Any], kernel_cache: KernelCache, name: str | None, derivative: Backward | Pairs
) -> Any:
    """`run` calls the kernel."""
    try:
        torch: Any = importlib.import_module("torch")
    except ImportError as error:
        raise ArgumentError(f"a custom operator needs PyTorch: {error}", hint="pip install torch") from None
    if name is not None and not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", str(name), re.ASCII):
        raise ArgumentError(f"an operator's name is like 'mylib::matmul', not {name!r}")
    schema = Schema(kernel_cache)
    backward = derivative if isinstance(derivative, Backward) else None
    gradients = backward and Gradients(schema, backward)

    forward_mode = importlib.import_module("torch.autograd.forward_ad")

    def arguments(positional: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        # PyTorch would take the derivative to be 0, and hides from an operator which tensors have one.
        if getattr(forward_mode, "_current_level", -1) >= 0:
            raise ArgumentError(
                f"`{kernel_cache.declaration.name}` has no forward-mode derivative",
                kernel_cache.declaration.place,
                "wrap the kernel in a `torch.autograd.Function` that has a `jvp`",
            )
        return schema.named(positional, keywords)

    def real(*positional: Any, **keywords: Any) -> Any:
        return run(**arguments(positional, keywords))

    def fake(*positional: Any, **keywords: Any) -> Any:
        named = arguments(positional, keywords)
        device = next(named[name].device for name in schema.inputs if name in named)
        return returned_as_one(
            [
                torch.empty(shape, dtype=getattr(torch, dtype.numpy.name), device=device)
                for shape, dtype in output_types(kernel_cache, named)
            ]
        )

    name = name or _new_name(kernel_cache, backward)
    operator = torch.library.custom_op(name, real, mutates_args=schema.updated, schema=str(schema))
    operator.register_fake(fake)
    if gradients:
        operator.register_autograd(gradients.compute, setup_context=gradients.save)
    elif isinstance(derivative, Pairs):
        DerivedGradients(torch, operator, name, schema, derivative)  # the operator keeps it
    return operator


def _new_name(kernel_cache: KernelCache, backward: Backward | None) -> str:
    """PyTorch's own disk caches know an operator by its name alone, so another source gets another name."""
    digest = hashlib.sha256(
        f"{kernel_cache.program.digest} {backward and backward.identity}".encode()
    ).hexdigest()
    stem = f"{re.sub(r'[^A-Za-z0-9]', '_', kernel_cache.declaration.name)}_{digest[:12]}"
    _MADE[stem] += 1
    return f"tilec::{stem}_{_MADE[stem]}"
