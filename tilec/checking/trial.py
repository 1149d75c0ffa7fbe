"""One kernel with fixed inputs, run in several ways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp

from tilec import reference
from tilec.abi.plan import Compiled
from tilec.api.inputs import Results, complete_inputs
from tilec.api.kernel import Kernel
from tilec.checking.judging import Judge
from tilec.errors import ArgumentError
from tilec.passes.pipeline import Pipeline
from tilec.runtime.binding.arguments import tensors_of
from tilec.runtime.binding.constants import name_arguments


class Trial:
    def __init__(self, kernel: Kernel, positional: Sequence[object], keywords: Mapping[str, object]) -> None:
        if not isinstance(kernel, Kernel):
            raise ArgumentError(f"this takes one kernel of `tilec.load`, not {type(kernel).__name__}")
        backend = "gpu" if kernel.options.backend == "gpu" else "sim"
        self.kernel, self.backend = kernel.using(backend=backend, tuning=False), backend
        named = name_arguments(kernel.declaration, positional, keywords)
        self.inputs = complete_inputs(kernel, named, kernel.options.seed)

    def compiled(self, pipeline: Pipeline | None) -> Compiled:
        return self.kernel.using(pipeline=pipeline).compile(**self.inputs.arguments)

    def compiled_results(self, pipeline: Pipeline | None) -> Results:
        return self.inputs.run(self.kernel.using(pipeline=pipeline))

    def interpreted_results(self, module: ModuleOp) -> Results:
        """What `ref` makes of the kernel's IR after some passes."""
        values = self.inputs.function_arguments()
        reference.run(module, list(values.values()), unwritten=values.keys() - self.inputs.arguments.keys())
        return {
            t.name: values[t.name] for t in tensors_of(self.inputs.instance.signature) if t.access != "in"
        }

    def judge(self, expected: Results) -> Judge:
        return Judge(self.inputs, expected, self.backend)
