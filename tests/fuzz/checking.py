"""Runs one program on `ref`, and as PTX or after `fuse-stages`, and says how that went."""

import re
import traceback
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import tilec
from tests.fuzz.gradients import check_gradients
from tests.passes.rewritten import Rewritten
from tilec.checking.accuracy import measure
from tilec.cost import tunables
from tilec.dialects import tile
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.printing import print_kernels
from tilec.reference import SECOND_TILING

_DOCUMENTED_LIMITS = re.compile(
    "fits neither registers nor shared|bytes of shared memory, and|must fit on the chip|` cannot be met"
)
_INSTRUCTIONS = ("misaligned", "wgmma", "mma.sync", "cp.async.bulk", "cp.async.cg", "setmaxnreg", "nanosleep")


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "agreed", "refused", "failed", or "invalid" where the fault is the program's own
    detail: str = ""
    remarks: tuple[str, ...] = ()  # ptxas's notes, and spills: slow, but not wrong
    features: tuple[
        str, ...
    ] = ()  # the instructions of interest that the PTX has, or its stages and launches
    decided: float | None = None  # for an inexact program, the share of its results with a meaningful bound

    @property
    def symptom(self):
        """What stays the same while a program is cut down."""
        return self.verdict, re.sub(r"\S*\d\S*", "", self.detail.split("\n")[0])[:40]


def check(case, backend):
    with warnings.catch_warnings(), mock.patch.dict(vars(tunables), case.tunables):
        warnings.simplefilter("ignore", tilec.TileWarning)
        try:
            return _check(case, backend)
        except tilec.Error as error:
            return Outcome("failed", f"{error.message}\n{error}")
        except Exception as error:
            return Outcome("failed", f"{type(error).__name__}: {error}\n{traceback.format_exc(-6)}")


def _check(case, backend):
    if case.is_derived:
        return Outcome(*check_gradients(case, backend))
    try:
        kernel = tilec.loads(case.source, "fuzzed.tile").fuzzed
        judge = (_Exactly if case.is_exact or backend == "printed" else _WithinBounds)(case, kernel)
    except tilec.Error as error:
        return Outcome("invalid", f"{error.message}\n{error}")
    if backend == "printed":
        return _check_printer(case, kernel, judge)
    outcome = (
        _check_fusion(case, kernel, judge) if backend == "fused" else _check_ptx(case, backend, kernel, judge)
    )
    return replace(outcome, decided=judge.decided)


def _check_ptx(case, backend, kernel, judge):
    def built(case):
        return kernel.using(backend=backend, target=case.target, pipeline=case.pipeline(), seed=case.seed)

    try:
        got = _run(fused := built(case), case)
        if difference := judge.difference(got):
            if judge.difference(_run(kernel.using(backend="ref", tile_size=SECOND_TILING), case)):
                return Outcome("invalid", f"its results depend on the tiling\n{difference}")
            return Outcome("failed", difference)
        compiled = fused.compile(**_arguments(case, got))
        features = [word for word in _INSTRUCTIONS if word in compiled.ptx]
        features += ["im2col"] * (".im2col" in compiled.ptx)
        features += sorted(set(re.findall(r"mma\.sync\.aligned\.(\w+\.row\.col\.\w+\.\w+)", compiled.ptx)))
        features += ["split f32"] * bool(re.search(r"@!%p\d+ ret", compiled.ptx))
        features += ["radix"] * ("vote.sync.ballot" in compiled.ptx and "sort(" in case.source)
        if not case.is_exact and len(compiled.launches) < _stage_count(kernel, _arguments(case, got)):
            features.append("fusion")
            apart = _run(built(replace(case, without=(*case.without, "fuse-stages"))), case)
            if difference := judge.difference(apart):
                return Outcome("failed", difference.replace("\n", " unfused\n", 1))
            if difference := judge.lost_to_fusion(got, apart):
                return Outcome("failed", difference)
    except tilec.CompileError as error:
        if _DOCUMENTED_LIMITS.search(error.message):
            return Outcome("refused", error.message)
        raise
    spills = [f"spills {launch.spill_bytes} bytes" for launch in compiled.launches if launch.spill_bytes]
    return Outcome("agreed", remarks=(*compiled.assembler_notes, *spills), features=tuple(features))


def _check_fusion(case, kernel, judge):
    """`ref` runs what `fuse-stages` makes, which is far quicker than compiling it."""
    memory = _allocate(case)
    arguments = _arguments(case, memory)
    fused = Rewritten(case.source.replace("kernel fuzzed(", "kernel f("), [FuseStages()], **arguments)
    fused.run("ref")
    if difference := judge.difference(memory):
        return Outcome("failed", difference)
    launches = ["launch"] * len(tile.stages_in(fused.module))
    return Outcome("agreed", features=(*["stage"] * _stage_count(kernel, arguments), *launches))


def _check_printer(case, kernel, judge):
    """`ref` runs the source that is printed from the program's IR."""
    instance = kernel.specialize((), _arguments(case, _allocate(case)))[0]
    source = print_kernels([(instance.module, instance.signature, "")])
    numbers = {name: x for name, x in case.numbers.items() if name in instance.signature.argument_names}
    got = _run(
        tilec.loads(source, "printed.tile").fuzzed.using(backend="ref"), replace(case, numbers=numbers)
    )
    difference = judge.difference(got)
    return Outcome("failed", f"{difference}\n{source}") if difference else Outcome("agreed")


def _stage_count(kernel, arguments):
    return len(tile.stages_in(kernel.specialize((), arguments)[0].module))


def _allocate(case):
    return {tensor.name: tensor.allocate(case.seed) for tensor in case.tensors}


def _arguments(case, memory):
    return case.numbers | {name: view for name, (_, view) in memory.items()}


def _run(kernel, case):
    memory = _allocate(case)
    kernel(**_arguments(case, memory))
    return memory


class _Exactly:
    """Holds the tensors of a run to what `ref` leaves in them."""

    decided = None

    def __init__(self, case, kernel):
        self.case, self.expected = case, _run(kernel.using(backend="ref"), case)

    def difference(self, got):
        for tensor in self.case.tensors:
            (buffer, view), (right_buffer, right) = got[tensor.name], self.expected[tensor.name]
            if complaint := self.complaint(tensor, view, right):
                return f"wrong result\n{complaint}"
            kept = view.copy()
            view[...] = right
            if buffer.tobytes() != right_buffer.tobytes():
                return f"a write outside the view\nof {tensor.name}"
            view[...] = kept
        return None

    def complaint(self, tensor, view, right):
        return _first_of(_mismatches(view, right, *tensor.tolerance), tensor.name, view, right)


class _WithinBounds(_Exactly):
    """Holds the tensors that a run writes to the bounds of `measure`."""

    def __init__(self, case, kernel):
        super().__init__(case, kernel)
        self.bounds = measure(kernel, **_arguments(case, _allocate(case)))
        self.decided = float(np.mean([bound.decided for bound in self.bounds.values()] or [0]))

    def complaint(self, tensor, view, right):
        if tensor.name not in self.bounds:
            return super().complaint(tensor, view, right)
        verdict = self.bounds[tensor.name].judge(view)
        return None if verdict else f"{tensor.name}: {verdict}"

    def lost_to_fusion(self, fused, apart):
        """Even where the bounds say nothing, what is finite unfused and on `ref` must be finite fused."""
        for name in self.bounds:
            got, unfused, right = (run[name][1].astype(np.float64) for run in (fused, apart, self.expected))
            lost = ~np.isfinite(got) & np.isfinite(unfused) & np.isfinite(right)
            if complaint := _first_of(lost, name, got, unfused):
                return f"wrong result: finite only unfused\n{complaint}"
        return None


def _first_of(wrong, name, view, right):
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    count = f"{wrong.sum()} of {wrong.size} elements differ"
    return f"{name}{list(first)} is {view[first]}, not {right[first]}; {count}"


def _mismatches(got, expected, relative, absolute):
    if got.dtype.kind in "iub":
        return np.asarray(got != expected)
    with np.errstate(all="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        return np.asarray(~np.isclose(got, expected, relative, absolute, equal_nan=True))
