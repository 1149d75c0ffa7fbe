"""Quicker forms of what passes ask of xDSL most: `isinstance`, `walk`, and named operands and results."""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator
from operator import attrgetter

from xdsl.ir import Dialect, Operation
from xdsl.irdl import IRDLOperation, OptionalDef, VariadicDef

_item = tuple.__getitem__  # xDSL's tuples override it in Python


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


def use_direct_accessors(dialect: Dialect) -> None:
    """xDSL takes six calls to get `op.result` or `op.base`. Before any variadic group, the place is fixed."""
    for kind in dialect.operations:
        assert issubclass(kind, IRDLOperation)
        definition = kind.get_irdl_definition()
        for field, groups in (("results", definition.results), ("_operands", definition.operands)):
            values = attrgetter(field)
            for i, (name, group) in enumerate(groups):
                if isinstance(group, VariadicDef):
                    if len(groups) == 1 and not isinstance(group, OptionalDef):
                        setattr(kind, name, property(values))
                    break
                setattr(kind, name, property(lambda op, values=values, i=i: _item(values(op), i)))
