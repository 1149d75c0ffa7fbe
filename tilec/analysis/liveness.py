"""Liveness: each value's live range, counted in operations along the program's text."""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue


class Timeline:
    def __init__(self, root: Operation) -> None:
        self.ops = list(root.walk())
        self.start = {op: time for time, op in enumerate(self.ops)}
        self.end = dict(self.start)  # of the last operation in its regions
        for op in reversed(self.ops[1:]):
            parent = op.parent_op()
            assert parent is not None
            self.end[parent] = max(self.end[parent], self.end[op])

    def lifetime(self, value: SSAValue) -> tuple[int, int]:
        """From its definition to its last use. A use within a loop lasts as long as the loop."""
        if isinstance(value.owner, Block):
            block = value.owner
            assert block.first_op is not None
            first = self.start[block.first_op] - 1
        else:
            block, first = value.owner.parent, self.end[value.owner]
            assert block is not None
        last = first
        for use in value.uses:
            user = block.find_ancestor_op_in_block(use.operation)
            assert user is not None
            last = max(last, self.start[user] if user is use.operation else self.end[user])
        return first, last
