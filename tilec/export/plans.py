"""A launch plan as a C function. What it calls is in dispatch.c and driver.c."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilec import dtypes
from tilec.abi import plan
from tilec.dtypes import DType
from tilec.errors import CompileError
from tilec.export import scalars, text


class PlanWriter:
    def __init__(self, compiled: plan.Compiled, numbers: Mapping[str, str], tensors: Sequence[str]) -> None:
        """`numbers` has the C expression for each size and scalar; `tensors` names the parameters."""
        self._variables = {**numbers, plan.MULTIPROCESSORS: "call->multiprocessors"}
        self._declarations: list[str] = []
        # In the order of their names, by which Python too breaks ties when it shares out the workspace.
        self._temps = sorted({temp.tensor for temp in plan.temps_in(compiled.steps)})
        self.tensors = [*tensors, *self._temps]
        arguments = (argument for launch in compiled.launches for argument in launch.arguments)
        self.uses_im2col = any(isinstance(x, plan.TensorMap) and x.sides for x in arguments)
        self.entries: dict[str, int] = {}  # each one's most shared bytes
        self.large_clusters = {launch.name for launch in compiled.launches if launch.has_large_cluster}
        for launch in compiled.launches:
            self.entries[launch.name] = max(launch.shared_bytes, self.entries.get(launch.name, 0))
        statements = self._steps(compiled.steps)
        self.body = [*self._declarations, *statements]

    def _steps(self, steps: Sequence[plan.Step]) -> list[str]:
        return [line for step in steps for line in self._step(step)]

    def _step(self, step: plan.Step) -> list[str]:
        match step:
            case plan.Assign():
                source, result = dtypes.BY_NAME[step.source], dtypes.BY_NAME[step.dtype]
                types = [dtypes.bool_ if step.kind == "select" else source, source, source]
                operands = [self._value(*pair) for pair in zip(step.operands, types)]
                value = scalars.expression(step.kind, operands, source, result)
                return [f"{self._target(step.target, result)} = {value};"]
            case plan.Require():
                condition = self._value(step.condition, dtypes.bool_)
                return [f"tilec_require(call, {condition}, {text.string(step.message)});"]
            case plan.Temp():
                shape = text.braced(f"(int64_t){self._value(length)}" for length in step.shape)
                number = self.tensors.index(step.tensor)
                facts = f"{number}, {dtypes.BY_NAME[step.dtype].bytes}, {len(step.shape)}"
                return text.block(
                    "", [f"const int64_t shape[] = {shape};", f"tilec_temp(call, {facts}, shape);"]
                )
            case plan.Launch():
                return self._launch(step)
            case plan.Branch():
                then = text.block(f"if ({self._value(step.condition, dtypes.bool_)})", self._steps(step.then))
                return (
                    then[:-1] + text.block("} else", self._steps(step.otherwise)) if step.otherwise else then
                )
            case plan.Loop():
                i = self._target(step.variable, dtypes.i64)
                start, stop, by = map(self._value, (step.start, step.stop, step.step))
                head = (
                    f"for ({i} = {start}; {i} < {stop} && !call->status; {i} = tilec_next({i}, {stop}, {by}))"
                )
                return text.block(head, self._steps(step.body))
            case plan.Report():
                raise CompileError(
                    "a kernel that prints cannot be exported", step.messages[0].place, "take out this `print`"
                )

    def _launch(self, launch: plan.Launch) -> list[str]:
        facts = [list(self.entries).index(launch.name), launch.threads, launch.shared_bytes]
        facts += [scalars.literal(launch.overlaps, dtypes.bool_), len(launch.arguments)]
        body, arguments = [f"const tilec_launch launch = {text.braced(facts)};"], []
        for number, argument in enumerate(launch.arguments):
            if isinstance(argument, plan.TensorMap):
                tiling = [len(argument.axes), *map(text.braced, (argument.axes, argument.box))]
                tiling += [argument.swizzle_bytes, int(argument.rounds_to_tf32)]
                sides = [(f"(int64_t){self._value(x.count)}", x.stride, x.lower) for x in argument.sides]
                tiling += [
                    plan.IM2COL_REACH.get(len(sides), 0),
                    text.braced(map(text.braced, sides or [[0] * 3])),
                ]
                body.append(f"const tilec_tiling tiling{number} = {text.braced(tiling)};")
                arguments.append(f"tilec_map(call, &{self._tensor(argument.tensor)}, tiling{number}),")
            else:
                arguments.append(f"tilec_word({self._bits(argument)}),")
        body += text.block("tilec_argument arguments[] =", arguments or ["tilec_word(0)"], "};")
        blocks = self._value(launch.blocks)
        body.append(f"tilec_enqueue(call, launch, {blocks}, arguments);")
        used = {x.tensor for x in launch.arguments if isinstance(x, plan.Address | plan.TensorMap)}
        uses = [
            f"tilec_use(call, {self.tensors.index(temp)}, {blocks});" for temp in self._temps if temp in used
        ]
        return uses + text.block(f"if (tilec_launches(call, {blocks}))", body)

    def _bits(self, argument: plan.Address | plan.Stride | plan.Scalar) -> str:
        if isinstance(argument, plan.Scalar):
            dtype = dtypes.BY_NAME[argument.dtype]
            return scalars.to_bits(self._value(argument.value, dtype), dtype)
        if isinstance(argument, plan.Address):
            return f"{self._tensor(argument.tensor)}.address"
        return f"(uint64_t){self._tensor(argument.tensor)}.strides[{argument.axis}]"

    def _tensor(self, name: str) -> str:
        return f"call->tensors[{self.tensors.index(name)}]"

    def _value(self, operand: plan.Operand, dtype: DType = dtypes.i64) -> str:
        return self._variables[operand] if isinstance(operand, str) else scalars.literal(operand, dtype)

    def _target(self, name: str, dtype: DType) -> str:
        if name not in self._variables:
            self._variables[name] = f"v{len(self._declarations)}"
            self._declarations.append(f"{scalars.c_type(dtype)} {self._variables[name]} = 0;")
        return self._variables[name]
