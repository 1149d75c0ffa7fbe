"""Every fitted number of the compiler, with what is known of it, but for the measured rates in `rates.py`.

A comment that starts "Measured" gives the timing behind the numbers under it, on an H100 unless it says
otherwise. "Reported" is an effect with no timing on record. **Every other number is a guess**: it gives the
benchmarks their present speed, but no measurement of it against another value is known. All targets share
them. `python -m tests.fingerprints` shows which kernels a change reaches.
"""

# Registers, for each thread. Under warp specialisation, a producer warpgroup and two consumer warpgroups
# share the 65,536 of a multiprocessor: (producer, consumer).
REGISTER_SPLIT, REGISTER_SPLIT_FOR_MANY_MMAS, REGISTER_SPLIT_FOR_COPIES = (40, 232), (24, 240), (104, 200)
MOST_SPILL_FOR_THE_PRODUCER = 64  # bytes, which the consumers' 8 more registers may cover
MOST_RINGS = 6  # whose cursors and coordinates fit a producer's 24 registers
MOST_USUAL_RINGS, REGISTER_SPLIT_FOR_MANY_RINGS = 8, (56, 224)  # with nine, a producer spills out of 40
MMA_TILE_REGISTERS = 200  # of a consumer's 232; the rest hold addresses and temporaries
WARP_CHAIN_REGISTERS = 184  # the same, of 255, where a chain of `mma.sync` also holds its operands
SHARED_TILE_REGISTERS = 136  # the same, of 168, where two blocks with producers share a multiprocessor
F64_OPERAND_REGISTERS = 48  # of those, where `mma.sync` multiplies f64
STREAMED_CHAIN_REGISTERS = 168  # the same for a chain of MMAs under stream-K, whose pieces need cursors
HELD_COLUMN_REGISTERS = 12  # for a bias down a swapped tile that is stored twice: 192 then spill, and 184 fit
TUNED_TILE_REGISTERS = 216  # the same for a tuner's candidates; more are sure to spill
MAIN_LOOP_REGISTERS = 168  # for a main loop's accumulators, and the epilogue's loads that move above it
PING_PONG_LOOP_REGISTERS = 216  # the same with rows and columns, such as a bias, where a consumer has 240
TILE_REGISTERS = 48  # without tensor cores: few enough for high occupancy
LEAST_CLUSTER_REGISTERS = 8  # with fewer, a row is too short to spread over a cluster

# Shared memory
STAGING_BYTES_A_WARP = 4096  # the most, for an epilogue's TMA stores
# A K-major operand with narrower chunks is padded to whole ones of 128 bytes. Measured: attention with heads
# of 72 takes 2,773 µs so, and 3,408 in rows of 64; with heads of 96, 342 µs in rows of 64, and 343 padded.
LEAST_BOX_ROW_BYTES = 64
SCRATCH_BYTES = 2048  # set aside for mbarriers, and the reductions that are lowered later
LEAST_REUSED_BYTES = 512  # reusing a buffer's place costs a barrier, which one this small is not worth
INBOX_BESIDE_RINGS = 1 / 8  # of a block's; a larger inbox for split-K reuses the rings, which costs a signal
SMALL_SLOT_BYTES = 2048  # a ring of fp8 scales up to this size gets only two slots
# Measured, in a GEMM written directly in PTX: against a ring of 4, one of 3 loses 0-2% and one of 2 24-40%.
# That TMA's rings gain from more than 4, or that `cp.async`'s behave alike, is a guess.
TMA_SLOTS, COPY_SLOTS = 8, 4
RING_BYTES, MOST_TMA_SLOTS = 208 * 1024, 24  # small steps get more slots, until they hold so much
LEAST_SLOTS_BESIDE_STAGING = 3  # where warpgroups stand side by side, whose steps can be very large
MOST_STORED_UNSTAGED = 8  # elements in a thread, of a transposed result

# GEMM tiles. Measured, directly in PTX: bf16 tiles of 128×256×64 give 795 TFLOP/s at 4096³, where cuBLAS has
# 791; at 1000×1048×520 they give 109, and 128×128 gives 150. Attention gains nothing from 176 keys over 128.
GEMM_TILE, GEMM_DEPTH_BYTES = 128, 128  # rows; the K step, which is one swizzled row
# Measured, in that GEMM: without groups of 16 tiles of 128 rows it loses up to 8%.
ROWS_SHARING_L2 = 2048
# Reported: of an H100's 132 multiprocessors, clusters of 4 may find only 120, as each lies within one GPC.
ONE_LEFT_OUT_OF, IDLE_OF_A_REMAINDER = 11, 0.55
LEAST_GEMM_TILE = 32  # of a GEMM that is too small to care
DEEPEST_K_STEP = 256
SCALED_K_STEP, SCALED_GEMV_K_STEP = 256, 2048  # where operands are decoded and scaled in the main loop
DECODED_K_STEP = 128  # where `wgmma` takes one of them from registers
DECODED_ONCE_TILE = (8, 512)  # of an operand that a stage of its own decodes
DECODING_INSTRUCTIONS = 3  # for an element of a decoded operand, with its share of a read of shared memory
MOST_DECODING_WARPS = 16  # on a multiprocessor, in blocks of one warpgroup
DECODING_TRIP, DECODING_STALLS = 75, 0.7  # cycles for a warpgroup; the share more that a lone one takes
LONE_DECODER_MMAS = 0.12  # and the share more that its MMAs take, since no decoding runs under them
CROWDED_TILE_REGISTERS = 96, 64  # of 128 with three such blocks, and of 96 with four
# Products that are scaled before they are added share a loop, and a wait, up to these.
SCALED_SUM_ROWS, SCALED_SUM_REGISTERS = 32, 32
DECODING_LOOP_REGISTERS = 64  # for such a loop's operands and sums, and the loads that move above it
BUNDLED_TILE_REGISTERS = 80  # of 112 in a bundle of four, if the scales wait for the product
# Measured: a layer of a Llama 8B in int4 takes 52, 52, 55 and 58 µs with 32, 64, 100 and 220 KB. Decoding
# is no faster than memory, so more only holds up the launch before, and the operand that follows the wait.
EARLY_CODE_BYTES = 48 * 1024  # of packed weights, that a multiprocessor fetches before its wait
LEAST_SHARED_SLOTS = 3  # of a ring that shares its mbarriers with others
ROOMY_REGISTERS = 64  # of accumulators, beside which a loop that decodes can keep its addresses too
ROTATED_REGISTERS = 12  # for the loads that a main loop starts a trip ahead; or more,
REGISTERS_WITH_ROTATED = 96  # while they and its accumulators take no more than this

F64_K_STEP = 32  # with TMA; at 4096³ on an H200, 16 takes 4% longer
GEMM_SIDES = range(8, 257, 8)
MOST_STEP_BYTES = 48 * 1024  # of a K step that is longer than usual
NEAR_THE_BEST = 1.15  # in time, at some size, to be considered for a menu
NEAR_THE_BEST_IF_MISALIGNED = 1.5
# Calls of up to USUAL_SIZE rows compile at most one binary more: a lone row is aligned where others are not.
LONGEST_SHORTLIST, SHORTLIST_FOR_MANY = 23, 12
MANY_TOKENS = 16384  # the most rows for which a shortlist is chosen; with more, waves hardly matter
# Measured: on an H200, 1001³ in bf16 takes 33.0 µs in tiles of 128 × 128, and 21.0 with K split in two.
# The estimates are 31.0 and 18.4.
SINGLE_LOAD_CYCLES = 0.21  # for each element that passes through registers, with eight warps at work
MOST_TILES = 192  # combinations of tile sizes on a stage's menu
SPILLED_BYTES_A_REGISTER = 32  # ptxas counts a spilled register once for each of its stores
USUAL_SIZE = 4096  # stands for a side of a GEMM of which nothing is known
UNEVEN_PERCENT = 150  # a guess: the tokens that an expert's tiles should hold, of the mean
TYPICAL_SPAN = 65536  # stands for any longer span

# Products of f32
SHARE_OF_THE_PEAK = 0.7  # that tensor cores, memory and splitting all reach, roughly
FMA_SHARES_OF_THE_PEAK = 0.2, 0.6  # on an H200, at 512³ and at 4096³
SPLITTING_INSTRUCTIONS = 14  # for an element of a computed operand, with the test of its range
MOST_SPLIT_ELEMENTS = 1 << 29  # of a stage's operands; their parts take 6 bytes of workspace for each
FMA_TILES, FMA_STEP = ((128, 128, 8, 0), (64, 128, 4, 0)), 16  # rows, columns, warps, resident; K step
LEAST_FMA_WARPS, FMA_TILE_REGISTERS = 6, 136  # of those tiles, for each multiprocessor; in each thread

# Stages that memory bounds
TILE_ELEMENTS = 4096
COALESCED, COALESCED_IF_SUMMED = 64, 16  # positions that a contiguous axis gets before others grow
# Measured: a recurrence over 2,048 bf16 channels takes 150 µs in tiles of 128 steps × 32, and 184 in 64 × 64.
LEAST_COALESCED = 32  # that it keeps even if the GPU is then not full, or a loop scans across it
SUMMED_FOR_AN_ATOMIC = 32  # positions of a reduction that ends in one, before the contiguous axis grows on
PAIRED_ROWS, PAIRING_WARPS = 8, 4  # that share each load of the rows that they are compared with
FEW_TRIPS = 16  # of a loop whose stage still gets the tiles of one without
WARP_ELEMENTS = 2048  # the most of a tile that one warp takes
LONE_WARP_ELEMENTS, LONE_WARPS = 1024, 32  # of a tile that one warp scans; of those for each multiprocessor
# Measured: a selective scan takes 618 µs, and 1,002 where ptxas is not told.
LONE_RESIDENT = 16  # of those blocks, which leaves a thread 128 registers
FULL_WAVES = 2  # blocks for each multiprocessor, below which tiles stay small
RESIDENT_WARPS, RESIDENT_BLOCKS = 48, 16  # on a multiprocessor, where blocks loop over the grid

# The cycles of a stage that maps and reduces rows. Only their order among configurations matters.
# Measured: rounded from fits by `benchmarks/fit_rows.py` to 62 calls, in 2 to 4 configurations each.
# Most are fixed only loosely. On those calls, the estimate's favourite loses 0.4% on average, and 3% at most.
BLOCK_START_CYCLES = 800  # until a block's first load
BLOCK_RATE_CYCLES = 150  # between blocks on a multiprocessor
MEMORY_LATENCY, L2_LATENCY = 1900, 350  # under load
BLOCK_EXCHANGE_CYCLES, CLUSTER_EXCHANGE_CYCLES, CYCLES_FOR_EACH_PEER = 110, 230, 15
SOFT_MAXIMUM = 5  # the power in which the limits add up: those that are nearly equal do not overlap fully
CLUSTER_LOSS = 0.0035  # for each doubling of a cluster
LARGE_CLUSTER_AWKWARDNESS = 3  # that loss so many times more, past the size that every card has room for
PACKING_LOSS = 0.01  # for each factor of 2 between a block's warps and 4
TURNOVER_LOSS = 0.04  # while one block gives way to the next, if a multiprocessor has no others
ROW_BYTES_A_CYCLE = 100  # between L2 and one multiprocessor

THREAD_INSTRUCTIONS, EXCHANGE_INSTRUCTIONS = 30, 15  # for its addresses; for a total that leaves its warp
# Measured: on an H200 a layer norm of 32,768 columns takes 135 µs in clusters of 4, and 143 in those of 8.
PEER_INSTRUCTIONS = 4  # more for a total, for each other block that it goes to
SKEW_INSTRUCTIONS = 45  # for the ends of a row, in each access
SHIFT_INSTRUCTIONS = 2.5  # for an element of a vector
L2_BYTES_KEPT = 16 << 20  # from one sweep of the rows in flight to the next
# Measured by ptxas: a skewed layer norm holds 56 elements in 95 registers, and 112 in 163.
ROW_REGISTERS, SKEW_REGISTERS = 24, 4  # beside the row; more for each skewed access to each row
MOST_ROW_REGISTERS = 192
LOW_OCCUPANCY = 3  # blocks, of which none can be spared

# The estimate that `explain` gives for a launch whose tiles no model of time chose
SPECIAL_A_CYCLE, SLOW_INSTRUCTIONS = 16, 2  # exponentials, roots and divisions: on a multiprocessor; for each
DENSE_ATOMICS_A_CYCLE, CYCLES_AN_ATOMIC = 4, 2  # from a multiprocessor, to neighbours; to one place
# Measured: an SpMV's gathers, which miss L1, take at most as long as 265 bytes each. Others hit more often.
GATHER_BYTES, SCATTER_BYTES = 192, 64  # that take as long as one element of either
SCAN_STEPS, SORT_STEP_INSTRUCTIONS = 3, 4  # for an element
PRODUCTS_REACH, ARITHMETIC_REACHES = 0.6, 0.7  # of the card's limits

# Stencils
MOST_CHANNELS = 4  # of a pixel or a point
FARTHEST_TAP = 16  # from the nearest other one in its window
MOST_TAPS, MOST_UNROLLED_OPERATIONS = 49, 1024  # loads of tiles in an unrolled loop; all that it has
TAPS_AT_A_TIME = 8  # of a longer loop
PATCH_REGISTERS = 112  # for what a thread loads
DOUBLING_REGISTERS = 512  # so many would cost as much, in occupancy, as twice the instructions
LEAST_PATCH_ELEMENTS, MOST_PATCH_ELEMENTS, PATCH_WARPS = 16, 64, 4
# Measured: a convolution with 9 taps takes 178 µs with 8, 265 with 16 and 294 with 32. In a loop, ptxas
# starts the patches' loads one after another.
LEAST_LOOPING_PATCH_ELEMENTS = 8
PATCH_INSTRUCTIONS = 100  # for a thread's addresses
# Measured: with 24, a causal convolution takes 147 µs in place of 121.
ACCESS_INSTRUCTIONS = 8  # for a load, its guard and L1's time
SHORT_ROW = 512  # up to this length a block takes only a cache line of it, so that little is padding
SLIGHT_PADDING = 0.04  # that a doubling of a tile may add, for its warps to share their halos
MANY_BLOCKS = 4096

# Short iterations that share a block
SHORT_ITERATION = 256  # elements
# Measured: an SpMV with 18 elements to the average row takes 366, 224 and 248 µs with 8, 16 and 32.
PACKED_WIDTH = 16  # of each row's range, in a trip together
# Measured: it takes 186 µs with these, 201 with lone rows in steps of 512, and 195 in tiles of 512.
PACKED_ELEMENTS = 1024  # of a tile of all the rows
LONE_ELEMENTS = (256, 2048)  # of a row that has the block, and of one that is longer than the latter
MOST_PACKED_ROWS, LEAST_PACKED_BLOCKS = 128, 1024

# What stays on the chip, in elements of one tile
SURELY_HELD = 4096  # it fits beside several others
SURE_TO_FIT = 16384  # an operand of a scaled GEMM, once decoded
MOST_HELD = 32768  # half a multiprocessor's registers
MOST_IN_A_CLUSTER = 16 * MOST_HELD  # or fewer, where each keeps more than a register
MOST_SORTED = 16384  # each element has its position beside it
# Measured: rows of 8,192 take 179 µs whole, and 181 to 187 in chunks.
MOST_SCANNED = 8192  # a longer scan gains nothing from being whole
MOST_SLICES = 4  # of one tile, in registers; for more, it goes to shared memory once
MOST_CARRIED = 16384  # from one chunk of a scan to the next
MOST_INDEXED_BYTES = 128 * 1024  # a tile is indexed in shared memory
LEAST_STREAMED_RUN = 16  # neighbours in memory that a streamed load should take together
SHORT_AXIS = 256  # up to this length it stays whole in a GEMM, and wherever cutting another axis serves

# Sorts and top-k
# Measured: rows of 1,024 take 118, 129 and 135 µs with 8, 16 and 32 keys to a thread. With 8, but four rows
# to a block, they take 144. Sampling takes 37, 30 and 33 µs on 4, 8 and 32 warps.
SORTED_IN_A_THREAD, MOST_SORTED_IN_A_THREAD = 8, 16
SORTED_TOGETHER, SORTING_WARPS = 1024, 8  # keys, of several rows; past so many, threads take more keys
MOST_PARKED_BYTES = 32 * 1024  # of a sort's source, which waits in shared memory beside the network
LONGEST_BLOCK_SORT = 8192  # a longer row takes radix passes
# What a block orders at once, or twice that of lone 32-bit keys, and in how many pieces it is tallied.
# Measured: 2²⁴ f32 take 567 µs in chunks of 8,192, 667 in chunks of 4,096, and 664 with 8,192 on 16 warps.
RADIX_CHUNK, RADIX_WARPS = 4096, 8
RANKING_BLOCKS = 2  # on a multiprocessor
# Measured, in chunks of 4,096: they take 667, 611 and 580 µs in 1,024, 2,048 and 4,096 shares.
RADIX_SHARES = 4096  # blocks that count and scatter, for all rows together; each has 1 or 2 KB of counts
# Measured: the best 32 of 32,768 take 249 µs, and 317 with 1,024 candidates. Groups of 32 slow sampling by
# 8%.
CANDIDATES, GROUP = 512, 16  # a top-k sorts so many, or for a large k, groups of this size
LEAST_GROUP, LEAST_SELECTED_FROM = 4, 256  # with less, sorting the row does as well
# Measured: sampling from 151,936 tokens takes 30 µs, and 40 with a quarter of this.
MOST_SELECTED_BYTES = 64 * 1024  # of a row that one block selects from
LONGEST_REPEATED_REDUCTION = 16  # a top-k computes such keys twice, rather than store them

# Split-K, and the same for other long reductions
# Tuning records and exported C depend on which GEMMs take two launches, so these two cannot follow the model.
LEAST_K, SPLIT_K_BELOW = 4096, 3  # from that many on; while large tiles fill one in so many multiprocessors
QUEUED_WAVES = 2  # of uneven tiles that are sorted by length: L2 then serves as many heads as with pairs
QUEUED_START_CYCLES = 5000  # of each such block; from 8 shapes of attention, forward and backward, on an H200
QUEUE_TAIL = 0.25  # mean tiles, by which the last of those ends after the average multiprocessor
# From so many blocks to a tile on, stream-K cuts all tiles alike: at most an eighth of the blocks then idle.
LEAST_ALIGNED_SHARES = 7
MOST_PHASES = 8  # along an axis of a grid, for it to move slowest if its tiles' work differs
MOST_K_SPLITS = 16
LEAST_SHARE_ELEMENTS, SPLIT_BLOCKS_PER_MULTIPROCESSOR = 16384, 4  # without tensor cores
CONTIGUOUS_TILE = 256  # what a block is reckoned to take of a contiguous axis
OPEN_ENDED_SPAN = 1 << 20  # stands for a loop of which only a lower bound is known
MOST_PARTIAL_BYTES = 32 << 20  # of one loop's partial results; each later loop of its stage has half as many
MOST_UNROLLED_PARTS = 16  # more are loaded as one tile, and reduced
MOST_REDUCED = 16384  # elements of that one tile
# Partial sums of a derived gradient. There are so many rows of them, times as many as have so many elements.
# Measured on an H200, for an RMS norm: rows of 4096 take 65 µs with 264, and 80 with 1,056.
PARTIAL_ROWS, PARTIAL_ROW_ELEMENTS = 132, 8192
WALKED_ELEMENTS, WALKING_WARPS = 16, 16  # of such a row in a thread; of a multiprocessor, at 128 registers
WALKED_BYTES_AHEAD = 16 << 10  # how far ahead a block prefetches its rows; a guess
ADDED_WIDTHS = {32, 64, 128}  # of the tiles whose atomics beat making their products again; others crowd them
LEAST_ADDED_SPAN = 700  # of a sum that repays their sweeps: attention loses 5% at 512, and gains 9% at 839
PARTIAL_TILE_ELEMENTS = 2048  # the same, where the rows are cut into tiles
MOST_PARTS_FOR_EACH_SHARE = 2048  # elements that each share of a later loop may combine for itself
SHARE_BYTES_IN_FLIGHT = 16 << 10  # that each share should be loading at once
LEAST_COLUMNS = 4  # of the parts that one block combines, even if the GPU is then not full
PIVOT_SAMPLE = 32  # positions of a share, about whose mean it sums squares
SHORT_RUN_BYTES, WIDE_RUN_BYTES = (
    128,
    512,
)  # below which a block takes several runs; the most of them together
LEAST_WIDENED_ROWS = 64  # of such runs

# Atomics on copies of their target in shared memory
LEAST_UPDATES_A_BIN, LEAST_PRIVATE_UPDATES = 4, 256  # with fewer, clearing and flushing cost more
PRIVATE_RESIDENT_WARPS = 32  # on a multiprocessor, which leaves a thread 64 registers
PRIVATE_BYTES_A_THREAD = 64  # that it loads for each tile
PRIVATE_BYTES_A_WARP = 4096  # of shared memory, past which a block gets no further copies

# A long scan, spread over the grid
# Measured: 65,536 elements take 4.4 µs spread, and 11.2 in a loop.
LONGEST_SERIAL_SCAN = 32768  # elements for which a loop costs less than the launch that clears the mailbox
# Measured: a prefix sum of 2²⁶ takes 208, 217 and 237 µs with 64, 32 and 16 elements to a thread.
LOOK_BACK_TILE_REGISTERS = 96
# Measured: half or twice the chunk or the window, or pauses of 0 or 400 ns, change it by 3% at most, as noise
# does.
SPREAD_WORDS, WIDEST_SPREAD = 8192, 128  # of a chunk; of one position of it
LOOK_BACK_WINDOW, LOOK_BACK_WORDS = 256, 2048  # the most entries, and words, that a block looks back at
POLL_NANOSECONDS = 100
MOST_MAILBOX_BYTES = 64_000_000

# Fusion
MOST_IN_PLACE = 16384  # elements of a row that is held, and so never loaded again
LONGEST_TRANSPOSED = 1024  # a row of which a block can hold enough to store them as columns
MOST_ACCUMULATORS = 3
# Measured: two large GEMMs without a common operand have 0.76 of their speed apart. What is large is a guess.
MANY_ELEMENTS = 1 << 20
SLOW_OPERATIONS = {"div": 4, "sqrt": 4, "rsqrt": 4, "exp": 4, "exp2": 4, "log2": 4}  # the work of others is 1
LOAD_WORK = 3
CHEAP_WORK = 24  # for each element: what a stage that waits for memory has time for
# Measured: a dequantising prologue on the right has 1.21 of the speed of two launches at 512 rows, and 0.69
# at 2,048, as if none of its work were hidden.
HIDDEN_WORK = 5  # of a left operand's, which stays in registers
UNFETCHED_WORK = 3  # times as much, where no TMA fetches what it is computed from
# Measured: attention over 4,096 fp8 keys and values takes 965 µs if it widens them, and 796 over bf16.
WIDENING_INSTRUCTIONS = 2  # for an element of a right operand
# Measured on an H200: a norm of one row before a product of 2,048 by 3,072 takes 6.2 µs folded in and 6.9
# apart; before one of 65,536 columns, 67.2 and 64.7; for 16 rows of 4,096 by 6,144, 20.7 and 17.1.
MOST_FOLDED_COLUMNS = 128  # for each multiprocessor: one wave, in which each block takes the norm once
HANDOVER_CYCLES = 950  # measured: the most that a trip of such a product waits for its operand, for a block
LONGEST_FOLDED_ROW = 8192  # 64 registers in each thread of a warpgroup
# Measured: two slices of 64 columns have 1.06 of the speed of two launches at one row, and 0.85 from 256 on;
# slices of 32 have 0.85 at one row.
LEAST_SLICE, MOST_ROWS_OF_A_NARROW_SLICE = 64, 16
MOST_SLOW_READS = 2  # of a tensor, in place of a copy that the tensor cores would read faster

# Loads, launches and exchanges
SMALL_LOAD, MOST_SMALL_LOADS = 2, 4  # elements in a thread; how many may be hoisted, as each keeps registers
SHARED_RUN = 8  # neighbours that a thread reads from a slot together
MOST_CHEAP_OPERATIONS = 24  # on positions and scalars, of a tile that is rematerialised at each use
MOST_REMATERIALIZED = 32  # the depth of a chain that is worth computing again in another layout
# Measured: a selective scan takes 619 µs, and 775 where no vector counts as costly.
COSTLY_VECTOR, WORTH_AN_EXCHANGE = 32, 128  # work for each element; that a thread repeats, of such a vector
PARTS_IN_A_THREAD = 4  # of a reduction across warps; more are shared among lanes
# Measured, as shares of a copy's speed, like the figures below: a cross-entropy of 65 columns has 0.91 skewed
# and 0.40 otherwise, one of 777 has 0.98 and 0.93, and one of 1,002, with 4-byte accesses, 0.98 and 0.97.
SKEWED_BELOW_BYTES = 8  # of the accesses that a row of narrow elements has as it is
# Measured: a softmax of 65 columns has 0.52 with runs of 8 and 0.94 with 4. One of 299 has 1.00 with 8.
SKEWED_RUN, SHORT_SKEWED_ROW = 8, 256
# For rows up to each length, the bytes of the loads that a misaligned run is shifted out of. Measured, on
# layer norms against 8 bytes: 4 gain 4% at 129 columns, and 16 gain 2% at 100,003 and 200,001, but -1% to 2%
# below.
SHIFTED_PIECE_BYTES = ((256, 4), (65536, 8), (float("inf"), 16))
# Measured: a layer norm of 86,641 columns takes 186 µs, and 192 with 0.
SHIFTED_RUNS_FREED = 0.5  # one run is loaded ahead, and so many more for each that has left its registers
# Measured: a softmax of 262,144 columns has 1.00 at 3 MB, 0.97 at 6 and 0.83 at 10.
PREFETCHED_BYTES = 3 << 20
# Measured: prefetching takes layer norms of 777 and 5,001 columns from 0.91 and 0.96 to 1.00 and 0.99. Small
# blocks that store no skewed row gain -2% to 1%.
LEAST_PREFETCHING_BYTES, LEAST_PREFETCHING_IF_SKEWED = (
    64 << 10,
    1 << 10,
)  # that a block loads, outside a cluster
# Reported: with more blocks, programmatic dependent launch costs more than it saves.
MOST_BLOCKS_TO_LAUNCH_EARLY = 4096
MOST_ROWS_IN_A_CHAIN = 32  # of a product: up to here the tensor cores outrun memory several times
LATE_START_CYCLES = 4000  # measured: 2 to 3 µs, for a product in a chain that cannot start early
EMPTY_LAUNCH_SECONDS = 2e-6  # a guess, below which `explain` calls a stage too brief to judge

# Scheduling a loop. The cycles are a multiprocessor's, and only their ratios matter.
PRODUCT_BYTES_A_CYCLE, ELEMENTS_A_CYCLE = 4096, 128  # M × N × the bytes of K; of an elementwise operation
SCHEDULED_TILE_REGISTERS = 216  # the most that a schedule may keep in accumulators and MMAs' operands
REGISTERS_WITH_A_HOISTED_MMA = 176  # in all tiles, where a loop has too many MMAs to start at once; a guess
BEARABLE_SPILL_BYTES = 128  # outside the steady trips of a crowded loop, where they beat a smaller tile
BEARABLE_SPILL_BYTES_BESIDE_ATOMICS = 256  # which a smaller tile would double; 484 cost attention 4%
CROWDED_REGISTERS = 192  # from so many on, the consumers get all that the producer can spare
LEAST_HIDDEN_SHARE = 1 / 8  # of arithmetic under its own trip's MMAs; with less, some MMAs run a trip late
# A producer that converts operands: the slots of a ring that it fills, its runs of loads in flight, and the
# registers that it has for other tiles.
# Measured: 7 runs in place of 3 change attention over fp8 by under 1%.
CONVERTED_SLOTS, CONVERTER_READS_AHEAD, CONVERTER_TILE_REGISTERS = 3, 3, 16
CONVERTER_OTHER_REGISTERS = 40  # with those; the rest may hold the tile that it converts

# Unrolling
LOADS_IN_FLIGHT = 32  # in a thread, of a copy that passes through registers
# A substitution: the rows in a thread among which a trip picks; its elements of all tiles in all trips.
LEAST_UNROLLED_ROWS, MOST_UNROLLED_ELEMENTS = 4, 16384
FMA_UNROLL = 4  # along K, without tensor cores
LEAST_UNROLLED_SUMS = 64  # in a thread, for a main loop's step to be unrolled further
MOST_UNROLLED_FMAS = 1024
LONGEST_FMA_CHAIN = 8  # in a reduction; each waits for the last
COLUMNS_AT_ONCE = 32  # of a read of tensor memory

# The `torch.compile` backend's own fusion
CHEAP_INSTRUCTIONS, CHEAP_READS = 12, 1.25  # for an element; bytes read for each byte of the result
ENOUGH_ROWS = 64  # to occupy a GPU with a block or a cluster to a row
SHORT_ROW_TO_FUSE, SHORT_COLUMN = 1 << 17, 1 << 10
ENOUGH_ELEMENTS = 1024  # for a block
BLOCKS_TO_SHARE_KEYS, LEAST_SHARES_OF_KEYS = 128, 4  # of decoding; fewer would not pay for a launch
TYPICAL_SIZE = 1000  # stands for a dynamic size
