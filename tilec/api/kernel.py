"""A kernel as its users see it: something to call, configure and compile."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tilec.abi.plan import Compiled
from tilec.abi.signature import Declaration
from tilec.abi.variant import Variant
from tilec.api import pickling
from tilec.api.classified import Classified
from tilec.api.compile_cache import Instance, KernelCache
from tilec.api.derived import Pairs, derived_kernels, request_for
from tilec.api.options import Options, split_options
from tilec.errors import ArgumentError, Error, TileWarning
from tilec.runtime import driver
from tilec.runtime.binding.arguments import Binding, bind, given_values, integers_in, suggestion
from tilec.runtime.binding.constants import choose_constants, describe_tensors, name_arguments
from tilec.runtime.binding.variants import assumed_variant, variant_of
from tilec.runtime.call import PreparedCall, Runner, undoing_failures
from tilec.runtime.fast_call import MISS
from tilec.runtime.frameworks.recording import RecordedCall, recorded_call
from tilec.runtime.gpu import InPlaceRunner, gpu_runner
from tilec.runtime.known_calls import KnownCalls
from tilec.runtime.launch.streams import ordering
from tilec.runtime.ref import reference_runner
from tilec.runtime.xla import XlaCall, jax_in
from tilec.system.forks import holding_off_forks
from tilec.tuning.call import TunableCall
from tilec.tuning.records import Records, records_in

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilec.explaining import Explanation
    from tilec.tuning.rig import Rig
    from tilec.tuning.search import Tuned

TUNING_SECONDS = 20.0


class DerivedPair(NamedTuple):
    forward: Kernel
    backward: Kernel


class Kernel:
    """One `kernel` of a file.

    Public: calling it, `name`, `options`, `using`, `compile`, `compile_ahead`, `explain`, `ir`, `tune`,
    `grad` and `as_torch_op`.
    """

    __module__ = "tilec"  # which pickles name

    def __init__(
        self, kernel_cache: KernelCache, options: Options | None = None, records: Records | None = None
    ) -> None:
        self.kernel_cache = kernel_cache
        self.options = options or Options()
        self.__doc__ = kernel_cache.declaration.doc
        self._calls = KnownCalls()
        self._own_records = records or Records()
        tuning = self.options.tuning
        self._records = self._own_records if isinstance(tuning, bool) else records_in(tuning)
        self._records.users.add(self)
        self._pairs = Pairs(self, kernel_cache, self._with_these_options, self.options.unordered)

    @property
    def declaration(self) -> Declaration:
        return self.kernel_cache.declaration

    @property
    def name(self) -> str:
        return self.declaration.name

    def __repr__(self) -> str:
        return f"<tilec kernel {self.name} at {self.declaration.place}>"

    def __deepcopy__(self, memo: object = None) -> Kernel:
        return self  # like a function, so that a model's copies share what it has compiled

    __copy__ = __deepcopy__

    def __getstate__(self) -> dict[str, Any]:
        state = pickling.program_state(self.kernel_cache.program, self._own_records)
        return state | {"kernel": self.name, "options": pickling.options_state(self.options)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        program, records = pickling.restored_program(state)
        self.__init__(KernelCache(program, state["kernel"]), Options(**state["options"]), records)

    def using(self, **options: Any) -> Kernel:
        """This kernel with some Options changed. The two share what either has compiled."""
        names = [field.name for field in dataclasses.fields(Options)]
        for name in options:
            if name not in names:
                raise ArgumentError(f"`using` has no option `{name}`", hint=suggestion(name, names))
        return Kernel(self.kernel_cache, dataclasses.replace(self.options, **options), self._own_records)

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        """Runs the kernel and returns its `out` tensors: one, a tuple, or None."""
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            # It would go on to trace the whole of tilec.
            return sys.modules["torch"].compiler.disable(Kernel.__call__)(self, *positional, **keywords)
        try:
            result = self._calls.latest(positional, keywords)
            if result is MISS:
                return self._calls.run(positional, keywords, self._prepare, self._record)
            return result
        except Error as error:
            self.kernel_cache.quote_source(error)
            raise

    @holding_off_forks()
    def compile(self, /, *positional: Any, **keywords: Any) -> Compiled:
        """The binary that a call with these arguments would run; with no tensors, that for row-major ones.

        It also takes the options `target` and `pipeline`.
        """
        options, keywords = split_options(self.declaration, keywords)
        kernel = self.using(**options)
        with self.kernel_cache.quoting_source():
            instance, variant = kernel.specialize(positional, keywords)
            arrays = describe_tensors(
                self.declaration, name_arguments(self.declaration, positional, keywords)
            )
            gpu = next((array.gpu for array in arrays.values()), None)
            tuned = kernel._tuned_binary(positional, keywords, gpu)
            return tuned or instance.compiled(variant, kernel.options.pipeline)

    @holding_off_forks()
    def compile_ahead(self, /, **keywords: Any) -> list[Compiled]:
        """Compiles all that calls with these sizes may need. A size may be a range or a list."""
        options, keywords = split_options(self.declaration, keywords)
        kernel, binaries = self.using(**options), dict[int, Compiled]()
        spans = {name: value for name, value in keywords.items() if isinstance(value, range | list | tuple)}
        with self.kernel_cache.quoting_source():
            for sizes in itertools.product(*spans.values()):
                arguments = keywords | dict(zip(spans, sizes))
                call, tuned = kernel.classify((), arguments), kernel._tuned_binary((), arguments, None)
                for binary in [tuned] if tuned else call.compiled_for_every_card():
                    binaries[id(binary)] = binary
        return list(binaries.values())

    @holding_off_forks()
    def explain(self, /, *positional: Any, **keywords: Any) -> Explanation:
        """What the compiler decides, and why. The arguments are `compile`'s, and any may be left out."""
        from tilec.explaining import explain

        options, keywords = split_options(self.declaration, keywords)
        kernel = self.using(**options)
        return explain(self.kernel_cache, positional, keywords, kernel.options, kernel.records)

    @holding_off_forks()
    def ir(self, /, *positional: Any, **keywords: Any) -> ModuleOp:
        """Its IR before any pass, which `from_ir` takes back. `compile`'s arguments set its constants."""
        from tilec.ir.interface import with_interface

        with self.kernel_cache.quoting_source():
            instance = self.classify(positional, keywords).instance
            return with_interface(instance.module, instance.signature, self.declaration.doc)

    def tune(self, /, *positional: Any, time_limit: float = TUNING_SECONDS, **keywords: Any) -> Tuned:
        """Finds the fastest setting for calls like this one, which then use it. No array is changed."""
        with holding_off_forks():
            from tilec.tuning import search

        if (
            isinstance(time_limit, bool)
            or not isinstance(time_limit, int | float)
            or not 0 < time_limit < 1e9
        ):
            raise ArgumentError(f"`time_limit` must be a positive number of seconds, not {time_limit!r}")
        if self.options.backend not in (None, "gpu") or not self._uses_records():
            raise ArgumentError("`tune` needs the backend `gpu`, the default pipeline, and `tuning` left on")
        with self.kernel_cache.quoting_source():
            self._records.check_writable()
            kernel, progress = self.using(check=False), self.options.progress or (lambda *_: None)
            with kernel.rig(positional, keywords) as rig:
                call, sizes = kernel._tunable(positional, keywords), integers_in(rig.binding.values)
                tuned = search.tune(call, rig, self._records, sizes, time_limit, progress)
        for user in list(self._records.users):
            user._calls = KnownCalls()
        return tuned

    @holding_off_forks()
    def grad(
        self, wrt: str | Iterable[str] | None = None, unordered: bool = False, **constants: Any
    ) -> DerivedPair:
        """The kernels that give the gradients of the inputs `wrt`; see docs/gradients.md."""
        request = request_for(self.declaration, wrt, unordered or self.options.unordered, constants)
        return DerivedPair(*map(self._with_these_options, derived_kernels(self.kernel_cache, request)))

    def _with_these_options(self, kernel_cache: KernelCache) -> Kernel:
        return Kernel(kernel_cache, self.options, self._own_records)

    def as_torch_op(self, name: str | None = None, *, backward: Kernel | None = None) -> Any:
        """A PyTorch custom operator that takes this kernel's arguments but `out`; see docs/embedding.md."""
        from tilec import torch_op

        if not isinstance(backward, Kernel | None):
            raise ArgumentError(
                f"`backward` must be a kernel, not {type(backward).__name__}",
                hint="for a formula in Python, call the operator's `register_autograd`",
            )
        gradients = self._pairs
        if backward is not None:
            gradients = torch_op.Backward(backward.as_torch_op(), torch_op.Schema(backward.kernel_cache))
        operator = torch_op.make_operator(self, self.kernel_cache, name, gradients)
        # PyTorch's operator holds closures, so a pickle makes it anew.
        remake = functools.partial(Kernel.as_torch_op, backward=backward)
        operator.__reduce_ex__ = lambda protocol: (remake, (self, name))
        operator.__deepcopy__ = lambda memo: operator
        return operator

    @contextlib.contextmanager
    def rig(self, positional: Sequence[object], keywords: Mapping[str, object]) -> Iterator[Rig]:
        """Copies of a call's tensors on the GPU, to time binaries on."""
        from tilec.tuning.rig import open_rig

        named, _, binding = self._bind(positional, keywords)
        device = driver.device_for_timing(binding.gpu, self.options.target)
        given = {name: array.framework.address(named[name]) for name, array in binding.given.items()}
        with open_rig(binding, given, device) as rig:
            yield rig

    @property
    def records(self) -> Records | None:
        """The tuning records, if its calls use them."""
        return self._records if self._uses_records() else None

    def _uses_records(self) -> bool:
        return self.options.tuning is not False and self.options.pipeline is None

    def _tunable(self, positional: Sequence[object], keywords: Mapping[str, object]) -> TunableCall:
        return TunableCall(self.declaration, lambda more: self.classify(positional, {**keywords, **more}))

    def _tuned_binary(
        self, positional: Sequence[object], keywords: Mapping[str, object], gpu: int | None
    ) -> Compiled | None:
        if not self._uses_records() or not self._records.exist() or driver.why_no_gpu(gpu):
            return None
        return self._tunable(positional, keywords).recorded_binary(self._records, driver.device(gpu).name)

    def specialize(
        self, positional: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[Instance, Variant]:
        """What `compile` hands to the compiler."""
        return self.classify(positional, keywords).picked()

    def classify(self, positional: Sequence[object], keywords: Mapping[str, object]) -> Classified:
        named = name_arguments(self.declaration, positional, keywords)
        arrays = describe_tensors(self.declaration, named)
        instance = self.kernel_cache.instance(choose_constants(self.declaration, named, arrays))
        if arrays:
            return self._classified(instance, bind(self.declaration, instance.signature, named, arrays))
        values = given_values(self.declaration, instance.signature, named)
        variant = assumed_variant(instance.signature, values, self._target(None), self.options.check)
        return Classified(instance, variant, integers_in(values), None, self.options)

    def _target(self, gpu: int | None) -> str:
        return self.options.target or (driver.default_target() if gpu is None else driver.device(gpu).target)

    def _classified(self, instance: Instance, binding: Binding) -> Classified:
        variant = variant_of(binding, self._target(binding.gpu), self.options.check)
        return Classified(instance, variant, integers_in(binding.values), binding.gpu, self.options)

    def _bind(
        self, positional: Sequence[object], keywords: Mapping[str, object]
    ) -> tuple[dict[str, object], Instance, Binding]:
        named = name_arguments(self.declaration, positional, keywords)
        arrays = describe_tensors(self.declaration, named)
        instance = self.kernel_cache.instance(choose_constants(self.declaration, named, arrays))
        return named, instance, bind(self.declaration, instance.signature, named, arrays)

    @holding_off_forks()
    def _prepare(
        self, positional: Sequence[object], keywords: Mapping[str, object]
    ) -> PreparedCall | XlaCall:
        named, instance, binding = self._bind(positional, keywords)
        numbers = {name: value for name, value in named.items() if name not in binding.arrays}
        if jax := jax_in(binding):
            runner_for = functools.partial(self._runner, instance, numbers, ())
            derive = functools.partial(self._pairs.derive, instance, values=binding.values)
            return XlaCall(jax, binding, list(named), runner_for, derive)
        runner = self._runner(instance, numbers, numbers.keys(), binding)
        if not isinstance(runner, InPlaceRunner):
            return PreparedCall(binding, list(named), runner)
        order = ordering(binding, self.options.stream)
        return PreparedCall(binding, list(named), runner.run, order, runner.schedule.varying)

    @holding_off_forks()
    def _record(
        self, positional: Sequence[object], keywords: Mapping[str, object], needing: Sequence[int]
    ) -> RecordedCall:
        named, instance, binding = self._bind(positional, keywords)
        derive = functools.partial(self._pairs.derive, instance, values=binding.values)
        return recorded_call(binding, list(named), needing, derive)

    def _runner(
        self, instance: Instance, numbers: Mapping[str, object], may_vary: Collection[str], binding: Binding
    ) -> Runner:
        options = self.options
        backend = options.backend or ("ref" if binding.gpu is None else "gpu")
        if backend == "gpu":
            device = driver.opened_device(binding.gpu)
            device.check_usable(options.target)
            tuned = self._tuned_binary((), {**numbers, **binding.given}, device.ordinal)
            compiled = tuned or self._classified(instance, binding).compiled()
            if not device.has_room_for_clusters(compiled):
                compiled = self._classified(instance, binding).with_portable_clusters().compiled()
            return gpu_runner(compiled, binding, device, options.stream, may_vary)
        if binding.gpu is not None:
            raise ArgumentError(
                f"the backend `{backend}` runs on the CPU, but the tensors are on GPU {binding.gpu}",
                hint="pass copies made with .cpu()",
            )
        if backend == "sim":
            from tilec.runtime.sim import sim_runner

            compiled = self._classified(instance, binding).compiled()
            return sim_runner(compiled, binding, options.seed, options.step_budget, options.progress)
        if options.pipeline is not None and options.backend is None:
            message = f"`{self.name}` runs on `ref`, which runs no pass: use the backend `sim` or `gpu`"
            warnings.warn(message, TileWarning, stacklevel=1)
        return undoing_failures(reference_runner(instance.module, binding, options.tile_size), binding)
