"""The kernel that is called from outside: its function and its signature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Region, SSAValue

from tilec import dtypes
from tilec.abi.signature import Constant, Declaration, ScalarParameter, Signature, TensorParameter
from tilec.dialects import types
from tilec.dialects.queries import token_symbols
from tilec.dialects.syntax import location_of
from tilec.dialects.traits import Elementwise
from tilec.errors import ArgumentError
from tilec.frontend import tree
from tilec.frontend.declarations import size_names
from tilec.frontend.files import File
from tilec.frontend.folding import Number
from tilec.frontend.lowering import stages
from tilec.frontend.lowering.constants import from_constant, kind_of, to_constant
from tilec.frontend.lowering.conversions import as_constant_integer, as_type, check_fits
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.expressions import evaluate
from tilec.frontend.lowering.inlining import bind_absent, inline, run_kernel_body
from tilec.frontend.lowering.requirements import hoist_requirements
from tilec.frontend.lowering.scope import Scope, Unavailable, name_value
from tilec.frontend.lowering.values import Tensor, Value, describe
from tilec.frontend.lowering.workload import check_workload
from tilec.frontend.suggestions import suggest
from tilec.transforms.dce import remove_dead_code

Parameter = TensorParameter | ScalarParameter


def evaluate_defaults(kernel: tree.Kernel, file: File) -> dict[str, Constant]:
    return _bind_constants(Emitter(kernel.place, inline), Scope(file), kernel)


def _bind_constants(emit: Emitter, scope: Scope, kernel: tree.Kernel) -> dict[str, Constant]:
    constants = {}
    for constant in kernel.constants:
        value = evaluate(emit, scope, constant.value)
        kind_of(emit, value)
        emit.at(constant)
        if constant.name in emit.overrides:
            value = from_constant(emit, scope, constant.name, emit.overrides[constant.name], value)
        scope.bind(constant.name, value)
        constants[constant.name] = to_constant(emit, scope, value)
    return constants


def build_module(
    kernel: tree.Kernel, file: File, declaration: Declaration, overrides: Mapping[str, Constant]
) -> tuple[ModuleOp, Signature]:
    known = (*declaration.constants, *declaration.tunables)
    for name in overrides:
        if name not in known:
            hint = suggest(name, known, habits=False) or (f"it has {', '.join(known)}" if known else None)
            raise ArgumentError(
                f"{kernel.name} has no compile-time parameter or `tune` constant `{name}`", hint=hint
            )
    check_workload(kernel, file)
    emit, scope = Emitter(kernel.place, inline), Scope(file, kernel.name)
    emit.overrides, emit.calls = overrides, [kernel]
    constants = _bind_constants(emit, scope, kernel)
    constants |= {name: bool(overrides.get(name)) for name in declaration.optional}
    absent = [name for name in declaration.optional if not constants[name]]
    sizes, left_out = size_names(kernel, file, absent), bind_absent(scope, kernel, absent)
    present = [node for node in kernel.parameters if node.name not in absent]
    parameters, tensors = _add_arguments(emit, scope, present, sizes)
    run_kernel_body(emit, scope, kernel, tensors)
    emit.at(kernel)
    emit.add(func.ReturnOp())
    hoist_requirements(emit.block)

    function = func.FuncOp(kernel.name, (emit.block.arg_types, ()), Region(emit.block))
    # Only what lowering made on the chance that it was needed: constants, and the results of an `if`.
    remove_dead_code(function, wanted=lambda op: not op.has_trait(Elementwise))
    names = [*(parameter.name for parameter in parameters), *sizes]
    function.attributes["names"] = ArrayAttr(map(StringAttr, names))
    module = ModuleOp([function])
    module.location = function.location = location_of(kernel.place)
    module.verify()
    emit.example = [(binding, value) for binding, value in emit.example if binding.name not in left_out]
    example = _example(emit, parameters, sizes)
    symbols = frozenset(emit.extent_symbols)
    return module, Signature(
        kernel.name,
        parameters,
        tuple(sizes),
        symbols,
        emit.tunables,
        example,
        constants,
        token_symbols(function),
    )


def _add_arguments(
    emit: Emitter, scope: Scope, nodes: list[tree.Parameter], sizes: list[str]
) -> tuple[tuple[Parameter, ...], dict[tree.Parameter, Tensor]]:
    """Scalars and sizes come first, for the tensors' dimensions to use; the tensors are then slotted in."""
    block = emit.block

    def add(name: str, type: Attribute, position: int) -> SSAValue:
        name_value(argument := block.insert_arg(type, position), name)
        return argument

    found: dict[str, Parameter] = {}
    for node in nodes:
        if node.shape is None:
            found[node.name] = _scalar(emit, scope, node)
        else:
            scope.bind(
                node.name, Unavailable(f"the tensor `{node.name}` cannot be used among the parameters")
            )
    for name, dtype in (
        *((p.name, p.dtype) for p in found.values()),
        *((name, dtypes.i64) for name in sizes),
    ):
        scope.bind(name, argument := add(name, types.value_type(dtype), len(block.args)))
        if dtype.is_integer:
            emit.polynomials.declare(name, argument)
    emit.polynomials.sizes.update(sizes)

    tensors = {}
    for position, node in enumerate(nodes):
        if node.shape is not None:
            dtype, shape = stages.tensor_type(emit, scope, node.element, node.shape)
            found[node.name] = TensorParameter(node.name, node.access, dtype, shape, node.place)
            memory = add(node.name, types.TensorType(types.Tensor(dtype, shape)), position)
            tensors[node] = Tensor(node.name, memory, shape, node.access)
    return tuple(found[node.name] for node in nodes), tensors


def _scalar(emit: Emitter, scope: Scope, node: tree.Parameter) -> ScalarParameter:
    dtype = as_type(emit, evaluate(emit, scope, node.element))
    if dtype in dtypes.IN_TILES_ALONE:
        raise emit.error(f"{dtype} exists in tiles alone")
    default = node.default and _number(
        emit, evaluate(emit, scope, node.default), dtype, f"the default of `{node.name}`"
    )
    return ScalarParameter(node.name, dtype, default, node.place)


def _number(emit: Emitter, value: Value, dtype: dtypes.DType, what: str) -> Number:
    if not isinstance(value, Number):
        raise emit.error(f"{what} must be a constant, not {describe(value)}")
    check_fits(emit, value, dtype)
    return value


def _example(emit: Emitter, parameters: tuple[Parameter, ...], sizes: list[str]) -> dict[str, Any]:
    by_name = {parameter.name: parameter for parameter in parameters}
    example: dict[str, Any] = {}
    for binding, value in emit.example:
        name = binding.name
        emit.at(binding)
        if name in example:
            raise emit.error(f"the example gives `{name}` twice")
        if name in sizes:
            example[name] = as_constant_integer(emit, value, f"the size `{name}`", least=0)
        elif parameter := by_name.get(name):
            rank = len(parameter.shape) if isinstance(parameter, TensorParameter) else 0
            example[name] = _nested(emit, value, parameter, rank)[0]
        else:
            hint = suggest(name, (*sizes, *by_name), habits=False) or "a constant's default is its example"
            raise emit.error(f"`{name}` is not a size or a parameter of this kernel", hint)
    return example


def _nested(emit: Emitter, value: Value, parameter: Parameter, rank: int) -> tuple[Any, tuple[int, ...]]:
    """An example's value as nested lists, with its shape."""
    if not rank:
        return _number(emit, value, parameter.dtype, f"an element of the example's `{parameter.name}`"), ()
    if not isinstance(value, tuple):
        raise emit.error(f"the example's `{parameter.name}` needs a list here, not {describe(value)}")
    rows = [_nested(emit, item, parameter, rank - 1) for item in value]
    if len({shape for _, shape in rows}) > 1:
        raise emit.error(f"the rows of the example's `{parameter.name}` differ in length")
    return [row for row, _ in rows], (len(rows), *(rows[0][1] if rows else ()))
