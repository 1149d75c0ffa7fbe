"""The `ref` backend: the program before any pass, interpreted on host arrays in place."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tilec import reference
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.call import Addresses, Runner

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


def reference_runner(module: ModuleOp, binding: Binding, tile_size: Any) -> Runner:
    names = binding.signature.argument_names
    tiling = {} if tile_size is None else {"tile_size": tile_size}

    def run(addresses: Addresses) -> None:
        values: dict[str, Any] = dict(binding.values)
        for (name, array), address in zip(binding.arrays.items(), addresses):
            values[name] = array.strided.view(address)
        reference.run(module, [values[name] for name in names], unwritten=binding.fresh, **tiling)

    return run
