"""`load`, `loads` and `from_ir`, and the kernels that they return. All of it is public."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from tilec.api import pickling
from tilec.api.compile_cache import CachedProgram, KernelCache
from tilec.api.kernel import Kernel
from tilec.errors import ArgumentError
from tilec.frontend.functions import Function
from tilec.frontend.source import checked_text, read_source
from tilec.runtime.binding.arguments import suggestion
from tilec.tuning.records import Records, records_beside

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp


class UnknownKernelError(ArgumentError, AttributeError, KeyError):
    """Also the errors that `hasattr` and users of mappings expect."""


class Kernels:
    """A file's kernels, as attributes and as items, and its fns as attributes. No method could hide one."""

    __module__ = "tilec"  # which pickles name

    def __init__(self, program: CachedProgram, records: Records) -> None:
        self._file, self._origin = program.file, (program, records)
        self._kernels = {
            name: Kernel(KernelCache(program, name), records=records) for name in program.declarations
        }

    def __deepcopy__(self, memo: object = None) -> Kernels:
        return self  # as its kernels do

    __copy__ = __deepcopy__

    def __getstate__(self) -> dict[str, Any]:
        return pickling.program_state(*self._origin)

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__init__(*pickling.restored_program(state))

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            hint = suggestion(str(name), self._kernels)
            raise UnknownKernelError(f"{self._file} has no kernel named `{name}`", hint=hint)
        return self._kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        if "_kernels" not in vars(self):  # `pickle` asks an object that is not filled in yet
            raise AttributeError(name)
        if name in (program := self._origin[0]).functions:
            return cast(Kernel, Function(name, program.file, program.sources, program.digest))
        return self[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __dir__(self) -> list[str]:
        return list(self._kernels)

    def __repr__(self) -> str:
        return f"<tilec kernels of {self._file}: {', '.join(self._kernels)}>"


def load(path: str | os.PathLike[str]) -> Kernels:
    """The kernels of a `.tile` or `.mlir` file. Each is compiled when a call first needs it."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"`load` takes a path, not {type(path).__name__}")
    file = os.fsdecode(path)
    return Kernels(CachedProgram(read_source(file), file), records_beside(file))


def loads(source: str, file: str = "<string>") -> Kernels:
    """The kernels of a program's text. Errors name it `file`, which ends in `.mlir` if the text is IR."""
    if not isinstance(source, str):
        raise ArgumentError(f"`loads` takes a program's text, not {type(source).__name__}")
    return Kernels(CachedProgram(checked_text(source, file), file), Records())


def from_ir(module: ModuleOp | str) -> Kernels:
    """The kernels of a module of tile-dialect IR, or of its text. The module is copied."""
    if not isinstance(module, str):
        from tilec.ir.program import text_of_module

        module = text_of_module(module)
    return loads(module, "<ir>.mlir")
