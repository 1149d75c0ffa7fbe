"""The built-in passes, in their order."""

from __future__ import annotations

from xdsl.passes import ModulePass

from tilec.passes.sm.alternate_tiles import AlternateTiles
from tilec.passes.sm.assign_layouts import AssignLayouts
from tilec.passes.sm.bound_accesses import BoundAccesses
from tilec.passes.sm.bundle_blocks import BundleBlocks
from tilec.passes.sm.chain_launches import ChainLaunches
from tilec.passes.sm.choose_quick_forms import ChooseQuickForms
from tilec.passes.sm.defer_reductions import DeferReductions
from tilec.passes.sm.expand_narrow_casts import ExpandNarrowCasts
from tilec.passes.sm.fill_padding import FillPadding
from tilec.passes.sm.fold_exponents import FoldExponents
from tilec.passes.sm.form_fmas import FormFmas
from tilec.passes.sm.guard_stages import GuardStages
from tilec.passes.sm.hoist_gathers import HoistGathers
from tilec.passes.sm.insert_barriers import InsertBarriers
from tilec.passes.sm.interleave_stores import InterleaveStores
from tilec.passes.sm.lower_collectives import LowerCollectives
from tilec.passes.sm.lower_sorts import LowerSorts
from tilec.passes.sm.lower_to_sm import LowerToSm
from tilec.passes.sm.multicast_operands import MulticastOperands
from tilec.passes.sm.narrow_indices import NarrowIndices
from tilec.passes.sm.pipeline_loops import PipelineLoops
from tilec.passes.sm.place_partial_sums import PlacePartialSums
from tilec.passes.sm.plan_shared_memory import PlanSharedMemory
from tilec.passes.sm.prefetch_loads import PrefetchLoads
from tilec.passes.sm.privatize_atomics import PrivatizeAtomics
from tilec.passes.sm.rotate_loads import RotateLoads
from tilec.passes.sm.share_barriers import ShareBarriers
from tilec.passes.sm.share_main_loops import ShareMainLoops
from tilec.passes.sm.skew_rows import SkewRows
from tilec.passes.sm.split_masked_loops import SplitMaskedLoops
from tilec.passes.sm.unroll_substitutions import UnrollSubstitutions
from tilec.passes.tile.choose_config import ChooseConfig
from tilec.passes.tile.collapse_loops import CollapseLoops
from tilec.passes.tile.decode_in_pairs import DecodeInPairs
from tilec.passes.tile.expand_collectives import ExpandCollectives
from tilec.passes.tile.expand_functions import ExpandFunctions
from tilec.passes.tile.expand_scaled_dots import ExpandScaledDots
from tilec.passes.tile.fuse_stages import FuseStages
from tilec.passes.tile.interleave_operands import InterleaveOperands
from tilec.passes.tile.lengthen_steps import LengthenSteps
from tilec.passes.tile.lower_messages import LowerMessages
from tilec.passes.tile.merge_sweeps import MergeSweeps
from tilec.passes.tile.orient_decodes import OrientDecodes
from tilec.passes.tile.orient_products import OrientProducts
from tilec.passes.tile.pack_iterations import PackIterations
from tilec.passes.tile.pad_tiles import PadTiles
from tilec.passes.tile.regroup_in_registers import RegroupInRegisters
from tilec.passes.tile.schedule_grid import ScheduleGrid
from tilec.passes.tile.share_loads import ShareLoads
from tilec.passes.tile.simplify import Simplify
from tilec.passes.tile.specialize import Specialize
from tilec.passes.tile.split_products import SplitProducts
from tilec.passes.tile.split_reductions import SplitReductions
from tilec.passes.tile.split_sorts import SplitSorts
from tilec.passes.tile.spread_scans import SpreadScans
from tilec.passes.tile.stream_long_axes import StreamLongAxes
from tilec.passes.tile.unroll_channels import UnrollChannels
from tilec.passes.tile.unroll_taps import UnrollTaps
from tilec.passes.tile.widen_once import WidenOnce
from tilec.passes.tile.widen_runs import WidenRuns

DEFAULT: tuple[type[ModulePass], ...] = (
    FuseStages,
    WidenOnce,
    Specialize,
    ExpandScaledDots,
    LowerMessages,
    Simplify,
    ExpandFunctions,
    UnrollChannels,
    SplitSorts,
    OrientProducts,
    WidenRuns,
    StreamLongAxes,
    SplitProducts,
    LengthenSteps,
    OrientDecodes,
    SplitReductions,
    SpreadScans,
    MergeSweeps,
    PackIterations,
    UnrollTaps,
    ChooseConfig,
    ExpandCollectives,
    RegroupInRegisters,
    ShareLoads,
    PadTiles,
    DecodeInPairs,
    InterleaveOperands,
    ScheduleGrid,
    CollapseLoops,
    ShareMainLoops,
    LowerToSm,
    FillPadding,
    SkewRows,
    BoundAccesses,
    ExpandNarrowCasts,
    Simplify,
    AssignLayouts,
    InterleaveStores,
    DeferReductions,
    HoistGathers,
    PrefetchLoads,
    RotateLoads,
    PlacePartialSums,
    MulticastOperands,
    PipelineLoops,
    AlternateTiles,
    SplitMaskedLoops,
    FoldExponents,
    LowerSorts,
    LowerCollectives,
    PrivatizeAtomics,
    ChooseQuickForms,
    FormFmas,
    NarrowIndices,
    UnrollSubstitutions,
    GuardStages,
    PlanSharedMemory,
    BundleBlocks,
    ChainLaunches,
    ShareBarriers,
    InsertBarriers,
)
OPTIONAL = (
    "fuse-stages",
    "widen-once",
    "simplify",
    "unroll-channels",
    "orient-products",
    "widen-runs",
    "split-products",
    "lengthen-steps",
    "orient-decodes",
    "split-reductions",
    "spread-scans",
    "merge-sweeps",
    "pack-iterations",
    "unroll-taps",
    "share-loads",
    "decode-in-pairs",
    "interleave-operands",
    "collapse-loops",
    "fill-padding",
    "skew-rows",
    "interleave-stores",
    "defer-reductions",
    "hoist-gathers",
    "prefetch-loads",
    "rotate-loads",
    "multicast-operands",
    "pipeline-loops",
    "alternate-tiles",
    "split-masked-loops",
    "fold-exponents",
    "privatize-atomics",
    "choose-quick-forms",
    "form-fmas",
    "narrow-indices",
    "bundle-blocks",
    "chain-launches",
    "share-barriers",
    "unroll-substitutions",
)
