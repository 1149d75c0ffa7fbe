"""Tensors, with the bookkeeping that finds races and reads of what nothing wrote."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilec.dialects.kinds import AtomicKind
from tilec.errors import ExecutionError
from tilec.reference.collectives import UFUNCS
from tilec.reference.selection import Scattered, Selection, Shape

COMBINING = UFUNCS | {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
# The ways to touch an element, as bits. Two iterations may share an element only in one way, not "write".
_WAYS = {way: 1 << bit for bit, way in enumerate(("read", "write", *map(str, AtomicKind)))}
_VERBS = {"read": "reads", "write": "writes", **{way: f"does an atomic_{way} on" for way in AtomicKind}}
_SEVERAL = -1


class Memory:
    def __init__(self, name: str, array: np.ndarray, is_written: bool) -> None:
        self.name = name
        self.rank = array.ndim
        self.array = array if array.ndim else array[None]  # rank 0 is indexed as one element of rank 1
        self._written = None if is_written else np.zeros(self.array.shape, bool)
        # While a stage that writes this tensor runs: which iteration touched each element, and in what ways.
        self._history: tuple[np.ndarray, np.ndarray] | None = None

    def watch(self) -> None:
        self._history = np.zeros(self.array.shape, np.int32), np.zeros(self.array.shape, np.uint16)

    def stop_watching(self) -> None:
        self._history = None
        if self._written is not None and self._written.all():
            self._written = None

    def load(self, selection: Selection, fill: Any, iteration: int) -> np.ndarray:
        self._touch(selection, "read", iteration)
        return selection.read(self.array, fill)

    def store(self, selection: Selection, value: np.ndarray, iteration: int) -> None:
        if selection.is_empty:
            return
        if isinstance(selection, Scattered) and (repeated := selection.turns() > 0).any():
            message = f"race: this store writes {self._name_of(selection.element(repeated))} more than once"
            raise ExecutionError(message, hint="make the positions distinct, or combine with `atomic_add`")
        self._touch(selection, "write", iteration)
        selection.write(self.array, value)

    def atomic(
        self, kind: str, selection: Scattered, value: Any, expected: Any, iteration: int, wants_old: bool
    ) -> Any:
        self._touch(selection, kind, iteration)
        operands = np.asarray(value)[selection.active]
        result = np.zeros(selection.shape, self.array.dtype)
        if selection.is_empty:
            return result
        compared = None if expected is None else np.asarray(expected)[selection.active]
        if not wants_old and kind in COMBINING:
            COMBINING[kind].at(self.array, selection.key, operands)
            return result
        old, turns = np.empty_like(operands), selection.turns()
        order = np.argsort(turns, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(turns[order])) + 1):  # no element twice in one
            key = tuple(index[group] for index in selection.key)
            old[group] = self.array[key]
            new = COMBINING[kind](old[group], operands[group]) if kind in COMBINING else operands[group]
            if compared is not None:
                bits = f"u{old.itemsize}"
                new = np.where(old[group].view(bits) == compared[group].view(bits), new, old[group])
            self.array[key] = new
        result[selection.active] = old
        return result

    def check_complete(self) -> None:
        if self._written is not None and not self._written.all():
            first = self._name_of(np.unravel_index(self._written.argmin(), self._written.shape))
            missing, size = self._written.size - np.count_nonzero(self._written), self._written.size
            message = f"nothing wrote {first}: {missing} of the {size} elements of {self.name} hold no value"
            raise ExecutionError(message, hint=self._fill_hint())

    def _touch(self, selection: Selection, way: str, iteration: int) -> None:
        if selection.is_empty:
            return
        if self._history is not None:
            self._check_race(selection, way, iteration, *self._history)
        if self._written is None:
            return
        if way == "write":
            self._written[selection.key] = True
        elif not (written := self._written[selection.key]).all():
            message = f"this {_VERBS[way]} {self._name_of(selection.element(~written))}, which nothing wrote"
            raise ExecutionError(message, hint=self._fill_hint())

    def _check_race(
        self, selection: Selection, way: str, iteration: int, who: np.ndarray, how: np.ndarray
    ) -> None:
        key, bit = selection.key, _WAYS[way]
        earlier = who[key]
        shared = (earlier != 0) & (earlier != iteration)
        racing = shared if way == "write" else shared & (how[key] != bit)
        if racing.any():
            element = selection.element(racing)
            ways = [other for other, b in _WAYS.items() if how[element] & b and (b != bit or way == "write")]
            raise ExecutionError(
                f"race: this {_VERBS[way]} {self._name_of(element)}, "
                f"and another iteration of the grid {_VERBS['write' if 'write' in ways else ways[0]]} it",
                hint="iterations run in any order: give each its own elements, use atomics, or add a grid",
            )
        who[key] = np.where(shared, _SEVERAL, iteration) if shared.any() else iteration
        how[key] |= bit

    def _name_of(self, element: Shape | tuple[np.intp, ...]) -> str:
        return f"{self.name}[{', '.join(map(str, element)) if self.rank else '()'}]"

    def _fill_hint(self) -> str:
        return f"write every element first, or declare {self.name} with `= 0` after its type"
