"""The calls that a kernel has prepared. Threads share them without a lock: at worst two prepare one call.

A call tries the latest fast call, then those for its first tensor's shape, then its key.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tilec.runtime.call import Key, PreparedCall, glance
from tilec.runtime.fast_call import MISS, FastCall, fast_call_for
from tilec.runtime.frameworks.recording import RecordedCall, Underived, needing_gradients
from tilec.runtime.xla import XlaCall

_MOST_CALLS = 1024  # a size that changes with every call must not fill the memory
_MOST_FAST_CALLS = 8  # for one shape; each that misses costs a twentieth of a call

Prepare = Callable[[Sequence[object], Mapping[str, object]], PreparedCall | XlaCall]
Record = Callable[[Sequence[object], Mapping[str, object], Sequence[int]], RecordedCall]


class KnownCalls:
    def __init__(self) -> None:
        self.latest: FastCall = lambda positional, keywords: MISS  # the caller tries it before `run`
        self._fast_calls: dict[Hashable, tuple[FastCall, ...]] = {}
        self._prepared: dict[Key, PreparedCall | XlaCall] = {}
        self._recorded: dict[
            tuple[Key, tuple[int, ...]], RecordedCall
        ] = {}  # with the tensors that need gradients
        self._varying: list[list[int]] = []  # the positions of the varying scalars, for each sort of call

    def run(
        self, positional: Sequence[object], keywords: Mapping[str, object], prepare: Prepare, record: Record
    ) -> Any:
        arguments = [*positional, *keywords.values()]
        shape = _first_shape(arguments)
        for fast_call in self._fast_calls.get(shape, ()):
            if (result := fast_call(positional, keywords)) is not MISS:
                self.latest = fast_call
                return result
        key, addresses = glance(arguments, keywords)
        underived = None
        if needing := needing_gradients(arguments):
            if (recorded := self._recorded.get((key, needing))) is None:
                self._recorded = self._recorded if len(self._recorded) < _MOST_CALLS else {}
                recorded = self._recorded[key, needing] = record(positional, keywords, needing)
            try:
                return recorded(arguments)
            except Underived as refusal:
                underived = refusal.reason
        prepared = self._prepared.get(key) or self._for_other_scalars(key, arguments)
        if prepared is None:
            prepared = prepare(positional, keywords)
            self._add(key, arguments, prepared)
            return prepared(arguments, addresses, underived)
        result = prepared(arguments, addresses, underived)  # first: no fast call may repeat a refused call
        if isinstance(prepared, PreparedCall) and (
            fast_call := fast_call_for(prepared, arguments, [*keywords])
        ):
            # A call that has come twice will come again.
            others = [other for other in self._fast_calls.get(shape, ()) if other is not fast_call]
            self.latest, self._fast_calls[shape] = fast_call, (fast_call, *others[: _MOST_FAST_CALLS - 1])
        return result

    def _for_other_scalars(self, key: Key, arguments: Sequence[object]) -> PreparedCall | XlaCall | None:
        for positions in self._varying:
            if prepared := self._prepared.get(_with_types_at(positions, key, arguments)):
                return prepared
        return None

    def _add(self, key: Key, arguments: Sequence[object], prepared: PreparedCall | XlaCall) -> None:
        positions = prepared.varying if isinstance(prepared, PreparedCall) else []
        if positions and positions not in self._varying:
            self._varying.append(positions)
        if len(self._prepared) >= _MOST_CALLS:
            self._prepared, self._fast_calls = {}, {}
        self._prepared[_with_types_at(positions, key, arguments)] = prepared


def _first_shape(arguments: Sequence[Any]) -> Hashable:
    """Only a hint at where to look: a fast call checks everything itself."""
    for argument in arguments:
        if not isinstance(argument, int | float):
            try:
                return hash(argument.shape)
            except Exception:  # it is no array, or no plain one
                break
    return None


def _with_types_at(positions: Sequence[int], key: Key, arguments: Sequence[object]) -> Key:
    parts = list(key)
    for position in positions:
        if position < len(arguments):
            parts[position] = type(arguments[position])
    return tuple(parts)
