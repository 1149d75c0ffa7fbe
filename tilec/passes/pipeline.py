"""A row of passes that users can change and run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.dialects import new_context
from tilec.errors import ArgumentError
from tilec.passes.order import DEFAULT, OPTIONAL
from tilec.targets import DEFAULT_TARGET, target_named

PASSES = {kind.name: kind for kind in DEFAULT}

AfterPass = Callable[[str, ModuleOp], None]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Public. An order of passes; its methods give new pipelines. A name means its first occurrence."""

    passes: tuple[ModulePass, ...]

    @staticmethod
    def default(target: str = DEFAULT_TARGET) -> Pipeline:
        target_named(target)
        return Pipeline(tuple(kind() for kind in DEFAULT))

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.passes]

    def insert_before(self, name: str, new: ModulePass | type[ModulePass]) -> Pipeline:
        return self._with(self._index(name), new)

    def insert_after(self, name: str, new: ModulePass | type[ModulePass]) -> Pipeline:
        return self._with(self._index(name) + 1, new)

    def without(self, name: str) -> Pipeline:
        """Without every pass of that name."""
        self._index(name)
        return Pipeline(tuple(step for step in self.passes if step.name != name))

    def up_to(self, name: str) -> Pipeline:
        """The passes as far as this one, which do not make a whole compiler."""
        return Pipeline(self.passes[: self._index(name) + 1])

    def check_complete(self) -> None:
        if missing := [name for name in PASSES if name not in (*OPTIONAL, *self.names)]:
            hint = f"the passes that can be left out are {', '.join(OPTIONAL)}"
            raise ArgumentError(f"a pipeline cannot do without {missing[0]}", hint=hint)

    def run(self, module: ModuleOp, after_pass: AfterPass | None = None) -> None:
        context = new_context()
        for step in self.passes:
            step.apply(context, module)
            if after_pass is not None:
                after_pass(step.name, module)

    def _index(self, name: str) -> int:
        if name not in self.names:
            raise ArgumentError(f"the pipeline has no pass {name!r}", hint=f"it has {', '.join(self.names)}")
        return self.names.index(name)

    def _with(self, index: int, new: ModulePass | type[ModulePass]) -> Pipeline:
        step = new() if isinstance(new, type) and issubclass(new, ModulePass) else new
        if not isinstance(step, ModulePass):
            raise ArgumentError(f"a pass must be an xDSL ModulePass, not {type(new).__name__}")
        return Pipeline((*self.passes[:index], step, *self.passes[index:]))
