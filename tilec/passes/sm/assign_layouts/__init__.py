"""Decides which thread holds each element of each tile.

    %x = tile.load … : tile<bf16[1, 4096]>
becomes
    %x = tile.load … vector=8 : tile<bf16[1, 4096], "-, r8 t128:1 r4">

Tiles that meet in elementwise operations or a loop's variable form one group with one layout. MMAs fix
their groups' layouts; the largest group left takes the one that coalesces its accesses. Layouts spread
through views, reductions and broadcasts. Where two still disagree, a cheap tile or a vector of
indices is rematerialised in the wanted layout, and any other is converted.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from networkx.utils import UnionFind
from xdsl.context import Context
from xdsl.dialects.builtin import IntAttr, ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from tilec import dtypes
from tilec.analysis.accesses import VECTOR_BYTES, contiguous_axis, run_axis, widest_vector
from tilec.analysis.bounds import Bounds
from tilec.analysis.dataflow import carries_of, inner_loops_around, is_cheap, is_pure, written_tensors
from tilec.analysis.polynomials import Polynomials
from tilec.analysis.rows import reduced_rows, row_layout, widest_share
from tilec.cost import tunables
from tilec.dialects import sm, tile
from tilec.dialects.build import Builder
from tilec.dialects.forms import Form
from tilec.dialects.layout import WARP, Digit, Layout
from tilec.dialects.types import dtype_of, is_tile, layout_of, retype, shape_of, value_type
from tilec.passes.rewriting import kernels_in, maker, ops_in, remove_dead_code, replace, target_of
from tilec.passes.sm.assign_layouts.costly_vectors import is_worth_its_own_layout
from tilec.passes.sm.assign_layouts.patches import in_patches, settle_window
from tilec.passes.sm.assign_layouts.regrouped_layouts import for_decoding, regrouped
from tilec.passes.sm.assign_layouts.serial_axes import (
    convert_for_users,
    detach_reducing_loops,
    scanned_axes,
    serial_layout,
)
from tilec.passes.sm.assign_layouts.sort_layouts import around_tally, of_sort, of_tally

_TAKES_ANY_LAYOUT = sm.SliceOp | sm.ConvertOp | sm.ToSharedOp | sm.PutOp | sm.AwaitOp


class AssignLayouts(ModulePass):
    name = "assign-layouts"
    needs = Form.NATIVE
    leaves = Form.LAID_OUT

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for kernel in kernels_in(op):
            polynomials = Polynomials(kernel, Bounds(kernel))
            for stage in tile.stages_in(kernel):
                _Assignment(stage, polynomials).run()
                for window in ops_in(stage, tile.WindowOp):
                    settle_window(window, polynomials)
            remove_dead_code(kernel)


def _unviewed(view: tile.ViewOp, layout: Layout) -> Layout:
    axes = view.axes.data
    return layout.viewed([axes.index(i) if i in axes else -1 for i in range(len(shape_of(view.source)))])


def set_layout(value: SSAValue, layout: Layout) -> None:
    retype(value, value_type(dtype_of(value), shape_of(value), layout))


def _is_a_wide_vector(layout: Layout) -> bool:
    """As one for each column of an accumulator is. If it also serves the rows, their layout is cheaper."""
    return sum(extent > 1 for extent in layout.shape) == 1 and math.prod(layout.local_shape) > 4


def _may_move_vectors(access: tile.Access) -> bool:
    if isinstance(access, sm.CopyOp):  # one that transposes parts the neighbours
        return contiguous_axis(access) in (len(shape_of(access.tile)) - 1, None)
    if not isinstance(access, tile.AtomicOp):
        return True
    only_adds = access.kind.data == "add" and not access.result.uses
    return only_adds and dtype_of(access.base) is dtypes.f32 and target_of(access).has_vector_atomics


class _Assignment:
    def __init__(self, stage: tile.StageOp, polynomials: Polynomials) -> None:
        self.serial_axes = detach_reducing_loops(stage) | scanned_axes(stage)
        self.warps, self.across, self.ops = stage.warp_count, stage.warps_across, ops_in(stage, Operation)
        self.has_tensor_memory = any(isinstance(op, sm.ReadSumsOp) for op in self.ops)
        self.has_mmas = any(isinstance(op, sm.Accumulator) for op in self.ops)
        self.is_in_halves = self.across > 1 and target_of(stage).has_wgmma
        arguments = [x for op in self.ops for region in op.regions for b in region.blocks for x in b.args]
        tiles = list(filter(is_tile, [*arguments, *(result for op in self.ops for result in op.results)]))
        self.cheap = set(filter(is_cheap, tiles))
        self.held: list[SSAValue] = [value for value in tiles if value not in self.cheap]
        self.vectors: dict[tile.Access, int] = {
            op: widest_vector(op, polynomials) if _may_move_vectors(op) else 1
            for op in self.ops
            if isinstance(op, tile.Access)
        }
        self.rows = reduced_rows(stage)
        self.ragged = {shape_of(op.tile) for op in self.vectors if tile.RAGGED in op.attributes}
        self.groups = UnionFind(self.held)
        self.layouts: dict[SSAValue, Layout] = {}  # by each group's root
        self.links: list[tuple[SSAValue, SSAValue, Callable[[Layout], Layout]]] = []
        self.anchored: set[SSAValue] = set()
        self.recomputable = self._find_recomputable(written_tensors(stage))
        self.operands = {op: tuple(op.operands) for op in self.ops}  # as they are before any is replaced
        self.copies: dict[tuple[SSAValue, Layout], SSAValue] = {}

    def run(self) -> None:
        for op in self.ops:
            self._relate(op)
        self._choose()
        for value in self.held:
            set_layout(value, self.layouts[self.groups[value]])
        for op in self.ops:
            if not any(result in self.cheap for result in op.results):
                for (user, index), layout in list(self._demands(op)):
                    user.operands[index] = self._in_layout(user.operands[index], layout, user)
        for op in self.ops:
            if isinstance(op, sm.ConvertOp) and op.source.type == op.result.type:
                replace(op, [op.source])

    def _relate(self, op: Operation) -> None:
        """Joins what must be alike, and links what follows from another's layout."""
        families = [
            [*carry.values, *(user.operands[i] for user, i in carry.sources)] for carry in carries_of(op)
        ]
        if isinstance(op, tile.MapOp | tile.Access | sm.FromSharedOp):
            families.append([op.tile if isinstance(op, tile.Access) else op.results[0], *op.operands])
        elif isinstance(op, sm.FmaDotOp | sm.Mma) and op.addend is not None:
            families.append([op.result, op.addend])
        elif isinstance(op, tile.WindowOp):
            families.append(list(op.taps))
        elif isinstance(op, sm.AwaitOp):
            families += map(list, zip(op.outputs, op.values))
        elif isinstance(op, sm.PartialSums):
            families += map(list, zip(op.totals, op.parts))
        elif isinstance(op, tile.ReduceOp | sm.SliceOp):
            families.append([op.source, op.result])
        elif isinstance(op, tile.SortOp):
            families.append([*op.results])
            if self._is_held(op.source):
                self.links.append((op.source, op.values, partial(of_sort, op, self.warps)))
                self.links.append((op.values, op.source, lambda layout: layout))
        elif isinstance(op, tile.PermuteOp):
            families.append([op.places, op.source])
        elif isinstance(op, tile.ScanOp):
            families.append([*op.outputs, *op.sources])
        elif isinstance(op, tile.ViewOp) and self._is_held(op.result):
            self.links.append((op.source, op.result, lambda layout: layout.viewed(op.axes.data)))
            self.links.append((op.result, op.source, lambda layout: _unviewed(op, layout)))
        elif isinstance(op, tile.Regrouping) and self._is_held(op.source):
            self.links.append((op.source, op.result, lambda layout: regrouped(op, layout, op.result)))
            self.links.append((op.result, op.source, lambda layout: regrouped(op, layout, op.source)))
        for head, *others in families:
            for other in filter(self._is_held, others if self._is_held(head) else ()):
                if shape_of(other) == shape_of(head):
                    self.groups.union(head, other)
                else:
                    self.links.append((head, other, partial(Layout.projected, shape=shape_of(other))))

    def _is_held(self, value: SSAValue) -> bool:
        return is_tile(value) and value not in self.cheap

    def _choose(self) -> None:
        following: dict[SSAValue, list[tuple[SSAValue, Callable[[Layout], Layout]]]] = {}
        for source, target, derive in self.links:
            following.setdefault(self.groups[source], []).append((self.groups[target], derive))

        def spread(seeds: list[tuple[SSAValue, Layout]]) -> None:
            soon, late = deque(seeds), deque[tuple[SSAValue, Layout]]()
            while soon or late:  # breadth first
                value, layout = (soon or late).popleft()
                if (root := self.groups[value]) not in self.layouts:
                    self.layouts[root] = layout
                    derived = ((target, derive(layout)) for target, derive in following.get(root, []))
                    for seed in (seed for seed in derived if not self._stays_apart(*seed)):
                        (late if self.has_mmas and _is_a_wide_vector(seed[1]) else soon).append(seed)

        fixed: list[SSAValue] = [op.result for op in self.ops if isinstance(op, sm.Accumulator)]
        fixed += [op.a for op in self.ops if isinstance(op, sm.Mma) and self._is_held(op.a)]
        spread([(value, self._accumulator(shape_of(value))) for value in fixed])
        scales = [op.source for op in self.ops if isinstance(op, sm.PutScalesOp) and self._is_held(op.source)]
        spread([(value, Layout.scales(shape_of(value))) for value in scales])
        self.anchored = set(self.layouts)
        for op in self.ops:
            if isinstance(op, tile.StoreOp) and op.patch and self._is_held(op.value):
                patch, inner = op.patch.data, run_axis(op) or 0
                spread([(op.value, in_patches(shape_of(op.value), patch, self.warps, inner))])
        for tally in (op for op in self.ops if isinstance(op, tile.TallyOp)):
            spread([(x, layout) for x, layout in around_tally(tally, self.warps) if self._is_held(x)])
        accesses: dict[SSAValue, list[tile.Access]] = {}
        for access in (op for op in self.ops if isinstance(op, tile.Access)):
            if self._is_held(access.tile):
                accesses.setdefault(self.groups[access.tile], []).append(access)
            elif is_tile(access.tile):  # a copy: its indices and mask are all that it holds
                own = self._coalesced(shape_of(access.tile), [access])
                spread([(x, own.projected(shape_of(x))) for x in access.operands if self._is_held(x)])
        fetched = {
            self.groups[op.result] for op in self.ops if isinstance(op, sm.FromSharedOp) and not op.indices
        }
        packed = {op.packed for op in self.ops if isinstance(op, tile.RepackOp)}
        for op in self.ops if self.anchored else ():
            if isinstance(op, tile.RepackOp) and op.unpacks and self._is_held(op.source):
                layout = for_decoding(shape_of(op.source), self.warps)
                spread([(op.source, layout)] if layout else [])
        in_memory = fetched | accesses.keys()
        spread(list(self._repeated_vectors(in_memory)))

        def loads_broadcast_to(value: SSAValue) -> list[tile.Access]:
            """Where all pairs of two tiles' rows are reduced, no access has the shape of the pairs."""
            near = (x for root, _ in following.get(self.groups[value], []) for x in accesses.get(root, []))
            shape = shape_of(value)
            alike = (x for x in near if isinstance(x, tile.LoadOp) and len(shape_of(x.tile)) == len(shape))
            return [x for x in alike if (shape, contiguous_axis(x)) in self.rows]

        for value in sorted(
            self.held,
            key=lambda x: (-math.prod(shape_of(x)) * (1 + (x in packed)), self.groups[x] not in in_memory),
        ):
            if self.groups[value] not in self.layouts:
                run = tunables.SHARED_RUN if self.groups[value] in fetched else 1
                own = accesses.get(self.groups[value]) or loads_broadcast_to(value)
                spread([(value, self._coalesced(shape_of(value), own, run))])

    def _repeated_vectors(self, in_memory: set[SSAValue]) -> Iterator[tuple[SSAValue, Layout]]:
        """An MMA's operand that repeats a vector: threads along the repeats would all do the same work."""
        staged = {self.groups[op.source] for op in self.ops if isinstance(op, sm.ToSharedOp)} - in_memory
        for op in self.ops if self.has_mmas else ():
            if not (isinstance(op, tile.MapOp) and op.kind.data == "broadcast" and self._is_held(op.of[0])):
                continue
            short, shape = shape_of(op.of[0]), shape_of(op.result)
            if self.groups[op.result] in staged and max(short) == math.prod(short) == max(shape):
                axes = Layout.coalesced(short, self.warps, short.index(max(short)), 1).axes
                yield op.result, Layout.of([[*x, Digit(b // a)] for x, a, b in zip(axes, short, shape)])

    def _stays_apart(self, root: SSAValue, layout: Layout) -> bool:
        """MMAs leave no room for the exchange, and a stage of rows is timed without one."""
        if root in self.layouts or self.rows or self.has_mmas:
            return False
        group = [value for value in self.held if self.groups[value] is root]
        if is_costly := is_worth_its_own_layout(group, layout, self.warps):
            self.recomputable.difference_update(group)
        return is_costly

    def _accumulator(self, shape: tuple[int, ...]) -> Layout:
        if self.has_tensor_memory:
            return Layout.from_tensor_memory(shape)
        if self.is_in_halves:
            return Layout.accumulator_in_halves(shape)
        return Layout.accumulator(shape, self.warps, self.across)

    def _coalesced(self, shape: tuple[int, ...], accesses: list[tile.Access], run: int = 1) -> Layout:
        wishes = [
            (self.vectors[access], axis)
            for access in accesses
            if (axis := contiguous_axis(access)) is not None and shape[axis] > 1
        ]
        vector, inner = max(wishes, default=(run, len(shape) - 1))
        # L2 takes atomics a sector at a time, and a longer run would fill only half of one with each.
        atomics = (self.vectors[x] for x in accesses if isinstance(x, tile.AtomicOp) and self.vectors[x] > 1)
        vector = min([vector, *atomics])
        vector = widest_share(shape, self.warps, vector)
        if shape in self.ragged:  # few lanes to a row, since each repeats the work on its bounds
            return row_layout(shape, self.warps, inner, 1, VECTOR_BYTES)
        if shape in self.serial_axes:
            axis = self.serial_axes[shape]
            has_runs = wishes or (run > 1 and axis != inner)
            return serial_layout(shape, self.warps, axis, inner if has_runs else None, vector)
        if wishes and (shape, inner) in self.rows:
            return row_layout(shape, self.warps, inner, vector, min(dtype_of(x.tile).bytes for x in accesses))
        return Layout.coalesced(shape, self.warps, inner, vector)

    def _access_layout(self, access: tile.Access) -> Layout:
        """Its group's, unless that would scatter a warp across memory, as after a transpose."""
        shape, axis = shape_of(access.tile), contiguous_axis(access)
        own = self._coalesced(shape, [access])
        if access.tile in self.cheap:
            return own
        given = self.layouts[self.groups[access.tile]]
        if axis is None or sum(extent > 1 for extent in shape) < 2:
            return given
        if self.groups[access.tile] in self.anchored:
            return self._beside_accumulator(access, axis, given, own)
        is_paired = dtype_of(access.tile).bits == 16 and self.vectors[access] >= 8
        if is_paired and isinstance(access, tile.StoreOp) and (whole := given.quads_transposed(axis)):
            return whole  # as after `interleave-operands`
        along_lanes = shape[axis] == 1 or any(digit.stride == 1 for digit in given.axes[axis])
        return given if along_lanes or given.local_shape[axis] == shape[axis] else own

    def _beside_accumulator(self, access: tile.Access, axis: int, given: Layout, own: Layout) -> Layout:
        """A narrow pair fills half a sector, and L2 is slow to merge smaller pieces still."""
        if dtype_of(access.tile).bits not in (8, 16):
            return given
        if self.vectors[access] >= 8:
            squares = given.squares_transposed(axis) if dtype_of(access.tile).bits == 16 else None
            return given.quads_transposed(axis) or squares or given
        is_final = isinstance(access, tile.StoreOp) and not inner_loops_around(access)
        is_dense = not any(map(is_tile, access.starts)) and shape_of(access.tile)[axis] >= 2 * WARP
        return own if is_final and is_dense else given

    def _demands(self, op: Operation) -> Iterator[tuple[tuple[Operation, int], Layout]]:
        """The layout that each tile operand must have."""
        for carry in carries_of(op):
            if is_tile(carry.values[0]):
                yield from ((source, layout_of(carry.values[0])) for source in carry.sources)
        if not isinstance(op, tile.Op):
            return
        frame = self._settle_access(op) if isinstance(op, tile.Access) and is_tile(op.tile) else None
        for index, operand in enumerate(op.operands):
            if not is_tile(operand):
                continue
            shape = shape_of(operand)
            if isinstance(op, sm.Mma | sm.StoreAsyncOp):
                layout = self._accumulator(shape)
            elif isinstance(op, sm.PartialSums):
                layout = layout_of(op.totals[index - len(op.operands)])  # its parts come last
            elif isinstance(op, sm.PutScalesOp):
                layout = Layout.scales(shape)
            elif isinstance(op, tile.TallyOp):
                layout, counts = of_tally(op, self.warps)
                self._produce_in(op.counts, counts)
                self._produce_in(op.earlier, layout)
            elif isinstance(op, tile.PermuteOp):
                layout = self._coalesced(shape, []) if op.places in self.cheap else layout_of(op.places)
            elif isinstance(op, tile.ViewOp):
                layout = _unviewed(op, layout_of(op.result))
            elif isinstance(op, tile.Regrouping):
                layout = regrouped(op, layout_of(op.result), op.source)
            elif isinstance(op, tile.ReduceOp | _TAKES_ANY_LAYOUT):
                layout = self._coalesced(shape, []) if operand in self.cheap else layout_of(operand)
            else:
                layout = (frame or layout_of(op.results[0])).projected(shape)
            yield (op, index), layout
            if isinstance(op, tile.ReduceOp | sm.SliceOp):
                self._produce_in(op.result, layout.projected(shape_of(op.result)))
            elif isinstance(op, tile.RepackOp):  # the two halves of a byte are in one thread
                self._produce_in(op.result, regrouped(op, layout, op.result))

    def _settle_access(self, access: tile.Access) -> Layout:
        layout, axis = self._access_layout(access), contiguous_axis(access)
        if axis is not None:
            access.vector = IntAttr(math.gcd(self.vectors[access], layout.run_length(axis)))
        if access.results:
            self._produce_in(access.results[0], layout)
        return layout

    def _produce_in(self, value: SSAValue, layout: Layout) -> None:
        """An operation can only give this layout; its users get their group's all the same."""
        if layout_of(value) != layout:
            self.layouts[self.groups[convert_for_users(value)]] = layout_of(value)
            set_layout(value, layout)

    def _in_layout(self, value: SSAValue, layout: Layout, user: Operation) -> SSAValue:
        if value in self.cheap:  # right beside its user, so that it hardly lives
            return self._rematerialized(value, layout, Builder.before(user))
        if layout_of(value) == layout:
            return value
        if (value, layout) not in self.copies:
            builder, type = Builder.after_definition(value), value_type(dtype_of(value), layout.shape, layout)
            self.copies[value, layout] = (
                self._rematerialized(value, layout, builder)
                if value in self.recomputable
                else builder.add(sm.ConvertOp(value, type)).result
            )
        return self.copies[value, layout]

    def _rematerialized(self, value: SSAValue, layout: Layout, builder: Builder) -> SSAValue:
        original = maker(value, Operation)
        copy = builder.add(original.clone())
        copy.operands = self.operands[original]
        set_layout(copy.results[0], layout)
        if isinstance(copy, tile.LoadOp) and (axis := contiguous_axis(copy)) is not None:
            copy.vector = IntAttr(math.gcd(self.vectors[maker(value, tile.LoadOp)], layout.run_length(axis)))
        for index, operand in enumerate(copy.operands):
            if is_tile(operand):
                is_view = isinstance(copy, tile.ViewOp)
                wanted = _unviewed(copy, layout) if is_view else layout.projected(shape_of(operand))
                copy.operands[index] = self._in_layout(operand, wanted, copy)
        return copy.results[0]

    def _find_recomputable(self, written: set[SSAValue]) -> set[SSAValue]:
        """Vectors, such as a gather's indices, that follow from positions and unchanging tensors alone."""
        depths: dict[SSAValue, int] = dict.fromkeys(self.cheap, 0)
        most = tunables.MOST_REMATERIALIZED
        for op in self.ops:
            if isinstance(op, tile.MapOp | tile.ViewOp | tile.LoadOp) and is_pure(op, written):
                depth = 1 + max((depths.get(x, most) for x in op.operands if is_tile(x)), default=0)
                if depth <= most and sum(extent > 1 for extent in shape_of(op.result)) <= 1:
                    depths.setdefault(op.result, depth)
        return set(depths)
