"""Finds the first pass after which a kernel's IR is invalid or gives another answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilec.api.kernel import Kernel
from tilec.checking.judging import Judge
from tilec.checking.trial import Trial
from tilec.compiler import CODE_GENERATION
from tilec.dialects import print_ir, sm
from tilec.dialects.types import TileType
from tilec.errors import Error, ExecutionError
from tilec.passes.order import OPTIONAL
from tilec.passes.pipeline import PASSES, PassError, Pipeline
from tilec.passes.verifying import problem_in, reason_of
from tilec.reference import SECOND_TILING
from tilec.reference.computations import has_meaning


@dataclass
class Verdict:
    """What `bisect` found. All is well if `error` is None."""

    passed: dict[str, str] = field(default_factory=dict)  # what held after each pass before the culprit
    culprit: str | None = None  # a pass's label; None if only the run of the compiled code fails
    error: Error | None = None
    ir_before: str | None = None  # what the culprit was given, for `tilec opt`
    cures: list[str] = field(default_factory=list)  # passes without any one of which all is well


def bisect(kernel: Kernel, /, *positional: Any, **keywords: Any) -> Verdict:
    """Follows the kernel through its pipeline, and then runs it, on `sim` unless its backend is `gpu`.

    The arguments are as for `check_pass`. A program that is itself wrong raises its error.
    """
    trial = Trial(kernel, positional, keywords)
    pipeline = kernel.options.pipeline or Pipeline.default()
    pipeline.check_complete()
    judge = trial.judge(trial.inputs.run(kernel.using(backend="ref")))
    retiled = trial.inputs.run(kernel.using(backend="ref", tile_size=SECOND_TILING))
    if difference := judge.difference(retiled):
        raise ExecutionError(
            f"no pass is to blame: the results of `{kernel.name}` depend on its tile sizes, in {difference}",
            hint="give `tiles` a `size=` wherever the program counts on one",
        )
    follower = _Follower(trial, judge, pipeline.labels)
    watched = pipeline.verifying_each().observed_by(follower)
    try:
        trial.compiled(watched)
    except _WrongAnswer as wrong:
        verdict = follower.blaming(*wrong.args)
    except Error as error:
        pending = (label for label in pipeline.labels if label not in follower.passed)
        culprit = error.culprit if isinstance(error, PassError) else next(pending, CODE_GENERATION)
        verdict = follower.blaming(culprit, error)
        if culprit.partition("#")[0] in (*PASSES, CODE_GENERATION):
            verdict.cures = _cures(trial, judge, pipeline)
    else:
        verdict = Verdict(follower.passed, error=_failure(trial, judge, watched))
        verdict.cures = _cures(trial, judge, pipeline) if verdict.error else []
    if verdict.error is not None:
        kernel.kernel_cache.quote_source(verdict.error)
    return verdict


def _failure(trial: Trial, judge: Judge, pipeline: Pipeline) -> Error | None:
    try:
        difference = judge.difference(trial.compiled_results(pipeline))
    except Error as error:
        return error
    if difference is None:
        return None
    return ExecutionError(f"the compiled code gives another answer on {trial.backend}, in {difference}")


def _cures(trial: Trial, judge: Judge, pipeline: Pipeline) -> list[str]:
    """A fault may show long after it was made, so this leaves out each pass that can go."""
    can_go = (name for name in dict.fromkeys(pipeline.names) if name in OPTIONAL or name not in PASSES)
    quiet = Pipeline(pipeline.passes).verifying_each()
    return [name for name in can_go if not _failure(trial, judge, quiet.without(name))]


class _WrongAnswer(Exception):
    """Stops the pipeline, with the label of the pass and the error that it has caused."""


class _Follower:
    """An observer of a pipeline that has `ref` run the IR after each pass, for as long as it can."""

    def __init__(self, trial: Trial, judge: Judge, labels: list[str]) -> None:
        self._trial, self._judge, self._labels = trial, judge, labels
        self.passed: dict[str, str] = {}
        self._latest = print_ir(trial.inputs.instance.module, locations=True)

    def __call__(self, label: str, module: ModuleOp, _: float) -> None:
        if label == self._labels[0]:  # perhaps another attempt, after an overflow or a spill
            self.passed = {}
        if problem_in(module):  # the pipeline reports that
            return
        text = print_ir(module, locations=True)
        if text == self._latest:
            self.passed[label] = "unchanged"
        elif _ref_can_run(module):
            if error := self._error_after(label, module):
                raise _WrongAnswer(label, error)
            self.passed[label] = "valid, and the same answer"
        else:
            self.passed[label] = "valid"
        self._latest = text

    def blaming(self, culprit: str, error: Error) -> Verdict:
        return Verdict(self.passed, culprit, error, self._latest)

    def _error_after(self, label: str, module: ModuleOp) -> Error | None:
        try:
            got = self._trial.interpreted_results(module)
        except Error as cause:
            return ExecutionError(f"after {label} the IR fails on ref: {cause.message}", cause.place)
        except Exception as cause:  # such as tiles whose shapes do not fit, where no verifier looks
            return ExecutionError(f"after {label} ref cannot run the IR: {reason_of(cause)}")
        if difference := self._judge.difference(got):
            return ExecutionError(f"after {label} the IR gives another answer, in {difference}")
        return None


def _ref_can_run(module: ModuleOp) -> bool:
    """It knows the tile dialect and a block's number, but no threads."""
    return not any(
        (op.dialect_name() == "sm" and not isinstance(op, sm.QueryOp))
        or not has_meaning(op)
        or any(isinstance(type, TileType) and type.data.layout for type in op.result_types)
        for op in module.walk()
    )
