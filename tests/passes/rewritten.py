"""Runs a kernel so that a pass on the tile dialect is tested on every backend, `ref` included."""

import numpy as np

import tilec
from tilec import reference
from tilec.dialects import new_context, tile
from tilec.passes.rewriting import kernels_in
from tilec.passes.tile.fuse_stages import UNFUSED, FuseStages
from tilec.passes.tile.specialize import attach_variant
from tilec.runtime.binding.arguments import bind
from tilec.runtime.binding.constants import describe_tensors, name_arguments


def surrounded(array):
    """A copy that is a view into a larger array of NaN, or of 99 for integers."""
    outside = 99 if array.dtype.kind in "iu" else np.nan
    view = np.full([length + 16 for length in array.shape], outside, array.dtype)[
        tuple(slice(8, 8 + length) for length in array.shape)
    ]
    view[...] = array
    return view


class Rewritten:
    """The kernel `f` of a program after some passes, for these arguments, which include its outputs."""

    def __init__(self, source, passes, *positional, **keywords):
        self.kernel = tilec.loads(source).f
        self.named = name_arguments(self.kernel.declaration, positional, keywords)
        call = self.kernel.classify(positional, keywords)  # with no picks, as in exported C
        instance, variant = call.instance, call.variant
        self.signature, self.module = instance.signature, instance.module.clone()
        attach_variant(next(kernels_in(self.module)), variant)
        for step in passes:
            step.apply(new_context(), self.module)
            self.module.verify()

    def run(self, backend, tile_size=reference.SECOND_TILING):
        """`ref` would run the program as it was written, so it is given the rewritten one."""
        if backend != "ref":
            self.kernel.using(backend=backend)(**self.named)
            return
        declaration = self.kernel.declaration
        binding = bind(declaration, self.signature, self.named, describe_tensors(declaration, self.named))
        values = {**binding.values, **self.named}
        names = [*(parameter.name for parameter in self.signature.parameters), *self.signature.sizes]
        reference.run(self.module, [values[name] for name in names], tile_size)


def reasons(source, **sizes):
    """Why each stage that `fuse-stages` leaves stays apart, at these sizes; "" if it need not."""
    module = Rewritten(source, [FuseStages()], **sizes).module
    return [
        stage.attributes[UNFUSED].data if UNFUSED in stage.attributes else ""
        for stage in tile.stages_in(module)
    ]
