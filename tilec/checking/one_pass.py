"""The check of one pass: the same answers with it and without it."""

from __future__ import annotations

import warnings
from typing import Any

from tilec.api.kernel import Kernel
from tilec.checking.trial import Trial
from tilec.comparing import Comparison
from tilec.errors import ExecutionError, TileWarning
from tilec.passes.pipeline import PassLike, Pipeline, as_pass

_HINT = "`tilec bisect` finds where the IR goes wrong"


def check_pass(
    new: PassLike | Pipeline, kernel: Kernel, /, *positional: Any, **keywords: Any
) -> dict[str, Comparison]:
    """Runs the kernel on `sim` with the pass and without it, and raises an error unless the two agree.

    The other arguments are the kernel's; what they leave out comes from its `example`, or is random.
    A whole Pipeline may stand for the pass. Gives the comparison of each tensor that the kernel writes.
    """
    trial = Trial(kernel, positional, keywords)
    usual = kernel.options.pipeline
    if isinstance(new, Pipeline):
        changed, what = new, "this pipeline"
    else:
        step = as_pass(new)
        changed, what = (usual or Pipeline.default()).insert(step), f"the pass {step.name}"
    judge = trial.judge(trial.compiled_results(usual))
    try:
        got = trial.compiled_results(changed)
    except ExecutionError as error:
        error.message, error.hint = f"with {what}: {error.message}", _HINT
        raise
    if difference := judge.difference(got):
        raise ExecutionError(f"{what} changes the answer of `{kernel.name}`, in {difference}", hint=_HINT)
    if trial.compiled(usual) == trial.compiled(changed):
        message = f"{what} leaves the code of `{kernel.name}` as it was, so this check shows nothing"
        warnings.warn(message, TileWarning, stacklevel=2)
    return judge.compare(got)
