"""Imports point one way."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parent.parent / "tilec"

# Plain data, which every part may use.
SHARED = {"errors", "dtypes", "abi", "hardware", "system", "cost.tunables", "cost.rates"}
COMPILER = {"dialects", "analysis", "reference", "cost", "passes", "codegen", "compiler"}
# What else each part of tilec may import, be it inside a function. A part is the longest of these prefixes.
ALLOWED = {
    **{name: set() for name in (*SHARED, "dialects", "simulator", "cache")},
    "frontend": {"dialects", "analysis", "transforms", "reference"},
    "reference": {"dialects"},
    "analysis": {"dialects", "reference"},
    "gradients": {"dialects", "analysis", "transforms"},
    "transforms": {"dialects", "analysis"},
    "cost": {"cost.timing", "dialects", "analysis", "reference"},
    "passes": {"dialects", "analysis", "transforms", "cost", "frontend", "reference"},
    "codegen": {"dialects", "analysis", "reference"},
    "cost.timing": set(),
    "cost.picking": {"cost.timing"},
    "survey": {"dialects", "analysis", "cost", "cost.timing", "passes"},
    "compiler": {"dialects", "analysis", "passes", "codegen"},
    "ir": {"dialects", "analysis", "frontend", "passes", "transforms"},
    "runtime": {"simulator", "reference"},
    "comparing": {"dialects", "runtime"},
    "api.compile_cache": {
        "cache",
        "codegen",
        "frontend",
        "ir",
        "passes",
        "compiler",
        "survey",
        "cost.picking",
        "runtime",
    },
    "api.classified": {"api.compile_cache", "api.options", "runtime"},
    "api.derived": {"api.compile_cache", "cache", "dialects", "gradients", "ir", "runtime"},
    "api.options": {"passes"},
    "torch_op": {"api.compile_cache", "api.derived", "runtime"},
    "tuning": {*COMPILER, "api.classified", "api.compile_cache", "comparing", "runtime"} - {"codegen"},
    "explaining": {
        *COMPILER,
        "cost.timing",
        "api.classified",
        "api.compile_cache",
        "api.options",
        "runtime",
        "tuning",
    },
    "api": {
        *("api.classified", "api.compile_cache", "api.options", "cache", "explaining", "frontend"),
        *("api.derived", "cost.tunables", "ir", "reference", "runtime", "torch_op", "tuning"),
    },
    "export": {
        *("api", "api.classified", "api.compile_cache", "cost.picking", "cost.timing"),
        *("passes", "reference", "runtime", "survey", "tuning"),
    },
    "checking": {
        *("api", "api.compile_cache", "api.derived", "comparing", "compiler", "dialects"),
        *("frontend", "passes", "reference", "runtime"),
    },
    "highlighting": {"frontend"},
    "printing": {"dialects", "analysis", "frontend", "reference"},
    "notebook": {"api", "api.compile_cache", "frontend", "tuning"},
    "__init__": {"api", "frontend", "notebook", "passes"},
    "lsp": {
        "__init__",
        "api",
        "api.compile_cache",
        "dialects",
        "explaining",
        "frontend",
        "highlighting",
        "tuning",
    },
    "torch_backend": {"__init__", "dialects", "gradients", "ir", "printing"},
}
ALLOWED["cli"] = set(ALLOWED)
ALLOWED["__main__"] = {"cli"}


def module_of(file):
    return ".".join(file.relative_to(PACKAGE).with_suffix("").parts)


def longest_prefix(name, prefixes):
    return max((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), key=len, default=None)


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
        part = longest_prefix(module_of(file), ALLOWED)
        assert part, f"give {module_of(file)} a row in ALLOWED"
        for name in (name for name in imports_of(file) if name.partition(".")[0] == "tilec"):
            other = longest_prefix(name.partition(".")[2] or "__init__", ALLOWED)
            if other not in {part, *SHARED, *ALLOWED[part]}:
                strays.append(f"{file.relative_to(PACKAGE)} imports {name}")
    assert strays == []


def test_no_files_of_the_runtime_form_a_circle():
    files = {f"tilec.{module_of(file)}".removesuffix(".__init__"): file for file in PACKAGE.rglob("*.py")}
    graph = {
        module: {longest_prefix(name, files) for name in imports_of(file)} - {module, None}
        for module, file in files.items()
        if module.startswith("tilec.runtime")
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("tilec.runtime.driver") < order.index("tilec.runtime.gpu")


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
