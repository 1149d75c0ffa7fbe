"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parent.parent / "tilec"

# Plain data, which every part may use.
SHARED = {"errors", "dtypes", "sizes", "targets", "signature", "variant", "plan", "files", "interrupts"}
# What else each part of tilec may import, be it inside a function.
ALLOWED = {
    **{name: set() for name in SHARED},
    "dialects": set(),
    "simulator": set(),
    "frontend": {"dialects", "reference"},
    "reference": {"dialects"},
    "analysis": {"dialects", "reference"},
    "passes": {"dialects", "analysis", "reference"},
    "codegen": {"dialects", "analysis", "passes", "reference"},
    "compiler": {"dialects", "analysis", "passes", "codegen"},
    "runtime": {"simulator", "reference"},
    "comparing": {"dialects", "runtime"},
    "cache": set(),
    "export": {"builder", "kernel", "passes", "reference", "runtime"},
    "builder": {"cache", "codegen", "frontend", "passes", "compiler", "runtime"},
    "explaining": {
        "analysis",
        "builder",
        "codegen",
        "compiler",
        "dialects",
        "options",
        "passes",
        "reference",
        "runtime",
        "tuning",
    },
    "options": {"passes"},
    "inputs": {"builder", "kernel", "reference", "runtime"},
    "checking": {
        "comparing",
        "compiler",
        "dialects",
        "frontend",
        "inputs",
        "kernel",
        "passes",
        "reference",
        "runtime",
    },
    "torch_op": {"builder", "runtime"},
    "tuning": {"analysis", "builder", "comparing", "compiler", "dialects", "passes", "reference", "runtime"},
    "pickling": {"builder", "options", "tuning"},
    "kernel": {
        "pickling",
        "cache",
        "explaining",
        "torch_op",
        "tuning",
        "builder",
        "options",
        "runtime",
        "reference",
    },
    "library": {"builder", "cache", "frontend", "kernel", "pickling", "runtime", "tuning"},
    "__init__": {"kernel", "library", "passes"},
    "torch_backend": {"__init__"},
}
ALLOWED["cli"] = set(ALLOWED)
ALLOWED["__main__"] = {"cli"}


def part_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_table_has_no_cycle():
    assert list(graphlib.TopologicalSorter(ALLOWED).static_order())[-1] == "__main__"


def test_each_part_imports_only_what_the_table_allows():
    strays = []
    for file in PACKAGE.rglob("*.py"):
        part = part_of(file)
        assert part in ALLOWED, f"give {part} a row in ALLOWED"
        for name in imports_of(file):
            package, other, *_ = *name.split("."), "__init__"
            if package == "tilec" and other not in {part, *SHARED, *ALLOWED[part]}:
                strays.append(f"{file.relative_to(PACKAGE)} imports {name}")
    assert strays == []


@pytest.mark.parametrize(
    "statement",
    [
        "import tilec",
        "import tilec.cli",
        "import tilec.runtime.gpu, tilec.runtime.sim, tilec.reference.elementwise",
    ],
)
def test_the_heavy_dependencies_wait_until_they_are_needed(statement, child_environment):
    heavy = {"torch", "xdsl", "cuda.bindings", "networkx", "lark"}
    script = f"import sys; {statement}; print(sorted({heavy} & sys.modules.keys()))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=child_environment, text=True)
    assert printed == "[]\n"
