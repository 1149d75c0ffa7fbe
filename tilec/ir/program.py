"""A file of IR, loaded as `frontend/program.py` loads a .tile file."""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, ModuleOp, StringAttr
from xdsl.ir import Operation
from xdsl.utils.exceptions import VerifyException

from tilec.abi.signature import Constant, Declaration, Signature
from tilec.dialects import print_ir
from tilec.dialects.syntax import location_of, place_of
from tilec.errors import ArgumentError, CompileError
from tilec.frontend.lowering.requirements import hoist_requirements
from tilec.ir.interface import interface_of, names_of
from tilec.ir.rules import forbidden_writes, problem_in_kernel
from tilec.ir.text import ModuleText, split_modules
from tilec.passes.verifying import Problem, problem_in, reason_of


class IrProgram:
    """Each function is a kernel, with no compile-time parameter."""

    def __init__(self, text: str, file: str) -> None:
        self.sources, self.functions = {file: text}, ()
        self.declarations: dict[str, Declaration] = {}
        self._kernels: dict[str, tuple[func.FuncOp, Signature]] = {}
        for source in split_modules(text, file):
            for op in source.parse().ops:
                if problem := self._add(op, source):
                    raise source.error_in(problem.op, str(problem))

    def _add(self, kernel: Operation, source: ModuleText) -> Problem | None:
        if not isinstance(kernel, func.FuncOp):
            return Problem(kernel, "a module holds only kernels, each a func.func")
        if (name := kernel.sym_name.data) in self._kernels:
            return Problem(kernel, f"there is another kernel `{name}`")
        if problem := problem_in_kernel(kernel):
            return problem
        kernel.attributes["names"] = ArrayAttr(map(StringAttr, names_of(kernel)))
        for op in kernel.walk():  # a location of its own, in another compiler's source, stays
            if not isinstance(op.location, FileLineColLoc) and (place := source.place_of(op)):
                op.location = location_of(place)
        try:
            self.declarations[name], signature = interface_of(kernel)
        except VerifyException as error:
            return Problem(kernel, str(error))
        hoist_requirements(kernel.body.block)
        self._kernels[name] = kernel, signature
        return next(forbidden_writes(kernel, signature), None)

    def build(self, kernel: str, constants: Mapping[str, Constant]) -> tuple[ModuleOp, Signature]:
        """A fresh module with the kernel's function."""
        for name in constants:
            raise ArgumentError(f"`{kernel}` is IR, and has no compile-time parameter `{name}`")
        function, signature = self._kernels[kernel]
        module = ModuleOp([function.clone()])
        module.location = function.location
        return module, signature


def text_of_module(module: object) -> str:
    """It keeps the operations' locations."""
    if not isinstance(module, ModuleOp):
        raise ArgumentError(f"`from_ir` takes an xDSL module or its text, not {type(module).__name__}")
    problem = problem_in(module)
    if problem and (place := place_of(problem.op)):
        raise CompileError(str(problem), place)
    try:  # what is wrong without a location gets one in this text
        return print_ir(module, locations=True)
    except Exception as error:
        raise CompileError(str(problem or f"cannot print the module: {reason_of(error)}")) from None
