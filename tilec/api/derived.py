"""A kernel's derived pair as a program of two kernels, which are built and cached like any others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tilec import cache
from tilec.abi.signature import (
    Constant,
    Declaration,
    DeclaredParameter,
    Derivation,
    Signature,
    TensorParameter,
)
from tilec.api.compile_cache import CachedProgram, Instance, KernelCache, building, remembered
from tilec.cost import tunables
from tilec.errors import ArgumentError, CompileError, Place
from tilec.runtime.binding.constants import choose_constants
from tilec.runtime.gradients import Names, Pair

if TYPE_CHECKING:
    from xdsl.dialects.builtin import ModuleOp

    from tilec import gradients


class Request(NamedTuple):
    constants: Mapping[str, Constant]
    wrt: Names | None
    of: Names | None
    unordered: bool
    # As `Kernel.grad` gives it: calls may set other constants, and the backward kernel takes every input.
    is_generic: bool


def request_for(
    declaration: Declaration, wrt: object, unordered: object, constants: Mapping[str, object]
) -> Request:
    """From the arguments of `Kernel.grad`."""
    names = tuple(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else (wrt,)
    if wrt is not None and (not names or not all(isinstance(name, str) for name in names)):
        raise ArgumentError(f"`wrt` takes the names of one or more inputs, not {wrt!r}")
    if not isinstance(unordered, bool):
        raise ArgumentError(f"`unordered` must be True or False, not {unordered!r}")
    for name in constants:
        if name not in (*declaration.constants, *declaration.tunables):
            raise ArgumentError(
                f"`{declaration.name}` has no compile-time parameter `{name}`", declaration.place
            )
    present = {name: True for name in declaration.optional if name in names}
    chosen = choose_constants(declaration, {**present, **constants}, {})
    return Request(chosen, None if wrt is None else tuple(map(str, names)), None, unordered, is_generic=True)


class DerivedProgram(CachedProgram):
    """Its kernels are the forward and the backward one. Their places are in the source of `origin`."""

    def __init__(self, origin: KernelCache, request: Request) -> None:
        self.origin, self.request = origin, request
        self.file, self.sources = origin.program.file, origin.program.sources
        self.functions = origin.program.functions
        self.digest = cache.digest_of((origin.program.digest, origin.declaration.name, tuple(request)))
        self._pairs: dict[Instance, gradients.Pair] = {}
        with building(), origin.quoting_source():
            found = remembered(("derivation", self.digest), self._derivation)[0]
            if not isinstance(found, Derivation):
                raise CompileError(*found)
        self.derivation = found
        declared = (
            self._generic_declarations()
            if request.is_generic
            else map(self._fixed, (found.forward, found.backward))
        )
        self.declarations = {declaration.name: declaration for declaration in declared}

    def _derivation(self) -> Derivation | tuple[str, Place | None, str | None]:
        """Or its error, so that a warm call in grad mode need not import the compiler to find that again."""
        from tilec.dialects import print_ir

        try:
            pair = self._pair({})
        except CompileError as error:
            return error.message, error.place, error.hint
        (module, forward), (_, backward) = pair.forward, pair.backward
        digest = cache.digest_of(print_ir(module))
        names = pair.saved, pair.output_gradients, pair.input_gradients, pair.read_early
        return Derivation(forward, backward, *names, pair.added_spans, digest)

    def _pair(self, constants: Mapping[str, Constant]) -> gradients.Pair:
        from tilec.gradients import differentiate

        given, wrt, of, unordered, _ = self.request
        instance = self.origin.instance({**given, **constants})
        if instance not in self._pairs:
            self._pairs[instance] = differentiate(instance.module, instance.signature, wrt, of, unordered)
        return self._pairs[instance]

    def build(self, kernel: str, constants: Mapping[str, Constant]) -> tuple[ModuleOp, Signature]:
        from tilec.ir.parameters import with_parameters

        with building():
            pair = self._pair(constants)
            module, signature = pair.forward if kernel == pair.forward[1].name else pair.backward
            if not self.request.is_generic:
                return module.clone(), signature
            original = self.origin.instance({**self.request.constants, **constants}).signature
        if set(pair.saved) != set(self.derivation.saved) or not self._declares(signature):
            settings = ", ".join(f"{name}={value!r}" for name, value in constants.items())
            raise ArgumentError(
                f"with these constants, `{kernel}` has other parameters",
                self.origin.declaration.place,
                f"derive it for them: `{original.name}.grad({settings})`",
            )
        known = {p.name: p for p in (*pair.forward[1].parameters, *signature.parameters)}
        declared = (p.name for p in self.declarations[kernel].parameters if p.access != "out")
        parameters = signature.parameters
        if signature is pair.backward[1]:
            inputs = [_as_input(known[name]) for name in declared if name in known]
            parameters = (*inputs, *(p for p in parameters if getattr(p, "access", "in") == "out"))
        names = {*(p.name for p in parameters), *signature.sizes}
        example = {name: x for name, x in original.example.items() if name in names}
        signature = replace(signature, constants=original.constants, example=example)
        return with_parameters(module, signature, parameters)

    def _declares(self, signature: Signature) -> bool:
        declared = {p.name for p in self.declarations[signature.name].parameters}
        return all(p.name in declared for p in signature.parameters if getattr(p, "access", "in") != "out")

    def _fixed(self, signature: Signature) -> Declaration:
        parameters = tuple(
            DeclaredParameter(p.name, p.access, p.dtype.name, p.shape)
            if isinstance(p, TensorParameter)
            else DeclaredParameter(p.name, "in", p.dtype.name, None)
            for p in signature.parameters
        )
        return Declaration(signature.name, "", self.origin.declaration.place, {}, (), parameters)

    def _generic_declarations(self) -> list[Declaration]:
        """The kernel's own parameters stay as it wrote them, so that calls read the constants off arrays."""
        origin, found = self.origin.declaration, self.derivation
        own = {p.name: p for p in origin.parameters}
        saved = [
            DeclaredParameter(t.name, "out", None, (None,) * len(t.shape))
            for t in found.forward.parameters
            if t.name in found.saved and isinstance(t, TensorParameter)
        ]
        read = {p.name for p in found.backward.parameters}
        backward = (
            *(replace(own[y], name=name, access="in") for y, name in found.output_gradients.items()),
            *(p for p in origin.parameters if p.access != "out"),
            *(
                replace(p, access="in")
                for p in (*origin.parameters, *saved)
                if p.access == "out" and p.name in read
            ),
            *(
                replace(own[x], name=name, access="out", is_optional=False)
                for x, name in found.input_gradients.items()
            ),
        )
        constants = {
            **origin.constants,
            **{name: x for name, x in self.request.constants.items() if name in origin.constants},
        }
        saves = ", ".join(found.saved) or "nothing"
        inputs, outputs = ", ".join(found.input_gradients), ", ".join(found.output_gradients)
        return [
            replace(origin, name=signature.name, doc=doc, constants=constants, parameters=parameters)
            for signature, doc, parameters in (
                (
                    found.forward,
                    f"As `{origin.name}`. For the gradients it saves {saves}.",
                    (*origin.parameters, *saved),
                ),
                (found.backward, f"The gradients of {inputs}, from those of {outputs}.", backward),
            )
        ]


def _as_input(parameter: Any) -> Any:
    return replace(parameter, access="in") if isinstance(parameter, TensorParameter) else parameter


def derived_kernels(origin: KernelCache, request: Request) -> list[KernelCache]:
    """The forward and the backward one, each made once."""
    if (key := repr(request)) not in origin.derived:
        program = DerivedProgram(origin, request)
        origin.derived.setdefault(key, [KernelCache(program, name) for name in program.declarations])
    return origin.derived[key]


def derivation_of(derived: KernelCache) -> Derivation:
    assert isinstance(derived.program, DerivedProgram)
    return derived.program.derivation


class Pairs:
    """The pairs that autograd uses for one kernel, with its options. `kernel_of` applies those."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        origin: KernelCache,
        kernel_of: Callable[[KernelCache], Callable[..., Any]],
        unordered: bool,
    ) -> None:
        self._kernel, self._origin, self._kernel_of, self._unordered = kernel, origin, kernel_of, unordered
        self._pairs: dict[tuple[Instance, Names, Names | None, bool], Pair] = {}

    def derive(
        self, instance: Instance, wrt: Names, of: Names | None, values: Mapping[str, Any] | None = None
    ) -> Pair:
        """`values` are the call's sizes and scalars, if known. They tell whether atomics would pay."""
        pair = self._pair(instance, wrt, of, self._unordered)
        spans, values = pair.derivation.added_spans, values or {}
        are_short = spans and all(
            x is not None and x.symbols <= values.keys() and x.evaluate(values) < tunables.LEAST_ADDED_SPAN
            for x in spans
        )
        return self._pair(instance, wrt, of, False) if are_short else pair

    def _pair(self, instance: Instance, wrt: Names, of: Names | None, unordered: bool) -> Pair:
        if (key := (instance, wrt, of, unordered)) not in self._pairs:
            caches = derived_kernels(self._origin, Request(instance.constants, wrt, of, unordered, False))
            forward, backward = map(self._kernel_of, caches)
            derivation = derivation_of(caches[0])
            if not derivation.saved:  # the kernel itself has its binary already, and its tuning
                optional = self._origin.declaration.optional
                constants = {name: x for name, x in instance.constants.items() if name not in optional}
                forward = functools.partial(self._kernel, **constants)
            self._pairs[key] = Pair(derivation, forward, backward)
        return self._pairs[key]
