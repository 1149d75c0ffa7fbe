"""The warm path. A call that looks like an earlier one checks its addresses, allocates and launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from tilec.errors import ArgumentError
from tilec.runtime.arguments import Binding, tensors_of
from tilec.runtime.frameworks import framework_of

Addresses = tuple[int, ...]  # of a binding's tensors, in the order of `Binding.arrays`
Runner = Callable[[Addresses], None]  # what a backend makes of a binding


def glance(arguments: Iterable[object], keywords: Iterable[str]) -> tuple[Hashable, list[int]]:
    """A key that is equal for calls that bind alike, and the address of each argument (0 if it has none)."""
    key: list[Hashable] = [*keywords]
    addresses: list[int] = []
    for argument in arguments:
        if framework := framework_of(type(argument)):
            address, part = framework.glance(argument)
        elif isinstance(argument, list | tuple | dict | set):
            address, part = 0, None  # never a valid argument, and perhaps long
        else:
            # Equality would confuse 1, 1.0 and True, and 0.0 with -0.0.
            address, part = 0, (type(argument), argument if isinstance(argument, int) else repr(argument))
        key.append(part)
        addresses.append(address)
    return tuple(key), addresses


class PreparedCall:
    """All that follows from a call's key. It holds no array, and any thread may use it."""

    def __init__(self, binding: Binding, names: Sequence[str], runner: Runner) -> None:
        """`names` are those of the call's arguments, in the order in which they were passed."""
        self._binding, self._runner = binding, runner
        given = [name for name in binding.arrays if name not in binding.fresh]
        self._given = [names.index(name) for name in given]
        self._allocators = [
            binding.framework.allocator(binding.arrays[name].strided, binding.gpu) for name in binding.fresh
        ]
        self._returned = [
            len(names) + binding.fresh.index(tensor.name)
            if tensor.name in binding.fresh
            else names.index(tensor.name)
            for tensor in tensors_of(binding.signature)
            if tensor.access == "out"
        ]
        # For each pair that must stay apart, the distances between their addresses at which their spans meet.
        self._hazards: list[tuple[int, int, range]] = []
        for (i, first), (j, second) in itertools.combinations(enumerate(given), 2):
            if first in binding.written or second in binding.written:
                (low, high), (other_low, other_high) = (
                    binding.arrays[n].strided.span for n in (first, second)
                )
                self._hazards.append((i, j, range(low - other_high + 1, high - other_low)))

    def __call__(self, arguments: list[Any], argument_addresses: Sequence[int]) -> Any:
        """Appends the fresh tensors to `arguments`, and returns what the kernel does."""
        addresses = [argument_addresses[position] for position in self._given]
        for i, j, near in self._hazards:
            if addresses[j] - addresses[i] in near:
                self._check_apart(i, j, addresses[j] - addresses[i])
        for allocate in self._allocators:
            array, address = allocate()
            arguments.append(array)
            addresses.append(address)
        self._runner(tuple(addresses))
        if len(self._returned) == 1:
            return arguments[self._returned[0]]
        return tuple(arguments[position] for position in self._returned) or None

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
