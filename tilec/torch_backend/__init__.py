"""`torch.compile(model, backend="tilec")`. The names in `__all__` are public.

A graph goes this way, and reaches the compiler as IR:

    attention       routes `scaled_dot_product_attention` to one operator, before autograd
    host_constants  moves what a model computes from constants on the CPU to the GPU
    translation     ATen nodes to `operations`, by the `rules` that the `recorder` applies
    scheduling      operations to `stages`, with loop nests from `loop_fusion`; stages to kernels
    placement       mutated inputs' new values into their own memory
    writer          a kernel's parameters and IR
    host            the function that calls the kernels, and PyTorch for the rest
"""

import torch
import torch._dynamo

from tilec.torch_backend.compiling import Report, compile_graph

__all__ = ["Report", "compile_graph"]

# An installed tilec has an entry point, and Dynamo refuses a name that is registered twice.
if "tilec" not in torch.compiler.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(compile_graph, name="tilec")
