"""Which variables a place can see, from the syntax alone: so also in code that is wrong or never runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tilec.errors import Place
from tilec.frontend import tree
from tilec.frontend.declarations import size_names
from tilec.frontend.files import File


class Variable(NamedTuple):
    place: Place  # where it was last given a value, going up the text
    block: Place | None = None  # of the first statement of the block whose header declares it


def start_of(node: tree.Node) -> Place:
    return min(part.place for part in tree.walk([node]))


def definition_around(file: File, place: Place) -> tree.Definition | None:
    own = (found.node for found in file.names.values() if found.file is file)
    return max((node for node in own if node.place.line <= place.line), key=start_of, default=None)


def variables_at(file: File, place: Place) -> dict[str, Variable]:
    definition = definition_around(file, place)
    if not isinstance(definition, tree.Kernel | tree.Fn):
        return {}
    declared = {parameter.name: parameter.place for parameter in definition.parameters}
    if isinstance(definition, tree.Kernel):
        dimensions = list(_names(d for parameter in definition.parameters for d in parameter.shape or ()))
        sizes = size_names(definition, file)
        declared |= {node.name: node.place for node in reversed(dimensions) if node.name in sizes}
        declared |= {constant.name: constant.place for constant in definition.constants}
    variables = {name: Variable(at, definition.body[0].place) for name, at in declared.items()}
    _run(definition.body, place, variables)
    return variables


def _run(body: tree.Body, place: Place | None, variables: dict[str, Variable]) -> None:
    """Binds what the statements bind before `place`; without one, all that outlives them."""
    reached = [node for node in body if place is None or start_of(node) <= place]
    for node in reached:
        here = place if node is reached[-1] else None
        match node:
            case tree.Assign():
                for name in _names(node.targets, skip=tree.Subscript):
                    if here is None or here <= name.place or here.line > _last_line(node):
                        variables[name.name] = Variable(name.place)
            case tree.Temp() | tree.Tune():
                variables[node.name] = Variable(node.place)
            case tree.Grid() if here:
                _enter(node.axes, node.body, here, variables)
            case tree.For() if here:
                _enter([node.head], node.body, here, variables)
            case tree.While() if here:
                _run(node.body, here, variables)
            case tree.If() if here:
                is_otherwise = bool(node.otherwise) and start_of(node.otherwise[0]) <= here
                _run(node.otherwise if is_otherwise else node.then, here, variables)
            case tree.If():
                _run(node.otherwise, None, variables)
                _run(node.then, None, variables)


def _enter(heads: list[tree.Binding], body: tree.Body, place: Place, variables: dict[str, Variable]) -> None:
    for head in heads:
        is_in_own_sequence = head.place < place <= max(part.place for part in tree.walk([head.value]))
        if head.place <= place and not is_in_own_sequence:
            variables[head.name] = Variable(head.place, body[0].place)
    _run(body, place, variables)


def _names(nodes: Iterable[tree.Node], skip: type | tuple[type, ...] = ()) -> Iterator[tree.Name]:
    return (node for node in tree.walk(nodes, skip) if isinstance(node, tree.Name))


def _last_line(node: tree.Node) -> int:
    return max(part.place.line for part in tree.walk([node]))
