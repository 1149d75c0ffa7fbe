"""One kernel's share of the header and of the source."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from tilec import dtypes
from tilec.abi.plan import Compiled
from tilec.abi.signature import Declaration, TensorParameter, identifier
from tilec.api.compile_cache import Instance
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.export import scalars, text
from tilec.export.estimates import Estimate, picking_in_c
from tilec.export.plans import PlanWriter
from tilec.export.variants import Served, describe
from tilec.runtime.binding.arguments import scalars_of, tensors_of
from tilec.runtime.binding.variants import sizes_in_rows

_TAIL = ("void *workspace", "size_t workspace_bytes", "struct CUstream_st *stream")


class ExportedKernel:
    def __init__(
        self,
        name: str,
        declaration: Declaration,
        instance: Instance,
        served: Sequence[Served],
    ) -> None:
        """`name` starts the name of each of its functions."""
        self.name, self.served = name, served
        self.binaries = list(dict.fromkeys(x for each in served for x in (*each.binaries, each.spare) if x))
        self._declaration, self._instance = declaration, instance
        self._signature = signature = instance.signature
        self._tensors = tensors_of(signature)
        self._numbers: dict[str, DType] = {scalar.name: scalar.dtype for scalar in scalars_of(signature)}
        self._numbers |= dict.fromkeys(signature.sizes, dtypes.i64)
        self.size_names = [name for name, _ in served[0].variant.sizes]
        names = [*self._numbers, *(tensor.name for tensor in self._tensors)]
        if len(set(map(identifier, names))) < len(names):
            raise CompileError(
                "two of this kernel's names are the same in C", declaration.place, "rename one"
            )
        self._members = [f"{scalars.c_type(t)} {self._field(name)};" for name, t in self._numbers.items()]
        fields = {name: f"numbers->{self._field(name)}" for name in self._numbers}
        self.plans = [PlanWriter(c, fields, [t.name for t in self._tensors]) for c in self.binaries]

    def _field(self, number: str) -> str:
        return identifier(number) + ("_size" if number in self._signature.sizes else "_value")

    # The functions that users call

    def _number_parameter(self, name: str) -> str:
        dtype = self._numbers[name]
        return f"{'float' if scalars.is_narrow_float(dtype) else scalars.c_type(dtype)} {self._field(name)}"

    def _launch_parameters(self, strided: bool) -> list[str]:
        parameters = []
        for parameter in self._signature.parameters:
            if isinstance(parameter, TensorParameter):
                stem = identifier(parameter.name)
                parameters.append(f"{'const ' * (parameter.access == 'in')}void *{stem}_data")
                parameters += [f"const int64_t *{stem}_strides"] * strided
            else:
                parameters.append(self._number_parameter(parameter.name))
        return [*parameters, *map(self._number_parameter, self._signature.sizes), *_TAIL]

    def _prototypes(self) -> list[str]:
        workspace = [*map(self._number_parameter, self._numbers), "size_t *workspace_bytes"]
        return [
            text.prototype(f"tilec_status {self.name}_launch", self._launch_parameters(False)),
            text.prototype(f"tilec_status {self.name}_launch_strided", self._launch_parameters(True)),
            text.prototype(f"tilec_status {self.name}_workspace", workspace),
        ]

    def declarations(self) -> str:
        return "\n".join([text.comment(self._manual()), *(f"{line};" for line in self._prototypes())])

    def _manual(self) -> Iterator[str]:
        chosen = ", ".join(f"{name} = {value}" for name, value in self._instance.all_constants.items())
        yield f"kernel {self._declaration.name}" + f"[{chosen}]" * bool(chosen)
        if self._declaration.doc:
            yield from ("", self._declaration.doc)
        yield ""
        for parameter in self._signature.parameters:
            if isinstance(parameter, TensorParameter):
                access = "" if parameter.access == "in" else f"{parameter.access} "
                yield f"  {access}{parameter.name}: {parameter.dtype}[{', '.join(map(str, parameter.shape))}]"
            else:
                usual = "" if parameter.default is None else f", usually {parameter.default}"
                yield f"  {parameter.name}: {parameter.dtype}{usual}"
        with_temps = [each for each in self.served if each.has_temps]
        yield ""
        if any(each.spare is None and each.gpu is None for each in with_temps):
            yield "It may need a workspace."
        else:
            yield "It needs no workspace" + (", but may be faster with one." if with_temps else ".")
        yield "A call runs the first of these variants that takes its arguments:"
        for number, each in enumerate(self.served, 1):
            first, words = f"{number:3}. ", describe(each.variant)
            words = words if each.gpu is None else f"tuned, on {each.gpu}: {words}"
            yield from textwrap.wrap(words, text.WIDTH - 3, initial_indent=first, subsequent_indent=" " * 5)

    def definitions(self, first_binary: int) -> str:
        """The kernel's binaries, numbered from `first_binary`, must come before these."""
        parts = [text.block("typedef struct", self._members or ["char none;"], f"}} {self.name}_numbers;")]
        cast = f"const {self.name}_numbers *numbers = (const {self.name}_numbers *)call->numbers;"
        for number, plan in enumerate(self.plans, first_binary):
            head = f"static void tilec_plan{number}(tilec_call *call)"
            parts.append(text.block(head, [cast, "(void)numbers;", *plan.body]))
        parts += [self._tables(first_binary), self._binder(), *self._entry_points()]
        return "\n\n".join([text.comment([f"---- {self._declaration.name} ----"]), *map("\n".join, parts)])

    def _tables(self, first_binary: int) -> list[str]:
        def code(binary: Compiled | None) -> str:
            number = first_binary + self.binaries.index(binary) if binary else None
            return "{NULL, NULL}" if number is None else f"{{&tilec_binary{number}, tilec_plan{number}}}"

        lines, rows = [], []
        for number, each in enumerate(self.served):
            pick = f"{self.name}_pick{number}"
            body = [
                f"static const tilec_code codes[] = {text.braced(map(code, each.binaries))};",
                "(void)sizes;",
            ]
            lines += text.block(
                f"static tilec_code {pick}(const int64_t *sizes)", body + self._choosing(each.estimates)
            )
            gpu = "NULL" if each.gpu is None else text.string(each.gpu)
            rows.append(text.braced([*self._classes(each), gpu, pick, code(each.spare)]) + ",")
        counts = len(self._tensors), len(self.size_names), len(self.served)
        facts = [*counts, text.braced(map(text.string, self.size_names), "NULL"), f"{self.name}_variants"]
        return [
            *lines,
            *text.block(f"static const tilec_variant {self.name}_variants[] =", rows, "};"),
            f"static const tilec_kernel {self.name}_tables = {text.braced(facts)};",
        ]

    def _choosing(self, estimates: Sequence[Estimate]) -> list[str]:
        if len(estimates) < 2:
            return ["return codes[0];"]
        return [*picking_in_c(estimates, self.size_names), "return codes[best];"]

    def _classes(self, served: Served) -> tuple[str, str]:
        variant = served.variant
        # Python has another variant, and so another record, for a size that a higher power of 2 divides.
        exact = sizes_in_rows(self._signature, dict(variant.tensors)) if served.gpu is not None else ()
        sizes = [
            text.braced([*map(scalars.integer, numbers), int(name in exact)])
            for name, x in variant.sizes
            for numbers in [(x.low, min(x.high, dtypes.i64.limits[1]), x.divisor)]
        ]
        layouts = [
            text.braced([-1 if t.unit_axis is None else t.unit_axis, t.alignment, str(t.mappable).lower()])
            for _, t in variant.tensors
        ]
        return text.braced(sizes, "{0, 0, 1, 0}"), text.braced(layouts, "{-1, 1, false}")

    def _binder(self) -> list[str]:
        """Starts a call with all that follows from its sizes and scalars."""
        body, symbols = ["tilec_begin(call, numbers);"], {}
        for name, dtype in self._numbers.items():
            value = field = self._field(name)
            if name in self._signature.sizes:
                body.append(f"tilec_check_size(call, {text.string(name)}, {field});")
            if scalars.is_narrow_float(dtype):
                rounded = (
                    f"tilec_narrow_argument(call, {text.string(name)}, {field}, {scalars.format_of(dtype)})"
                )
                value = f"({scalars.c_type(dtype)}){rounded}"
            body.append(f"numbers->{field} = {value};")
            symbols[name] = f"tilec_signed(call, {field})" if dtype is dtypes.u64 else field
        body += [f"call->sizes[{i}] = {symbols[name]};" for i, name in enumerate(self.size_names)]
        for i, tensor in enumerate(self._tensors):
            shape = text.braced(scalars.size_expression(size, symbols) for size in tensor.shape)
            facts = f"{text.string(tensor.name)}, {tensor.dtype.bytes}, {len(tensor.shape)}"
            body.append(f"const int64_t shape{i}[] = {shape};")
            body.append(f"tilec_lay_out(call, &call->tensors[{i}], {facts}, shape{i}, 1);")
        parameters = [
            "tilec_call *call",
            f"{self.name}_numbers *numbers",
            *map(self._number_parameter, self._numbers),
        ]
        return text.block(text.prototype(f"static void {self.name}_bind", parameters), body)

    def _entry_points(self) -> list[list[str]]:
        launch, strided, workspace = self._prototypes()
        names = [parameter.rsplit(" ", 1)[1].lstrip("*") for parameter in self._launch_parameters(True)]
        row_major = ", ".join("NULL" if name.endswith("_strides") else name for name in names)
        start = ["tilec_call call;", f"{self.name}_numbers numbers;"]
        start.append(
            f"{self.name}_bind({', '.join(['&call', '&numbers', *map(self._field, self._numbers)])});"
        )
        places = [
            f"tilec_place(&call, {i}, {stem}_data, {stem}_strides, {str(tensor.access != 'in').lower()});"
            for i, tensor in enumerate(self._tensors)
            for stem in [identifier(tensor.name)]
        ]
        run = f"return tilec_run(&call, &{self.name}_tables, workspace, workspace_bytes, stream);"
        measure = f"return tilec_size_workspace(&call, &{self.name}_tables, workspace_bytes);"
        return [
            text.block(strided, [*start, *places, run]),
            text.block(launch, [f"return {self.name}_launch_strided({row_major});"]),
            text.block(workspace, [*start, measure]),
        ]
