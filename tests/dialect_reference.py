"""Writes docs/dialects.md from the docstrings of the dialects, their traits and the forms.

python -m tests.dialect_reference
"""

import inspect
import itertools
import re
import sys
from pathlib import Path

from xdsl.irdl import OptionalDef, VariadicDef

from tilec.dialects import kinds, traits
from tilec.dialects.forms import Form
from tilec.dialects.sm import SmDialect
from tilec.dialects.syntax import EnumAttr, Op
from tilec.dialects.tile import TileDialect
from tilec.passes.order import DEFAULT
from tilec.passes.pipeline import Pipeline, forms_of, span_of

PAGE = Path(__file__).resolve().parent.parent / "docs/dialects.md"
COMMAND = "python -m tests.dialect_reference"
HEAD = f"""\
# The dialects

<!-- Generated from docstrings by `{COMMAND}`. Edit those, and run it again. -->

What each operation and type means, and what holds after each pass.
[The architecture](architecture.md#the-dialects) has the design, and
[Passes and pipelines](passes.md#what-is-verified) the verifier's rules. `tile` is public; `sm` may change
between releases.

In text an operation has its plain operands first, then each optional or variadic group under its name,
then its properties, regions and result types. Below, `?` marks what is optional and `…` what is variadic.

```
%t = tile.load %x, %zero starts(%i, %j) steps(%one, %one) axes=[0, 1] : !tile.tile<f32[@m, @n]>
```"""


def doc_of(thing):
    """Its own docstring, never an inherited one."""
    text = vars(thing).get("__doc__")
    assert text, f"{thing.__name__} has no docstring"
    return inspect.cleandoc(text)


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |" for line in lines)


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def forms():
    makers = {form: f"`{kind.name}`" for kind in DEFAULT for form in forms_of(kind, "leaves")}
    yield "## Forms"
    yield "The IR goes through these in order. [A pass may name those that it needs](passes.md#forms)."
    rows = [(f"`{form}`", makers.get(form, "the frontend"), form.value) for form in Form]
    yield table(("Form", "Left by", "What holds"), rows)
    yield "A pass that leaves no form keeps the one that it gets."
    pipeline = Pipeline.default()
    rows = [
        (f"`{label}`", f"`{span_of(forms_of(step, 'needs'))}`", listed(forms_of(step, "leaves")))
        for label, step in zip(pipeline.labels, pipeline.passes)
    ]
    yield table(("Pass", "Needs", "Leaves"), rows)


def own_classes(module):
    return [x for x in vars(module).values() if inspect.isclass(x) and x.__module__ == module.__name__]


def shared():
    yield "## Traits"
    yield "In `tilec.dialects.traits`. `Pure` is xDSL's: the operation has no effect but its results."
    yield table(("Trait", "Meaning"), [(f"`{x.__name__}`", doc_of(x)) for x in own_classes(traits)])
    yield "## Kinds"
    yield f"In `tilec.dialects.kinds`. {doc_of(kinds).split('. ', 1)[1]}"
    yield table(("Enum", "Members"), [(f"`{x.__name__}`", listed(x)) for x in own_classes(kinds)])


def bases_of(kind):
    """Those that mean something."""
    bases = (x for x in kind.__mro__ if issubclass(x, Op) and x is not Op and x.__name__ != kind.__name__)
    return [x for x in bases if vars(x).get("__doc__")]


def notes_on(kind):
    """The comment beside each field."""
    notes = re.findall(r"^    (\w+) = \w+_def\(.*\)  # (.*)$", inspect.getsource(kind), re.MULTILINE)
    return "\n".join(f"- `{name}`: {note}" for name, note in notes)


def operation(kind):
    definition = kind.get_irdl_definition()

    def marked(fields):
        return [
            name + ("?" if isinstance(x, OptionalDef) else "…" if isinstance(x, VariadicDef) else "")
            for name, x in fields
            if name != "operandSegmentSizes"
        ]

    parts = {
        "Operands": listed(marked(definition.operands)),
        "Properties": listed(marked(definition.properties.items())),
        "Regions": listed(marked(definition.regions)),
        "Results": listed(marked(definition.results)),
        "Traits": listed(sorted(type(trait).__name__ for trait in definition.traits)),
        "See": ", ".join(f"[`{x.__name__}`](#{x.__name__.lower()})" for x in bases_of(kind)),
    }
    yield f"#### `{kind.name}`"
    yield doc_of(kind)
    yield " ".join([f"`{kind.__name__}`.", *(f"{title}: {text}." for title, text in parts.items() if text)])
    yield notes_on(kind)


def attribute(kind):
    members = f" One of {listed(kind.kinds())}." if issubclass(kind, EnumAttr) else ""
    return f"`{'!' if kind.__name__.endswith('Type') else '#'}{kind.name}`", doc_of(kind) + members


def dialect(which, described):
    yield f"## The `{which.name}` dialect"
    yield doc_of(sys.modules[f"tilec.dialects.{which.name}"])
    yield table(("Type or attribute", "Meaning"), map(attribute, which.attributes))
    for module, ops in itertools.groupby(
        sorted(which.operations, key=lambda x: x.__module__), inspect.getmodule
    ):
        title, _, more = doc_of(module).partition("\n\n")
        yield f"### {title.removesuffix('.')}"
        yield more
        for kind in sorted(ops, key=list(vars(module).values()).index):
            for base in bases_of(kind):
                if base not in described:
                    described.add(base)
                    yield from (f"#### `{base.__name__}`", f"A base class. {doc_of(base)}", notes_on(base))
            yield from operation(kind)


def page():
    described = set()
    parts = [HEAD, *forms(), *shared(), *dialect(TileDialect, described), *dialect(SmDialect, described)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
