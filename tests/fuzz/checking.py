"""Runs one program on `ref`, and as PTX or after `fuse-stages`, and says how that went."""

import re
import traceback
import warnings
from dataclasses import dataclass

import numpy as np

import tilec
from tests.passes.rewritten import Rewritten
from tilec.dialects import tile
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.reference import SECOND_TILING

_DOCUMENTED_LIMITS = re.compile(
    "fits neither registers nor shared|bytes of shared memory, and|must fit on the chip"
)


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "agreed", "refused", "failed", or "invalid" where the fault is the program's own
    detail: str = ""
    remarks: tuple[str, ...] = ()  # ptxas's notes, and spills: slow, but not wrong
    features: tuple[
        str, ...
    ] = ()  # the instructions of interest that the PTX has, or its stages and launches

    @property
    def symptom(self):
        """What stays the same while a program is cut down."""
        return self.verdict, re.sub(r"\S*\d\S*", "", self.detail.split("\n")[0])[:40]


def check(case, backend):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tilec.TileWarning)
        try:
            return _check(case, backend)
        except tilec.Error as error:
            return Outcome("failed", f"{error.message}\n{error}")
        except Exception as error:
            return Outcome("failed", f"{type(error).__name__}: {error}\n{traceback.format_exc(-6)}")


def _check(case, backend):
    try:
        kernel = tilec.loads(case.source, "fuzzed.tile").fuzzed
        expected = _run(kernel.using(backend="ref"), case)
    except tilec.Error as error:
        return Outcome("invalid", f"{error.message}\n{error}")
    if backend == "fused":
        return _check_fusion(case, kernel, expected)
    kernel = kernel.using(backend=backend, target=case.target, pipeline=case.pipeline(), seed=case.seed)
    try:
        got = _run(kernel, case)
    except tilec.CompileError as error:
        if _DOCUMENTED_LIMITS.search(error.message):
            return Outcome("refused", error.message)
        raise
    if difference := _difference(case, got, expected):
        if _difference(case, _run(kernel.using(backend="ref", tile_size=SECOND_TILING), case), expected):
            return Outcome("invalid", f"its results depend on the tiling\n{difference}")
        return Outcome("failed", difference)
    compiled = kernel.compile(**case.numbers, **{name: view for name, (_, view) in got.items()})
    spills = [f"spills {launch.spill_bytes} bytes" for launch in compiled.launches if launch.spill_bytes]
    features = [
        word
        for word in ("wgmma", "mma.sync", "cp.async.bulk", "cp.async.cg", "setmaxnreg")
        if word in compiled.ptx
    ]
    return Outcome("agreed", remarks=(*compiled.assembler_notes, *spills), features=tuple(features))


def _check_fusion(case, kernel, expected):
    """`ref` runs what `fuse-stages` makes, which is far quicker than compiling it."""
    memory = {tensor.name: tensor.allocate(case.seed) for tensor in case.tensors}
    arguments = case.numbers | {name: view for name, (_, view) in memory.items()}
    fused = Rewritten(case.source.replace("kernel fuzzed(", "kernel f("), [FuseStages()], **arguments)
    fused.run("ref")
    if difference := _difference(case, memory, expected):
        return Outcome("failed", difference)
    written = tile.stages_in(kernel.specialize((), arguments)[0].module)
    launches = ["launch"] * len(tile.stages_in(fused.module))
    return Outcome("agreed", features=(*["stage"] * len(written), *launches))


def _run(kernel, case):
    memory = {tensor.name: tensor.allocate(case.seed) for tensor in case.tensors}
    kernel(**case.numbers, **{name: view for name, (_, view) in memory.items()})
    return memory


def _difference(case, got, expected):
    for tensor in case.tensors:
        (buffer, view), (right_buffer, right) = got[tensor.name], expected[tensor.name]
        wrong = _mismatches(view, right, *tensor.tolerance)
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            return (
                f"wrong result\n{tensor.name}{list(first)} is {view[first]}, not {right[first]}; "
                f"{wrong.sum()} of {wrong.size} elements differ"
            )
        kept = view.copy()
        view[...] = right
        if buffer.tobytes() != right_buffer.tobytes():
            return f"a write outside the view\nof {tensor.name}"
        view[...] = kept
    return None


def _mismatches(got, expected, relative, absolute):
    if got.dtype.kind in "iub":
        return np.asarray(got != expected)
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        return np.asarray(~np.isclose(got, expected, relative, absolute, equal_nan=True))
