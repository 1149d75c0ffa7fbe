"""The tile dialect: what a program means. Its operations are public, for people who write passes.

A kernel is a `func.func` whose attribute `names` names its arguments; size expressions in types use
those names. Its body holds scalar operations, `scf.if`, `scf.for`, requirements, temps and stages.
Inside a stage there may be `scf.while` too. Every `scf.for` has a positive step.

Where an operand is said to *broadcast*, it is a scalar, or a tile of the same rank whose every extent
is the other's or the constant 1. Nothing converts types implicitly.
"""

from xdsl.ir import Dialect

from tilec.dialects.decisions import HintsAttr, IssueAttr, ScheduleAttr, SearchAttr, SplitAttr, VariantAttr
from tilec.dialects.kinds import AtomicKind, Eviction, MapKind, ReduceKind
from tilec.dialects.speed import use_direct_accessors
from tilec.dialects.syntax import IntsAttr, Op
from tilec.dialects.tile.accesses import RAGGED, SELDOM, Access, AtomicOp, Index, LoadOp, StoreOp
from tilec.dialects.tile.cache_hints import cache_hints_of, set_cache_hints
from tilec.dialects.tile.collectives import (
    SCALED_FORMATS,
    DotOp,
    FoldOp,
    ReduceOp,
    ScaledDotOp,
    ScanOp,
    SortOp,
    UnitKindAttr,
    YieldOp,
    identity_of,
)
from tilec.dialects.tile.elementwise import (
    COMPARISONS,
    MAP_KINDS,
    NIBBLES,
    NO_WRAP,
    ConstantOp,
    IotaOp,
    MapOp,
    Number,
    ViewOp,
    arity_of,
    constant_of,
    has_expansion,
    operands_of,
    result_dtype,
)
from tilec.dialects.tile.messages import AssertOp, MessageOp, PrintOp, RequireOp
from tilec.dialects.tile.regrouping import REGROUPS, Regrouping, RepackOp, RepeatOp, ReshapeOp, can_reshape
from tilec.dialects.tile.sorting import PermuteOp, TallyOp
from tilec.dialects.tile.structure import (
    AssumeOp,
    CountOp,
    GridOp,
    RangeOp,
    StageOp,
    TempOp,
    argument_names,
    kernel_of,
    stages_in,
    symbols_of,
)
from tilec.dialects.tile.windows import WindowOp
from tilec.dialects.types import AxisAttr, ExtentsAttr, TensorType, TileType

__all__ = [
    "COMPARISONS",
    "MAP_KINDS",
    "NIBBLES",
    "NO_WRAP",
    "RAGGED",
    "REGROUPS",
    "SCALED_FORMATS",
    "SELDOM",
    "Access",
    "AssertOp",
    "AssumeOp",
    "AtomicKind",
    "AtomicOp",
    "ConstantOp",
    "CountOp",
    "DotOp",
    "Eviction",
    "FoldOp",
    "GridOp",
    "Index",
    "IotaOp",
    "LoadOp",
    "MapKind",
    "MapOp",
    "MessageOp",
    "Number",
    "Op",
    "PermuteOp",
    "PrintOp",
    "RangeOp",
    "ReduceKind",
    "ReduceOp",
    "Regrouping",
    "RepackOp",
    "RepeatOp",
    "RequireOp",
    "ReshapeOp",
    "ScaledDotOp",
    "ScanOp",
    "SortOp",
    "StageOp",
    "StoreOp",
    "TallyOp",
    "TempOp",
    "TileDialect",
    "UnitKindAttr",
    "ViewOp",
    "WindowOp",
    "YieldOp",
    "argument_names",
    "arity_of",
    "cache_hints_of",
    "can_reshape",
    "constant_of",
    "has_expansion",
    "identity_of",
    "kernel_of",
    "operands_of",
    "result_dtype",
    "set_cache_hints",
    "stages_in",
    "symbols_of",
]

TileDialect = Dialect(
    "tile",
    [
        *(ConstantOp, IotaOp, MapOp, ViewOp, LoadOp, StoreOp, AtomicOp, DotOp, ReduceOp),
        *(YieldOp, FoldOp, ScanOp, SortOp, CountOp, RangeOp, AssumeOp, GridOp, StageOp),
        *(ScaledDotOp, RepackOp, RepeatOp, ReshapeOp, WindowOp),
        *(TallyOp, PermuteOp),
        *(TempOp, RequireOp, AssertOp, PrintOp, MessageOp),
    ],
    [
        TileType,
        TensorType,
        AxisAttr,
        IntsAttr,
        ExtentsAttr,
        UnitKindAttr,
        VariantAttr,
        SearchAttr,
        ScheduleAttr,
        IssueAttr,
        SplitAttr,
        HintsAttr,
    ],
)
use_direct_accessors(TileDialect)
