"""A row of passes that users can change and run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.dialects import new_context
from tilec.dialects.forms import Form
from tilec.dialects.syntax import place_of
from tilec.dialects.tile.structure import Unconfigured
from tilec.errors import ArgumentError, CompileError, Error
from tilec.hardware.targets import DEFAULT_TARGET, target_named
from tilec.passes import plugins
from tilec.passes.order import DEFAULT, OPTIONAL
from tilec.passes.tile.choose_config import ChooseConfig, NoConfigLeft
from tilec.passes.verifying import problem_in, reason_of

PASSES = plugins.BUILT_IN
USUAL_PLACE = "simplify"  # after it the IR is tidy and knows its variant, and no tile has a size yet

AfterPass = Callable[[str, ModuleOp], None]
Observer = Callable[[str, ModuleOp, float], None]  # a pass's label, the live IR after it, and its seconds
PassLike = ModulePass | type[ModulePass] | str


class PassError(CompileError):
    """Public. A pass crashed or left invalid IR; `culprit` is its label."""

    culprit: str


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Public. An order of passes; its methods give new pipelines.

    A name means its first occurrence, and `simplify#2` the second. A new pass is a ModulePass, its class, or
    the name of a built-in or installed one.
    """

    passes: tuple[ModulePass, ...]
    verifies_each: bool = False
    observers: tuple[Observer, ...] = ()

    @staticmethod
    def default(target: str = DEFAULT_TARGET) -> Pipeline:
        """The built-in passes. What else is installed never changes it."""
        target_named(target)
        return Pipeline(tuple(kind() for kind in DEFAULT))

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.passes]

    @property
    def labels(self) -> list[str]:
        """The names, with `#2` and so on after those that come again."""
        names = self.names
        counts = (names[: i + 1].count(name) for i, name in enumerate(names))
        return [name if count == 1 else f"{name}#{count}" for name, count in zip(names, counts)]

    def insert(self, new: PassLike) -> Pipeline:
        """Where the pass's class attribute `after` or `before` says; with neither, after `simplify`."""
        step = as_pass(new)
        after, before = getattr(step, "after", None), getattr(step, "before", None)
        if after is not None and before is not None:
            raise ArgumentError(f"the pass {step.name} has both `after` and `before`", hint="keep one")
        place = before or after or USUAL_PLACE
        index = self._index(place, f", which {step.name} is to go {'before' if before else 'after'}")
        if not before:  # behind those that came first
            index += 1
            while index < len(self.passes) and not _is_built_in(self.passes[index]):
                index += 1
        return self._with(index, step)

    def insert_before(self, name: str, new: PassLike) -> Pipeline:
        return self._with(self._index(name), as_pass(new))

    def insert_after(self, name: str, new: PassLike) -> Pipeline:
        return self._with(self._index(name) + 1, as_pass(new))

    def without(self, name: str) -> Pipeline:
        """Without every pass of that name, or the one of a label such as `simplify#2`."""
        self._index(name)
        kept = (step for step, label in zip(self.passes, self.labels) if name not in (step.name, label))
        return replace(self, passes=tuple(kept))

    def up_to(self, name: str) -> Pipeline:
        """The passes as far as this one, which do not make a whole compiler."""
        return replace(self, passes=self.passes[: self._index(name) + 1])

    def verifying_each(self) -> Pipeline:
        """The IR is always verified after a pass that is not built in; this does so after the others too."""
        return replace(self, verifies_each=True)

    def observed_by(self, observer: Observer) -> Pipeline:
        """`observer(label, module, seconds)` is called after each pass, before the IR is verified."""
        return replace(self, observers=(*self.observers, observer))

    @property
    def missing(self) -> list[str]:
        """The passes that a whole compiler needs, and it lacks."""
        return [name for name in PASSES if name not in (*OPTIONAL, *self.names)]

    def check_complete(self) -> None:
        if missing := self.missing:
            hint = f"the passes that can be left out are {', '.join(OPTIONAL)}"
            raise ArgumentError(f"a pipeline cannot do without {missing[0]}", hint=hint)
        self.check_order(may_skip=False)

    def check_order(self, may_skip: bool) -> None:
        """Each pass must get a form that it `needs`. Part of a pipeline `may_skip` ahead to one."""
        forms, form, maker = list(Form), Form.WRITTEN, "the frontend"
        for step, label in zip(self.passes, self.labels):
            needs = forms_of(step, "needs") or forms
            if may_skip and forms.index(form) < forms.index(needs[0]):
                form, maker = needs[0], label
            if form not in needs:
                raise ArgumentError(
                    f"the pass {label} needs the form `{span_of(needs)}`, "
                    f"but the IR is `{form}` after {maker}",
                    hint=f"the usual order is {', '.join(kind.name for kind in DEFAULT)}",
                )
            if leaves := forms_of(step, "leaves"):
                form, maker = leaves[0], label

    def run(self, module: ModuleOp, after_pass: AfterPass | None = None) -> None:
        self.check_order(may_skip=True)
        context = new_context()
        for step, label in zip(self.passes, self.labels):
            start = time.perf_counter()
            with self.blaming(label, step):
                step.apply(context, module)
            seconds = time.perf_counter() - start
            for observer in self.observers:
                observer(label, module, seconds)
            if (self.verifies_each or not _is_built_in(step)) and (problem := problem_in(module)):
                error = PassError(f"the pass {label} left invalid IR: {problem}", place_of(problem.op))
                error.culprit, error.hint = label, "--print-after-all shows the IR"
                raise error
            if after_pass is not None:
                after_pass(step.name, module)

    @contextlib.contextmanager
    def blaming(self, label: str, step: ModulePass | None = None) -> Iterator[None]:
        """Turns a crash into a PassError, unless it can only be our bug, which keeps its traceback."""
        try:
            yield
        except (Exception, SystemExit) as cause:
            is_lost = isinstance(cause, Unconfigured) and ChooseConfig.name in self.names
            if isinstance(cause, Error | NoConfigLeft | MemoryError) and not is_lost:
                raise
            added = [each.name for each in self.passes if not _is_built_in(each)]
            if not added and not self.verifies_each and self._is_in_order():
                cause.add_note(f"This is a bug in tilec, met in {label}. `tilec bisect` narrows it down.")
                raise
            error = PassError(f"{'the pass ' * bool(step)}{label} crashed: {reason_of(cause)}")
            error.culprit = label
            if added and (step is None or _is_built_in(step)):
                error.hint = f"it may not expect the IR that {' or '.join(added)} makes"
            elif not added and not self._is_in_order():
                error.hint = "a built-in pass may need its usual place"
            raise plugins.pointing_at(error, cause, step and plugins.file_of(step)) from cause

    def _is_in_order(self) -> bool:
        """Whether it is the default pipeline, perhaps with passes left out."""
        usual = iter(DEFAULT)
        return all(type(step) in usual for step in self.passes)

    def _index(self, name: str, why: str = "") -> int:
        if name not in self.labels:
            raise ArgumentError(
                f"the pipeline has no pass {name!r}{why}", hint=f"it has {', '.join(self.labels)}"
            )
        return self.labels.index(name)

    def _with(self, index: int, step: ModulePass) -> Pipeline:
        return replace(self, passes=(*self.passes[:index], step, *self.passes[index:]))


def _is_built_in(step: ModulePass) -> bool:
    return type(step) in DEFAULT


def forms_of(step: ModulePass | type[ModulePass], attribute: str) -> list[Form]:
    """A pass that declares nothing takes any form, and keeps it."""
    declared = getattr(step, attribute, ())
    return [x for x in (declared if isinstance(declared, tuple) else (declared,)) if isinstance(x, Form)]


def span_of(forms: list[Form]) -> str:
    return f"{forms[0]}" + f" to {forms[-1]}" * (len(forms) > 1)


def as_pass(new: PassLike) -> ModulePass:
    step = plugins.pass_named(new) if isinstance(new, str) else new
    if step is None and isinstance(new, str):
        installed = ", ".join(plugins.installed_names()) or "none"
        raise ArgumentError(
            f"there is no pass {new!r}", hint=f"installed beside the built-in ones: {installed}"
        )
    if isinstance(step, type) and issubclass(step, ModulePass):
        try:
            step = step()
        except Exception as cause:
            raise ArgumentError(f"cannot make a {step.__name__}: {reason_of(cause)}") from cause
    if not isinstance(step, ModulePass):
        raise ArgumentError(f"a pass must be an xDSL ModulePass, not {type(new).__name__}")
    if not isinstance(getattr(step, "name", None), str):
        raise ArgumentError(f"the pass {type(step).__name__} has no `name`")
    return step
