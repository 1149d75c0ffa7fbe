"""Hover, definition and completion, from an analysis."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from xdsl.ir import SSAValue

from tilec import frontend
from tilec.dialects.types import dtype_of
from tilec.dtypes import DType
from tilec.errors import Place
from tilec.frontend import tree
from tilec.frontend.files import Defined
from tilec.frontend.library import BUILTINS
from tilec.frontend.lowering.attributes import attributes_of
from tilec.frontend.lowering.prelude import prelude_file
from tilec.frontend.lowering.values import Builtin, Range, Tensor, Value, describe, shape_of, show_extents
from tilec.highlighting.words import keywords
from tilec.lsp.analysis import Analysis
from tilec.lsp.names import definition_around, variables_at
from tilec.lsp.text import Text, Word

Kind = Literal["Variable", "Function", "Constant", "Class", "Keyword", "Property"]

_MOST_TYPES = 4
_OPERATIONS = (tree.Binary, tree.Unary, tree.Comparison)


class Completion(NamedTuple):
    name: str
    kind: Kind
    detail: str | None = None


def hover(analysis: Analysis, word: Word) -> str | None:
    """Lines of code, for the name or the operator."""
    values, place = analysis.values, word.place
    if analysis.text.is_in_prose(place):
        return None
    if results := [value for kind in _OPERATIONS for value in values.get((place, kind), ())]:
        return f"… {word.text} …: {_types(results)}"
    lines = [_declaration(analysis, word)]
    for kind, brackets in ((tree.Subscript, "[…]"), (tree.Call, "(…)")):
        if results := [value for value in values.get((place, kind), ()) if value is not None]:
            lines.append(f"{word.text}{brackets}: {_types(results)}")
    return "\n".join(filter(None, lines)) or None


def _declaration(analysis: Analysis, word: Word) -> str | None:
    if _is_label(analysis, word):
        found = analysis.values.get((word.place, tree.Attribute))
        return f".{word.text}: {_types(found)}" if found else None
    if word.name in variables_at(analysis.file, word.place):
        found = analysis.values.get((word.place, tree.Name)) or _values_of(analysis, word.name, word.place)
        return f"{word.text}: {_types(found)}" if found else None
    if defined := _defined(analysis, word):
        return _header(analysis, defined)
    return _type(BUILTINS[word.name]) if word.name in BUILTINS else None


def _values_of(analysis: Analysis, name: str, place: Place) -> list[Value]:
    """What a variable held where it was declared or assigned; failing that, at its first use."""
    values, variable = analysis.values, variables_at(analysis.file, place).get(name)
    if variable is None:
        return []
    if found := values.get((variable.block, name) if variable.block else (variable.place, tree.Name)):
        return found
    around = definition_around(analysis.file, place)
    for node in tree.walk([around] if around else []):
        is_use = isinstance(node, tree.Name) and node.name == name and (node.place, tree.Name) in values
        if is_use and variables_at(analysis.file, node.place).get(name) == variable:
            return values[node.place, tree.Name]
    return []


def _types(values: Iterable[Value]) -> str:
    """There are several in a fn that is called in several ways, and in an unrolled loop."""
    types = list(dict.fromkeys(map(_type, values)))
    return " | ".join(types[:_MOST_TYPES] + ["…"] * (len(types) > _MOST_TYPES))


def _type(value: Value) -> str:
    match value:
        case SSAValue():
            extents = shape_of(value)
            return (
                f"tile {dtype_of(value)}{show_extents(extents)}" if extents else f"scalar {dtype_of(value)}"
            )
        case Tensor():
            return f"tensor {value.dtype}{show_extents(value.shape)}" + ", read only" * (value.access == "in")
        case Range():
            return f"range of {value.axis.name}"
        case tuple():
            return f"({', '.join(map(_type, value))})"
        case Builtin():
            parameters = list(inspect.signature(value.build).parameters.values())[1:]
            bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
            return f"{value.name}{inspect.Signature(bare)}"
    return describe(value).removeprefix("the ")


def _header(analysis: Analysis, defined: Defined) -> str:
    """A definition's own text, up to its body, with its docstring."""
    node = defined.node
    text = Text(node.place.file, analysis.sources.get(node.place.file, ""))
    if isinstance(node, tree.Const):
        last = max(part.place.line for part in tree.walk([node]))
        return inspect.cleandoc("\n" + "\n".join(text.lines[node.place.line - 1 : last]))
    first = node.body[0]
    last = max(node.place.line, min(part.place.line for part in tree.walk([first])) - 1)
    header = inspect.cleandoc("\n" + "\n".join(text.lines[node.place.line - 1 : last]))
    match first:
        case tree.Evaluate(value=tree.Literal(value=str(doc))) if first.place.line > last:
            return f'{header}\n    """{doc}"""'
    return header


def _is_label(analysis: Analysis, word: Word) -> bool:
    """Whether this is an attribute or an argument's keyword, which refers to no variable."""
    around = definition_around(analysis.file, word.place)
    for node in tree.walk([around] if around else []):
        labels = node.keywords if isinstance(node, tree.Call) else [node] * isinstance(node, tree.Attribute)
        if any(label.place == word.place for label in labels):
            return True
    return False


def _defined(analysis: Analysis, word: Word) -> Defined | None:
    """Also for `a` in `import a as b`."""
    rest = analysis.text.line(word.place.line)[word.place.column - 1 + len(word.text) :]
    alias = re.match(r"\s+as\s+(\w+)", rest)
    return analysis.file.names.get(Word(alias[1], word.place).name if alias else word.name)


def definition(analysis: Analysis, word: Word) -> Place | None:
    text = analysis.text
    if text.is_in_prose(word.place) or _is_label(analysis, word):
        return None
    if found := re.match(r"\s*from\s+([\w.]+)\s+import\b", text.line(word.place.line)):
        if word.place.column > found.end(1):
            return (defined := _defined(analysis, word)) and defined.node.place
        ending = "/" + found[1].lstrip(".").replace(".", "/") + ".tile"
        files = (defined.file.name for defined in analysis.file.names.values())
        return next((Place(f, 1) for f in (*files, *analysis.sources) if f"/{f}".endswith(ending)), None)
    if variable := variables_at(analysis.file, word.place).get(word.name):
        return variable.place
    if defined := _defined(analysis, word):
        return defined.node.place
    return _in_prelude(word.name) if word.name in BUILTINS else None


def _in_prelude(name: str) -> Place | None:
    """Where two of its files have the name, prelude.tile has the usual form, for f32."""
    files = Path(frontend.__file__).parent.glob("*.tile")
    for path in sorted(files, key=lambda path: path.stem != "prelude"):
        if defined := prelude_file(path.stem).names.get(name):
            return defined.node.place._replace(file=str(path))
    return None


def grid_at(analysis: Analysis, place: Place) -> tuple[str, Place] | None:
    """The kernel and the place of a `grid` on this line."""
    kernel = definition_around(analysis.file, place)
    if not isinstance(kernel, tree.Kernel):
        return None
    grids = (node for node in tree.walk(kernel.body) if isinstance(node, tree.Grid))
    return next(((kernel.name, grid.place) for grid in grids if grid.place.line == place.line), None)


def completions(analysis: Analysis, place: Place) -> Sequence[Completion]:
    before = analysis.text.line(place.line)[: place.column - 1]
    if analysis.text.is_in_prose(place) or re.search(r"\b\d+\.\w*$|^\s*from\s", before):
        return []
    if dotted := re.search(r"((?<![\w.])\w+)?\.\w*$", before):
        found = _values_of(analysis, Word(dotted[1], place).name, place) if dotted[1] else []
        return [Completion(name, "Property") for name in attributes_of(found[-1] if found else None)]
    offers = {word: Completion(word, "Keyword") for word in keywords()}
    for name, value in BUILTINS.items():
        kind = "Class" if isinstance(value, DType) else "Constant" if isinstance(value, float) else "Function"
        offers[name] = Completion(name, kind, _type(value))
    for name, defined in analysis.file.names.items():
        kind = "Constant" if isinstance(defined.node, tree.Const) else "Function"
        if re.search(rf"\b{name}\b", "\n".join(analysis.text.lines)):  # and so is no stand-in for a bad line
            offers[name] = Completion(name, kind, _header(analysis, defined).partition("\n")[0])
    for name, variable in variables_at(analysis.file, place).items():
        found = analysis.values.get((variable.block, name) if variable.block else (variable.place, tree.Name))
        offers[name] = Completion(name, "Variable", _types(found) if found else None)
    return [offer for offer in offers.values() if offer.name.isidentifier()]  # not the parser's own
