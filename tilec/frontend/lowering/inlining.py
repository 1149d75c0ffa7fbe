"""Inlines fns, and kernels that other kernels call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from xdsl.ir import SSAValue

from tilec.abi.sizes import Size
from tilec.analysis.polynomials import is_of_arguments
from tilec.frontend import tree
from tilec.frontend.declarations import declared_parameters, size_names, tunable_names
from tilec.frontend.files import Defined, File
from tilec.frontend.folding import Number
from tilec.frontend.lowering import stages
from tilec.frontend.lowering.branches import RESULT, SKIPPING
from tilec.frontend.lowering.calls import inlining, match_arguments
from tilec.frontend.lowering.constants import passed_constant
from tilec.frontend.lowering.conversions import as_operand, as_position, as_type, materialize, own_type
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate
from tilec.frontend.lowering.scope import Scope, Unavailable
from tilec.frontend.lowering.statements import require, run_body
from tilec.frontend.lowering.values import Tensor, Value, describe, show_extents


def inline(
    emit: Emitter, callee: Defined, arguments: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    if isinstance(callee.node, tree.Kernel):
        return _KernelCall(emit, callee.node, callee.file, arguments, keywords).run()
    assert isinstance(callee.node, tree.Fn)
    return _inline_fn(emit, callee.node, callee.file, arguments, keywords)


def _inline_fn(
    emit: Emitter, fn: tree.Fn, file: File, arguments: Sequence[Value], keywords: Mapping[str, Value]
) -> Value:
    names, required = [p.name for p in fn.parameters], [p.name for p in fn.parameters if p.default is None]
    given = match_arguments(emit, fn.name, names, (), required, arguments, keywords)
    scope = Scope(file)
    with inlining(emit, fn):
        for parameter in fn.parameters:
            if parameter.name not in given and parameter.default is not None:
                given[parameter.name] = evaluate(emit, scope, parameter.default)
        scope.variables.update(given)
        scope.variables[SKIPPING] = False
        run_body(emit, scope, fn.body)
        result = scope.variables.get(RESULT)
        emit.at(fn)
        if isinstance(result, Unavailable):
            raise emit.error(result.message, result.hint)
        if result is not None and scope.variables[SKIPPING] is not True:
            raise emit.error(
                f"`{fn.name}` returns a value on some paths, but not on all", "end it with `return`"
            )
        return result


class _KernelCall:
    """Does at compile time, on polynomials, what the runtime does with a call's arrays."""

    def __init__(
        self,
        emit: Emitter,
        kernel: tree.Kernel,
        file: File,
        arguments: Sequence[Value],
        keywords: Mapping[str, Value],
    ) -> None:
        if emit.in_stage:
            hint = "call it between grids; what a grid calls is a `fn`"
            raise emit.error(f"the kernel `{kernel.name}` cannot be called inside a grid", hint)
        self.emit, self.kernel, self.site = emit, kernel, emit.place
        tunes = tunable_names(kernel, file)
        self.declared = sorted(declared_parameters(kernel, file), key=lambda p: p.access == "out")
        inputs = [p for p in kernel.parameters if p.access != "out"]
        outputs = [p.name for p in kernel.parameters if p.access == "out"]
        named = [
            *outputs,
            *(constant.name for constant in kernel.constants),
            *size_names(kernel, file),
            *tunes,
        ]
        required = [p.name for p in inputs if p.default is None]
        self.given = match_arguments(
            emit, kernel.name, [p.name for p in inputs], named, required, arguments, keywords
        )
        absent = [p.name for p in inputs if p.is_optional and self.given.get(p.name) is None]
        self.sizes = size_names(kernel, file, absent)
        self.present = [p for p in kernel.parameters if p.name not in absent]
        self.tensors: dict[str, Tensor] = {}
        for parameter in self.present:
            if parameter.shape is not None and parameter.name in self.given:
                self._accept_tensor(parameter, self.given[parameter.name], len(parameter.shape))
        passed = {name: self.given[name] for name in tunes if name in self.given}
        self.scope = Scope(file, kernel.name, passed_tunes=passed)
        bind_absent(self.scope, kernel, absent)

    def run(self) -> Value:
        emit, kernel = self.emit, self.kernel
        with inlining(emit, kernel):
            self._bind_symbols()
            tensors = {p: self._bind_tensor(p) for p in self.present if p.shape is not None}
            run_kernel_body(emit, self.scope, kernel, tensors)
        outputs = tuple(self.tensors[p.name] for p in kernel.parameters if p.access == "out")
        return outputs[0] if len(outputs) == 1 else outputs or None

    def _accept_tensor(self, parameter: tree.Parameter, tensor: Value, rank: int) -> None:
        emit, subject = self.emit, f"`{parameter.name}` of `{self.kernel.name}`"
        if not isinstance(tensor, Tensor):
            raise emit.error(f"{subject} must be a tensor, not {describe(tensor)}")
        if len(tensor.shape) != rank:
            raise emit.error(f"{subject} has rank {rank}, but `{tensor.name}` has rank {len(tensor.shape)}")
        if parameter.access != "in" and tensor.access == "in":
            raise emit.error(f"{subject} is written, but `{tensor.name}` is read only", "declare it `inout`")
        for other in self.kernel.parameters:
            is_same = other.name in self.tensors and self.tensors[other.name].memory is tensor.memory
            if is_same and (parameter.access, other.access) != ("in", "in"):
                message = (
                    f"`{tensor.name}` is passed as both `{other.name}` and `{parameter.name}`, and is written"
                )
                raise emit.error(message, "to work in place, give the kernel one `inout` parameter")
        self.tensors[parameter.name] = tensor

    def _bind_symbols(self) -> None:
        """Binds the compile-time parameters, the scalars and the sizes."""
        emit, scope = self.emit, self.scope
        known: dict[str, Size] = {}
        for name, value in self.given.items():
            is_integer = isinstance(value, Number | SSAValue) and own_type(value).is_integer
            if is_integer or name in self.sizes:
                known[name] = emit.polynomials(as_position(emit, value, f"`{name}`"))
        self._solve(known)
        for constant in self.kernel.constants:
            default = self._evaluate(constant.value)
            value = self.given.get(constant.name, self._read_off(constant.name, known, default))
            scope.bind(constant.name, passed_constant(emit, constant.name, value, default))
        for parameter in self.kernel.parameters:
            if parameter.shape is None:
                scope.bind(parameter.name, self._scalar(parameter))
        for name, value in scope.assigned.items():  # defaults may settle sizes that the arguments did not
            if isinstance(value, int | SSAValue) and own_type(value).is_integer:
                known[name] = emit.polynomials(value)
        self._solve(known)
        for name in self.sizes:
            if name not in known or not is_of_arguments(known[name]):
                message = f"the size `{name}` of `{self.kernel.name}` does not follow from these arguments"
                raise emit.error(message, f"pass it, as a size expression: `{name}=…`")
            value = emit.value_of(known[name])
            if not emit.polynomials.is_never_negative(known[name]):
                require(
                    emit, emit.map("ge", value, 0), f"the size {name} of {self.kernel.name} would be negative"
                )
            scope.bind(name, value)

    def _solve(self, known: dict[str, Size]) -> None:
        """Adds each symbol that is the only unknown of a dimension, and linear in it."""
        equations = [
            (wanted, actual)
            for parameter in self.declared
            if parameter.name in self.tensors
            for wanted, actual in zip(parameter.shape or (), self.tensors[parameter.name].shape)
            if wanted is not None
        ]
        for wanted, actual in equations * len(equations):
            if len(unknown := wanted.symbols - known.keys()) == 1 and (line := wanted.linear_in(*unknown)):
                slope, rest = (part.substitute(known) for part in line)
                known[min(unknown)] = _divide(actual - rest, slope)

    def _read_off(self, name: str, known: Mapping[str, Size], default: Value) -> Value:
        for parameter in self.declared:
            if parameter.type_name == name and parameter.name in self.tensors:
                return self.tensors[parameter.name].dtype
        if name in known and name not in self.given and known[name].constant is None:
            message = (
                f"`{name}` of `{self.kernel.name}` is a compile-time parameter, but here it is {known[name]}"
            )
            raise self.emit.error(message, f"make it one in the caller too, or pass it: `{name}=…`")
        return known[name].constant if name in known else default

    def _scalar(self, parameter: tree.Parameter) -> SSAValue:
        emit = self.emit
        dtype = as_type(emit, self._evaluate(parameter.element))
        if parameter.name not in self.given and parameter.default is not None:
            self.given[parameter.name] = self._evaluate(parameter.default)
        value = as_operand(emit, self.given[parameter.name])
        if own_type(value).is_float and not dtype.is_float:
            raise emit.error(f"`{parameter.name}` of `{self.kernel.name}` is {dtype}, not {describe(value)}")
        return materialize(emit, value, dtype)

    def _bind_tensor(self, parameter: tree.Parameter) -> Tensor:
        emit, name = self.emit, parameter.name
        dtype, shape = stages.tensor_type(emit, self.scope, parameter.element, parameter.shape or ())
        emit.place = self.site
        if name not in self.tensors:
            self.tensors[name] = stages.temp(emit, name, dtype, shape)
        tensor = self.tensors[name]
        message = (
            f"{name} of {self.kernel.name} must be {dtype}{show_extents(shape)}, "
            f"but {tensor.name} is {tensor.dtype}{show_extents(tensor.shape)}"
        )
        if tensor.dtype is not dtype or any((a - b).constant for a, b in zip(shape, tensor.shape)):
            raise emit.error(message)
        for wanted, actual in zip(shape, tensor.shape):
            if wanted != actual:
                require(emit, emit.map("eq", emit.value_of(wanted), emit.value_of(actual)), message)
        return Tensor(name, tensor.memory, shape, parameter.access)

    def _evaluate(self, node: tree.Expression) -> Value:
        """Part of the callee's header; what is wrong with the arguments is still reported at the call."""
        value = evaluate(self.emit, self.scope, node)
        self.emit.place = self.site
        return value


def _divide(dividend: Size, divisor: Size) -> Size:
    """Cancels a divisor such as `H` out of `H * D`, which `Size.call` leaves alone."""
    if len(divisor.symbols) == 1 and divisor == Size.of(*divisor.symbols):
        line = dividend.linear_in(*divisor.symbols)
        if line and line[1].constant == 0:
            return line[0]
    return Size.call("floordiv", dividend, divisor)


def bind_absent(scope: Scope, kernel: tree.Kernel, absent: Sequence[str]) -> set[str]:
    """Binds the optional inputs that are left out, and the sizes that only they have. Gives those names."""
    lost = set(size_names(kernel, scope.file)) - set(size_names(kernel, scope.file, absent))
    for name in lost:
        hint = "use it under `if … is not None:`"
        scope.bind(name, Unavailable(f"the size `{name}` belongs to an input that is left out", hint))
    scope.variables.update(dict.fromkeys(absent))
    return lost | set(absent)


def run_kernel_body(
    emit: Emitter, scope: Scope, kernel: tree.Kernel, tensors: Mapping[tree.Parameter, Tensor]
) -> None:
    for parameter, tensor in tensors.items():
        if parameter.access == "out" and parameter.default is not None:
            stages.fill(emit, kernel.name, tensor, evaluate(emit, scope, parameter.default))
    scope.variables.update({tensor.name: tensor for tensor in tensors.values()})
    run_body(emit, scope, kernel.body)
