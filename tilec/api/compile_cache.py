"""Builds a program's declarations, and each kernel's IR and binaries, on demand and each once.

Each step asks the disk cache first. When all of them hit, neither the parser nor the compiler is imported.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from tilec import cache
from tilec.abi.menu import Survey
from tilec.abi.plan import Compiled
from tilec.abi.signature import Constant, Declaration, Signature
from tilec.abi.variant import Variant
from tilec.cost.picking import pick
from tilec.errors import CompileError, Error, TileWarning, noting_warnings
from tilec.frontend.functions import lent_source
from tilec.frontend.program import Program
from tilec.frontend.source import is_ir, may_hide_a_package, read_source
from tilec.hardware.cards import DataSheet
from tilec.hardware.targets import target_named
from tilec.system.forks import holding_off_forks

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilec.ir.program import IrProgram
    from tilec.passes.pipeline import Pipeline

T = TypeVar("T")

# The compiler is pure Python, so threads would gain little by compiling at once, and could do it twice.
_lock = threading.RLock()
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # at Python's usual 700, the collector takes a tenth of a compile


@contextlib.contextmanager
def building() -> Iterator[None]:
    with holding_off_forks(), _lock:
        usual = gc.get_threshold()
        gc.set_threshold(usual[0] and max(usual[0], _OBJECTS_BETWEEN_COLLECTIONS), *usual[1:])
        try:
            yield
        finally:
            gc.set_threshold(*usual)


def _renew_lock() -> None:
    """For the child of a fork that gave up waiting."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class CachedProgram:
    """A program as it was when it was loaded. It is parsed only when the cache lacks something."""

    declarations: Mapping[str, Declaration]  # the kernels defined in its file, in order
    sources: Mapping[str, str]  # the text of its file and of the imported ones, by the names in places

    @holding_off_forks()
    def __init__(self, text: str, file: str, sources: Mapping[str, str] | None = None) -> None:
        """Given the `sources` of an earlier load, it reads no file."""
        self.file, self._parsed = file, None
        key = ("program", file, text, sources)
        found = cache.get(key)
        if found is None or not (sources or _imports_still_hold(found[1], file)):
            self._parsed = _parse(text, file, sources)
            found = self._parsed.declarations, self._parsed.sources, self._parsed.functions
            cache.put(key, found)
        self.declarations, self.sources, self.functions = found
        self.digest = cache.digest_of(self.sources)

    def build(self, kernel: str, constants: Mapping[str, Constant]) -> tuple[ModuleOp, Signature]:
        with building():
            self._parsed = self._parsed or _parse(self.sources[self.file], self.file, self.sources)
        return self._parsed.build(kernel, constants)


def _parse(text: str, file: str, sources: Mapping[str, str] | None) -> Program | IrProgram:
    if not is_ir(file):
        return Program(text, file, sources)
    from tilec.ir.program import IrProgram

    return IrProgram(text, file)


def _imports_still_hold(sources: Mapping[str, str], file: str) -> bool:
    imported = ((name, text) for name, text in sources.items() if name != file)
    return all(_still_holds(name, text) for name, text in imported) and not may_hide_a_package(sources)


def _still_holds(file: str, text: str) -> bool:
    try:
        return read_source(file) == text
    except CompileError:
        return False


def remembered(key: object, make: Callable[[], T]) -> tuple[T, list[str]]:
    """What `make` gives, and its warnings. The user gets them whether it runs or not."""
    if (found := cache.get(key)) is not None:
        for message in found[1]:
            warnings.warn(message, TileWarning, stacklevel=1)
        return found
    with noting_warnings() as messages:
        made = make()
    cache.put(key, (made, messages))
    return made, messages


class Instance:
    """A kernel with its compile-time parameters fixed."""

    def __init__(self, program: CachedProgram, name: str, constants: Mapping[str, Constant]) -> None:
        self.constants = dict(constants)  # those that were set or read off
        self._program, self._name = program, name
        self._key = (program.digest, name, sorted(constants.items()))
        self._module: ModuleOp | None = None
        self._binaries: dict[Hashable, Compiled] = {}
        self._surveys: dict[Hashable, Survey] = {}
        self.signature, self._warnings = remembered(("signature", self._key), lambda: self._build()[1])

    @property
    def all_constants(self) -> dict[str, Constant]:
        """Every compile-time parameter, and the `tune` constants that were set."""
        return {**self.signature.constants, **self.constants}

    @property
    def module(self) -> ModuleOp:
        """Nobody changes it."""
        if self._module is not None:
            return self._module
        given_before = warnings.catch_warnings(action="ignore", category=TileWarning)
        with building(), given_before if self._warnings else contextlib.nullcontext():
            return self._build()[0] if self._module is None else self._module

    def _build(self) -> tuple[ModuleOp, Signature]:
        try:
            self._module, signature = self._program.build(self._name, self.constants)
        except CompileError as error:
            # The source may be right for its defaults, and these were perhaps read off the arrays unnoticed.
            if self.constants:
                settings = ", ".join(f"{name} = {value}" for name, value in self.constants.items())
                error.message += f" (with {settings})"
            raise
        return self._module, signature

    def picked(
        self,
        variant: Variant,
        sizes: Mapping[str, int],
        card: Callable[[], DataSheet],
        pipeline: Pipeline | None,
    ) -> Variant:
        """What keys the binary for a call of this variant with just these sizes."""
        if (variant, pipeline) not in self._surveys:
            with building():
                if (variant, pipeline) not in self._surveys:
                    self._surveys[variant, pipeline] = self._survey(variant, pipeline)
        found = self._surveys[variant, pipeline]
        if not found.menus:
            return variant
        shaping = {name: sizes[name] for name, _ in variant.sizes}
        picked = pick(found.menus, shaping, target_named(variant.target), card())
        if not found.sizes:
            return replace(variant, picked=picked)
        wider = tuple((dict(variant.sizes) | dict(found.sizes)).items())
        fused_for = variant.sizes if found.fused else ()
        return replace(variant, sizes=wider, picked=picked, fused_for=fused_for, fused=found.fused)

    def _survey(self, variant: Variant, pipeline: Pipeline | None) -> Survey:
        def make() -> Survey:
            from tilec.survey import survey

            with noting_warnings():
                module = self.module
            try:
                return survey(module, variant, pipeline)
            except CompileError:  # compiling reports it, unless a user's pass removes the cause
                return Survey()

        return make() if pipeline is not None else remembered(("survey", self._key, variant), make)[0]

    def compiled(self, variant: Variant, pipeline: Pipeline | None) -> Compiled:
        if (variant, pipeline) not in self._binaries:  # before the lock, which another kernel may hold long
            with building():
                if (variant, pipeline) not in self._binaries:
                    self._binaries[variant, pipeline] = self._compile(variant, pipeline)
        return self._binaries[variant, pipeline]

    def _compile(self, variant: Variant, pipeline: Pipeline | None) -> Compiled:
        def compile() -> Compiled:
            from tilec.compiler import compile_kernel

            with noting_warnings():  # those of the module belong to the signature's entry
                module = self.module
            return compile_kernel(module, variant, pipeline)

        if pipeline is not None:  # no key can say what a user's pass does
            return compile()
        return remembered(("binary", self._key, variant, _assembler_version()), compile)[0]

    def compiled_without_temps(self, variant: Variant, pipeline: Pipeline | None) -> Compiled | None:
        """None if the kernel cannot do without them."""

        def compile() -> Compiled | None:
            from tilec.compiler import compile_without_temps

            return compile_without_temps(self.module, variant, pipeline)

        key = ("binary without temps", self._key, variant, _assembler_version())
        with building():
            return compile() if pipeline is not None else remembered(key, compile)[0]

    def adopt(self, variant: Variant, compiled: Compiled) -> None:
        """Takes what another process compiled with the default pipeline."""
        self._binaries[variant, None] = compiled


@functools.cache
def _assembler_version() -> str:
    """Running ptxas to ask is slow, so the cache keeps the answer for as long as its file stays the same."""
    from tilec.codegen import ptxas

    path = os.path.realpath(ptxas.find_ptxas())
    status = os.stat(path)
    key = ("assembler", path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return remembered(key, ptxas.ptxas_version)[0]


class KernelCache:
    """One kernel's instances."""

    def __init__(self, program: CachedProgram, name: str) -> None:
        self.program = program
        self.declaration = program.declarations[name]
        self._instances: dict[str, Instance] = {}
        self.derived: dict[str, list[KernelCache]] = {}  # see `derived.py`

    def instance(self, constants: Mapping[str, Constant]) -> Instance:
        key = repr(sorted(constants.items()))  # tells 1 from 1.0 and True
        if key not in self._instances:
            with building():
                if key not in self._instances:
                    self._instances[key] = Instance(self.program, self.declaration.name, constants)
        return self._instances[key]

    @contextlib.contextmanager
    def quoting_source(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.quote_source(error)
            raise

    def quote_source(self, error: Error) -> None:
        """Gives the error the line that it points at."""
        if error.place and error.source_line is None:
            lines = (self.program.sources.get(error.place.file) or lent_source(error.place.file)).split("\n")
            if 0 < error.place.line <= len(lines):
                error.source_line = lines[error.place.line - 1].rstrip() or None
