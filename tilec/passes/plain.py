"""Pipelines that keep a kernel's stages and axes close to how they are written.

Several passes add stages, axes or temps for speed alone. Two users cannot always follow them: a tuning
record names stages by number and axes by name, and a caller of exported C may have no workspace to give.
A new pass of that kind belongs here.
"""

from __future__ import annotations

import math
from dataclasses import replace

from xdsl.passes import ModulePass

from tilec.passes.pipeline import Pipeline
from tilec.passes.tile.expand_scaled_dots import ExpandScaledDots
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.passes.tile.merge_sweeps import MergeSweeps
from tilec.passes.tile.orient_decodes import OrientDecodes
from tilec.passes.tile.pack_iterations import PackIterations
from tilec.passes.tile.split_products import SplitProducts
from tilec.passes.tile.split_reductions import SplitReductions
from tilec.passes.tile.split_sorts import SplitSorts
from tilec.passes.tile.spread_scans import SpreadScans
from tilec.passes.tile.stream_long_axes import StreamLongAxes
from tilec.passes.tile.widen_once import WidenOnce
from tilec.passes.tile.widen_runs import WidenRuns

_LEFT_OUT = (SplitProducts, WidenOnce, WidenRuns, OrientDecodes, SpreadScans, MergeSweeps, PackIterations)
_LONGEST_ROW = 131072  # in a cluster; records depend on it, so it is no tunable


def plain_pipeline(pipeline: Pipeline) -> Pipeline:
    kept = (step for step in pipeline.passes if not isinstance(step, _LEFT_OUT))
    return replace(pipeline, passes=tuple(map(_plain, kept)))


def other_cuts(pipeline: Pipeline) -> list[Pipeline]:
    """Those to try in turn for a choice that does not fit the usual stages."""
    plain = plain_pipeline(pipeline)
    return [plain, _streaming(plain), _streaming(pipeline), *(fusing(plain, x) for x in (math.inf, 0.2, 0))]


def fusing(pipeline: Pipeline, eagerness: float) -> Pipeline:
    """Where fusion barely pays, another estimate of its time may have decided otherwise."""
    steps = (replace(x, eagerness=eagerness) if isinstance(x, FuseStages) else x for x in pipeline.passes)
    return replace(pipeline, passes=tuple(steps))


def _streaming(pipeline: Pipeline) -> Pipeline:
    """It sweeps every row that one block cannot hold."""
    steps = (StreamLongAxes(longest_row=0) if isinstance(x, StreamLongAxes) else x for x in pipeline.passes)
    return replace(pipeline, passes=tuple(steps))


def _plain(step: ModulePass) -> ModulePass:
    match step:
        case FuseStages():
            return replace(step, parts=False)
        case ExpandScaledDots():
            return ExpandScaledDots(temps=False)
        case SplitSorts():
            return SplitSorts(temps=False)
        case StreamLongAxes():
            return StreamLongAxes(longest_row=_LONGEST_ROW)
        case SplitReductions():
            return SplitReductions(plain=True)
    return step
