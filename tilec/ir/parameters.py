"""Changes the order of a kernel's parameters, and adds ones that it does not use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr

from tilec.abi.signature import ScalarParameter, Signature, TensorParameter
from tilec.dialects import tile
from tilec.dialects.queries import kernels_in
from tilec.dialects.types import Tensor, TensorType, value_type


def with_parameters(
    module: ModuleOp, signature: Signature, parameters: Sequence[TensorParameter | ScalarParameter]
) -> tuple[ModuleOp, Signature]:
    """A copy that has these parameters, among which are all its own."""
    module = module.clone()
    (kernel,) = kernels_in(module)
    block, old = kernel.body.block, dict(zip(tile.argument_names(kernel), kernel.args))
    for position, p in enumerate(parameters):
        is_tensor = isinstance(p, TensorParameter)
        argument = block.insert_arg(
            TensorType(Tensor(p.dtype, p.shape)) if is_tensor else value_type(p.dtype), position
        )
        if p.name in old:
            argument.name_hint = old[p.name].name_hint
            old[p.name].replace_all_uses_with(argument)
            block.erase_arg(old[p.name])
    signature = replace(signature, parameters=tuple(parameters))
    kernel.attributes["names"] = ArrayAttr(map(StringAttr, signature.argument_names))
    kernel.update_function_type()
    return module, signature
