"""The passes, in their order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilec.dialects import new_context
from tilec.errors import ArgumentError
from tilec.passes.sm.assign_layouts import AssignLayouts
from tilec.passes.sm.bound_accesses import BoundAccesses
from tilec.passes.sm.defer_reductions import DeferReductions
from tilec.passes.sm.insert_barriers import InsertBarriers
from tilec.passes.sm.lower_collectives import LowerCollectives
from tilec.passes.sm.lower_to_sm import LowerToSm
from tilec.passes.sm.narrow_indices import NarrowIndices
from tilec.passes.sm.pipeline_loops import PipelineLoops
from tilec.passes.sm.plan_shared_memory import PlanSharedMemory
from tilec.passes.sm.split_masked_loops import SplitMaskedLoops
from tilec.passes.tile.choose_config import ChooseConfig
from tilec.passes.tile.collapse_loops import CollapseLoops
from tilec.passes.tile.expand_collectives import ExpandCollectives
from tilec.passes.tile.expand_fp8_casts import ExpandFp8Casts
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.passes.tile.lower_messages import LowerMessages
from tilec.passes.tile.pad_tiles import PadTiles
from tilec.passes.tile.schedule_grid import ScheduleGrid
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.split_reductions import SplitReductions
from tilec.passes.tile.stream_long_axes import StreamLongAxes
from tilec.targets import DEFAULT_TARGET, target_named

_DEFAULT: tuple[type[ModulePass], ...] = (
    FuseStages,
    Specialize,
    LowerMessages,
    Simplify,
    StreamLongAxes,
    SplitReductions,
    ChooseConfig,
    ExpandCollectives,
    PadTiles,
    ScheduleGrid,
    CollapseLoops,
    LowerToSm,
    BoundAccesses,
    ExpandFp8Casts,
    Simplify,
    AssignLayouts,
    DeferReductions,
    PipelineLoops,
    SplitMaskedLoops,
    LowerCollectives,
    NarrowIndices,
    PlanSharedMemory,
    InsertBarriers,
)
PASSES = {kind.name: kind for kind in _DEFAULT}
_OPTIONAL = (
    "fuse-stages",
    "simplify",
    "split-reductions",
    "collapse-loops",
    "defer-reductions",
    "pipeline-loops",
    "split-masked-loops",
    "narrow-indices",
)

AfterPass = Callable[[str, ModuleOp], None]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """Public. An order of passes; its methods give new pipelines. A name means its first occurrence."""

    passes: tuple[ModulePass, ...]

    @staticmethod
    def default(target: str = DEFAULT_TARGET) -> Pipeline:
        target_named(target)
        return Pipeline(tuple(kind() for kind in _DEFAULT))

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
        if missing := [name for name in PASSES if name not in (*_OPTIONAL, *self.names)]:
            hint = f"the passes that can be left out are {', '.join(_OPTIONAL)}"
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
