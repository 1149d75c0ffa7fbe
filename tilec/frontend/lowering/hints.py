"""`hint warps = 8, slots = 3`: choices of the compiler's that a grid pins."""

from __future__ import annotations

from dataclasses import fields, replace

from tilec.dialects.decisions import Hints, HintsAttr
from tilec.frontend import tree
from tilec.frontend.lowering.conversions import as_constant_integer
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate
from tilec.frontend.lowering.scope import Scope
from tilec.frontend.suggestions import suggest

_NAMES = [field.name for field in fields(Hints)]


def pin_choices(emit: Emitter, scope: Scope, node: tree.Hint) -> None:
    if (stage := emit.stage) is None:
        raise emit.error("`hint` belongs in a grid", "write it first in the grid that it is for")
    for binding in node.values:
        value, name = evaluate(emit, scope, binding.value), binding.name
        emit.at(binding)
        if name not in _NAMES:
            remedy = suggest(name, _NAMES, habits=False) or f"the hints are {', '.join(_NAMES)}"
            raise emit.error(f"there is no hint `{name}`", remedy)
        count = as_constant_integer(emit, value, f"`{name}`", least=1)
        hints = stage.hints.data if stage.hints else Hints()
        if getattr(hints, name) not in (0, count):
            raise emit.error(f"this grid already has the hint {name} = {getattr(hints, name)}")
        hints = replace(hints, **{name: count})
        if problem := hints.problem:
            raise emit.error(problem)
        stage.hints = HintsAttr(hints)
