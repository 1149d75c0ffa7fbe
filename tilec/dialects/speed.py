"""Quicker forms of the two things that passes ask of xDSL most: `isinstance` and `walk`."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator

from xdsl.ir import Operation


class PlainSubclasses(ABCMeta):
    """xDSL's classes are ABCs, whose `isinstance` runs Python code in case one has a virtual subclass."""

    __instancecheck__ = type.__instancecheck__  # pyright: ignore[reportAssignmentType]
    __subclasscheck__ = type.__subclasscheck__  # pyright: ignore[reportAssignmentType]


def in_program_order(root: Operation) -> Iterator[Operation]:
    """As `root.walk()`, with a generator only for what has regions. The latest operation may be erased."""
    yield root
    for region in root.regions:
        for block in region.blocks:
            op = block.first_op
            while op is not None:
                following = op.next_op
                if op.regions:
                    yield from in_program_order(op)
                else:
                    yield op
                op = following
