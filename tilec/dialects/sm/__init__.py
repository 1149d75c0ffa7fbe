"""The sm dialect: what one multiprocessor does. It mixes with the tile dialect, whose tiles get layouts.

A *channel* is a ring of slots in shared memory, used first in, first out: `fetch` or `copy` fills the next
free slot, `take` waits for the next full one, `release` frees the oldest taken. Each role keeps its own
place in the ring for the whole launch, so these operations move without any change to their operands.
"""

from xdsl.ir import Dialect

from tilec.dialects.sm.addresses import PrefetchOp, StrideOp
from tilec.dialects.sm.channels import (
    AcquireOp,
    ChannelOp,
    CopyOp,
    DrainStoresOp,
    FetchOp,
    OpenChannelsOp,
    PutOp,
    ReleaseOp,
    StagingOp,
    StoreAsyncOp,
    TakeOp,
    ZeroTailOp,
)
from tilec.dialects.sm.memory import (
    COLUMN_BYTES,
    COLUMNS,
    LANES,
    MBARRIER_BYTES,
    AllGatherOp,
    Allocation,
    ChannelType,
    FromSharedOp,
    Shared,
    SharedType,
    ToSharedOp,
    shared_of,
)
from tilec.dialects.sm.products import AwaitOp, FmaDotOp, MmaOp, Product, Sums, WarpMmaOp
from tilec.dialects.sm.tensor_memory import (
    FinishProductsOp,
    FreeTensorMemoryOp,
    PublishOp,
    PutScalesOp,
    ReadSumsOp,
    TensorMemoryOp,
    TensorMmaOp,
    is_the_issuers,
)
from tilec.dialects.sm.threads import (
    RARE,
    AnyInWarpOp,
    AwaitClusterOp,
    AwaitLaunchOp,
    BarrierOp,
    ConvertOp,
    ProxyFenceOp,
    QueryOp,
    RoleOp,
    TransposeQuadsOp,
    TurnOp,
    WarpReduceOp,
)

__all__ = [
    "COLUMNS",
    "COLUMN_BYTES",
    "LANES",
    "MBARRIER_BYTES",
    "RARE",
    "AcquireOp",
    "AllGatherOp",
    "Allocation",
    "AnyInWarpOp",
    "AwaitClusterOp",
    "AwaitLaunchOp",
    "AwaitOp",
    "BarrierOp",
    "ChannelOp",
    "ChannelType",
    "ConvertOp",
    "CopyOp",
    "DrainStoresOp",
    "FetchOp",
    "FinishProductsOp",
    "FmaDotOp",
    "FreeTensorMemoryOp",
    "FromSharedOp",
    "MmaOp",
    "OpenChannelsOp",
    "PrefetchOp",
    "Product",
    "ProxyFenceOp",
    "PublishOp",
    "PutOp",
    "PutScalesOp",
    "QueryOp",
    "ReadSumsOp",
    "ReleaseOp",
    "RoleOp",
    "Shared",
    "SharedType",
    "SmDialect",
    "StagingOp",
    "StoreAsyncOp",
    "StrideOp",
    "Sums",
    "TakeOp",
    "TensorMemoryOp",
    "TensorMmaOp",
    "ToSharedOp",
    "TransposeQuadsOp",
    "TurnOp",
    "WarpMmaOp",
    "WarpReduceOp",
    "ZeroTailOp",
    "is_the_issuers",
    "shared_of",
]

SmDialect = Dialect(
    "sm",
    [
        *(QueryOp, RoleOp, AwaitLaunchOp, AwaitClusterOp, BarrierOp, ProxyFenceOp, StrideOp, PrefetchOp),
        *(ChannelOp, OpenChannelsOp, FetchOp, AcquireOp, CopyOp, PutOp, TakeOp, ReleaseOp, ZeroTailOp),
        *(ToSharedOp, AllGatherOp, FromSharedOp, ConvertOp, TransposeQuadsOp, WarpReduceOp, AnyInWarpOp),
        *(FmaDotOp, WarpMmaOp, MmaOp, AwaitOp, TurnOp, StagingOp, StoreAsyncOp, DrainStoresOp),
        *(
            FinishProductsOp,
            FreeTensorMemoryOp,
            PublishOp,
            PutScalesOp,
            ReadSumsOp,
            TensorMemoryOp,
            TensorMmaOp,
        ),
    ],
    [SharedType, ChannelType],
)
