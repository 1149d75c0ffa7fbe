"""The order of a stage that is one run of many products, so that few of its matrices are held at once.

Its *ends* are the writes and the reductions of matrices. Values are computed as the next write needs them,
but an end comes out of turn if less is held after it, or if it takes no product and no load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilec.gradients import building as b
from tilec.gradients.graph import Level, Node, Write, reachable
from tilec.gradients.rewriting import Rewriter

_MOST_MATRICES = 200  # since the search takes cubic time
Step = Node | int  # the number of a write


def steps_of(writes: Sequence[Write]) -> list[Node | Write] | None:
    """None unless they are such a run, and may come in any order."""
    nodes, buffers = reachable(x for write in writes for x in write.nodes), {x.buffer for x in writes}
    if sum(x.kind == "dot" for x in nodes) < 2 or sum(b.rank_of(x) > 1 for x in nodes) > _MOST_MATRICES:
        return None
    if len(buffers) < len(writes):
        return None
    for node in nodes:
        is_branch = node.kind == "select" and node.extents and not node.operands[0].extents
        is_reread = node.kind == "load" and node.detail[0] in buffers
        if is_branch or is_reread or node.kind in ("loop", "carried", "final"):
            return None
    turning = Rewriter(lambda x: _with_turned_products(x, turning))
    writes = [write._replace(value=turning.node(write.value)) for write in writes]
    # A vector that is added to is loaded first, so that its way from memory is hidden.
    olds = {x: b.load(x.buffer, x.access) for x in writes if x.kind == "add" and len(x.access.extents) == 1}
    writes = [x._replace(kind="store", value=b.add(olds[x], x.value)) if x in olds else x for x in writes]
    return [*olds.values(), *(writes[x] if isinstance(x, int) else x for x in _Order(writes).steps())]


def _with_turned_products(node: Node, rewriter: Rewriter) -> Node | None:
    """`(a.T @ b + c.T @ d).T` as `b.T @ a + d.T @ c`, whose result need not be transposed."""
    if node.kind != "view" or node.detail != (1, 0) or not _sums_products(total := node.operands[0]):
        return None
    return b.apply(total.kind, *(rewriter.node(b.transposed(x)) for x in total.operands))


def _sums_products(node: Node) -> bool:
    matrices = [x for x in node.operands if b.rank_of(x) > 1]
    is_linear = node.kind in ("add", "sub", "neg", "mul") and len(node.extents) == 2
    return is_linear and bool(matrices) and all(x.kind == "dot" or _sums_products(x) for x in matrices)


def _is_product(step: Step) -> bool:
    return isinstance(step, Node) and step.kind == "dot"


def _bytes(node: Node) -> float:
    sizes = (e.fixed_size if isinstance(e, Level) else e if isinstance(e, int) else 1 for e in node.extents)
    return math.prod(sizes) * node.dtype.bits / 8


class _Order:
    def __init__(self, writes: Sequence[Write]) -> None:
        nodes = reachable(write.value for write in writes)
        # The operand that takes more products goes first, so that the other is not held meanwhile.
        depths: dict[Node, int] = {}
        for node in nodes:
            depths[node] = max((depths[x] for x in node.operands), default=0) + (node.kind == "dot")
        self._needs: dict[Step, Sequence[Node]] = {
            x: sorted(x.operands, key=lambda y: -depths[y]) for x in nodes
        }
        self._needs |= {i: [write.value] for i, write in enumerate(writes)}
        self._count = len(writes)
        # What a load or positions give by views and conversions alone takes no registers until it is used.
        self._held: dict[Node, Node] = {}
        for node in (x for x in nodes if b.rank_of(x) > 1 and x.dtype.is_float and x.kind != "load"):
            if node.kind not in ("view", "cast", "broadcast", "constant"):
                self._held[node] = node
            elif node.operands and (source := self._held.get(node.operands[0])):
                self._held[node] = node if node.kind == "cast" else source
        self._users: dict[Node, set[Step]] = {x: set() for x in self._held.values()}
        for step, needs in self._needs.items():
            for node in (x for x in needs if x in self._held):
                self._users[self._held[node]].add(step)
        sums = (x for x in nodes if x.kind == "reduce" and b.rank_of(x.operands[0]) > 1)
        self._ends: list[Step] = [*sums, *range(len(writes))]
        self._maps = [x for x in self._users if b.is_map(x)]

    def steps(self) -> list[Step]:
        done: dict[Step, None] = {}
        for i in range(self._count):
            while i not in done:
                goal = self._relieving(done)
                steps = self._missing(i if goal is None else goal, done)
                count = next((n + 1 for n, x in enumerate(steps) if _is_product(x)), len(steps))
                done = self._with_light_ends(done | dict.fromkeys(steps[:count]))
        return list(done)

    def _missing(self, step: Step, done: dict[Step, None]) -> list[Step]:
        found: dict[Step, None] = {}

        def visit(own: Step) -> None:
            if own not in done and own not in found:
                for operand in self._needs[own]:
                    visit(operand)
                found[own] = None

        visit(step)
        return list(found)

    def _live(self, done: dict[Step, None]) -> float:
        return sum(_bytes(x) for x, users in self._users.items() if x in done and not users <= done.keys())

    def _settled(self, done: dict[Step, None]) -> dict[Step, None]:
        """With each elementwise operation that is ready, and takes the place of an operand."""
        for node in (x for x in self._maps if x not in done):
            missing = self._missing(node, done)
            if self._is_light(missing) and any(x in self._held for x in node.operands):
                after = done | dict.fromkeys(missing)
                done = after if self._live(after) <= self._live(done) else done
        return done

    @staticmethod
    def _is_light(steps: Sequence[Step]) -> bool:
        nodes = (x for x in steps if isinstance(x, Node))
        return not any(x.kind == "dot" or (x.kind == "load" and b.rank_of(x) > 1) for x in nodes)

    def _with_light_ends(self, done: dict[Step, None]) -> dict[Step, None]:
        done = self._settled(done)
        for end in (x for x in self._ends if x not in done):
            if self._is_light(missing := self._missing(end, done)):
                after = self._settled(done | dict.fromkeys(missing))
                if self._live(after) <= self._live(done):
                    return self._with_light_ends(after)
        return done

    def _relieving(self, done: dict[Step, None]) -> Step | None:
        """Of the ends after which less is held, the one that takes the fewest products."""
        waiting = {x: self._missing(x, done) for x in self._ends if x not in done}
        for end in sorted(waiting, key=lambda x: sum(map(_is_product, waiting[x]))):
            if self._live(self._with_light_ends(done | dict.fromkeys(waiting[end]))) < self._live(done):
                return end
        return None
