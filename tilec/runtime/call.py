"""The warm path. A call that looks like an earlier one checks its addresses, allocates and launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from tilec.errors import ArgumentError
from tilec.runtime.binding.arguments import Binding, tensors_of
from tilec.runtime.binding.dynamic_scalars import Varying
from tilec.runtime.frameworks import framework_of
from tilec.runtime.frameworks.autograd import Autograd
from tilec.runtime.frameworks.base import Guard
from tilec.runtime.frameworks.pytorch import PyTorch
from tilec.runtime.launch.streams import Ordering

Addresses = tuple[int, ...]  # of a binding's tensors, in the order of `Binding.arrays`
Runner = Callable[[Addresses], None]  # what a backend makes of a binding
Key = tuple[Hashable, ...]  # a part for each argument, and then the keywords


def glance(arguments: Iterable[object], keywords: Iterable[str]) -> tuple[Key, list[int]]:
    """A key that is equal for calls that bind alike, and the address of each argument (0 if it has none)."""
    key: list[Hashable] = []
    addresses: list[int] = []
    for argument in arguments:
        if framework := framework_of(argument):
            address, part = framework.glance(argument)
        elif isinstance(argument, list | tuple | dict | set):
            address, part = 0, None  # never a valid argument, and perhaps long
        else:
            # Equality would confuse 1, 1.0 and True, and 0.0 with -0.0.
            address, part = 0, (type(argument), argument if isinstance(argument, int) else repr(argument))
        key.append(part)
        addresses.append(address)
    return (*key, *keywords), addresses


def returned_as_one(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def undoing_failures(runner: Runner, binding: Binding) -> Runner:
    """For a runner that works in place on the host: if it fails, the caller's arrays are as they were."""

    def run(addresses: Addresses) -> None:
        views = [
            array.strided.view(address)
            for (name, array), address in zip(binding.given.items(), addresses)
            if name in binding.written
        ]
        before = [view.copy() for view in views]
        try:
            runner(addresses)
        except BaseException:
            for view, values in zip(views, before):
                view[...] = values
            raise

    return run


def _autograd_for(binding: Binding, positions: Mapping[str, int], passed: int) -> Autograd | None:
    torch, tensors = None, []
    for tensor in tensors_of(binding.signature):
        if isinstance(framework := binding.arrays[tensor.name].framework, PyTorch):
            torch = framework.module
            tensors.append((positions[tensor.name], tensor))
    return Autograd(torch, binding.signature, tensors, passed) if tensors else None


class PreparedCall:
    """All that follows from a call's key. It holds no array, and any thread may use it."""

    def __init__(
        self,
        binding: Binding,
        names: Sequence[str],
        runner: Runner,
        ordering: Ordering | None = None,
        varying: Varying | None = None,
    ) -> None:
        """`names` are those of the call's arguments, in the order in which they were passed."""
        self._binding, self.runner, self._ordering = binding, runner, ordering
        self.varying = [names.index(scalar.name) for scalar in varying.scalars] if varying else []
        self.bits_of = varying.bits if varying else lambda *_: ()
        self.framework = binding.framework
        self.fast_call: tuple[Guard, Callable[..., Any]] | None = None  # the latest, from `fast_call.py`
        given = list(binding.given)
        self.given = [names.index(name) for name in given]
        self.given_arrays = list(binding.given.values())
        self.allocators = [
            binding.framework.allocator(binding.arrays[name].strided, binding.gpu) for name in binding.fresh
        ]
        # Among the arguments, which the new outputs follow. `y=None` leaves `y` in both.
        positions = {name: position for position, name in enumerate((*names, *binding.fresh))}
        self.returned = [positions[t.name] for t in tensors_of(binding.signature) if t.access == "out"]
        self.autograd = _autograd_for(binding, positions, len(names))
        # For each pair that must stay apart, the distances between their addresses at which their spans meet.
        self.hazards: list[tuple[int, int, range]] = []
        written, spans = binding.written, [array.strided.span for array in self.given_arrays]
        for (i, (low, high)), (j, (other_low, other_high)) in itertools.combinations(enumerate(spans), 2):
            if given[i] in written or given[j] in written:
                self.hazards.append((i, j, range(low - other_high + 1, high - other_low)))

    def __call__(
        self, arguments: list[Any], argument_addresses: Sequence[int], underived: Exception | None = None
    ) -> Any:
        """Returns what the kernel does. `underived` is why a call that autograd records has no derivative."""
        addresses = [argument_addresses[position] for position in self.given]
        for i, j, near in self.hazards:
            if addresses[j] - addresses[i] in near:
                self._check_apart(i, j, addresses[j] - addresses[i])
        bits = self.bits_of(*[arguments[position] for position in self.varying]) if self.varying else ()
        fresh = []
        for allocate in self.allocators:
            array, address = allocate()
            fresh.append(array)
            addresses.append(address)
        arrays = arguments + fresh
        if self.autograd:
            self.autograd.before_run(arrays, underived)
        if self._ordering is None:
            self.runner((*addresses, *bits))
        else:
            with self._ordering([*(arguments[position] for position in self.given), *fresh]):
                # The runner remembers addresses, and DLPack's would keep their tensors alive.
                self.runner((*map(int, addresses), *bits))
        return returned_as_one([arrays[position] for position in self.returned])

    def _check_apart(self, i: int, j: int, distance: int) -> None:
        binding = self._binding
        names = list(binding.arrays)
        if binding.arrays[names[i]].strided.overlaps(binding.arrays[names[j]].strided, distance):
            written, other = (names[j], names[i]) if names[j] in binding.written else (names[i], names[j])
            raise ArgumentError(
                f"`{written}` is written by the kernel, but overlaps `{other}`",
                next(tensor.place for tensor in tensors_of(binding.signature) if tensor.name == written),
                "to update a tensor in place, declare it `inout` and pass it once",
            )
