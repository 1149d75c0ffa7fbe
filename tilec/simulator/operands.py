"""Turns the operands of one entry into functions that read and write a warpgroup's registers."""

from __future__ import annotations

import functools
import re

import numpy as np

from tilec.simulator.faults import Fault
from tilec.simulator.formats import F32, F64, POISON, PRED, S64, U32, U64, UNSIGNED, bits_of
from tilec.simulator.program import LANES, Reader, Writer
from tilec.simulator.shared import SHARED_BASE
from tilec.simulator.special_registers import SPECIAL_REGISTERS
from tilec.simulator.syntax import Address, Entry, Operand, Variable
from tilec.simulator.warpgroup import Warpgroup

_INTEGER = re.compile(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?")
_HEX_FLOAT = re.compile(r"(-?)0(?:[fF]([0-9a-fA-F]{8})|[dD]([0-9a-fA-F]{16}))")
_DECIMAL_FLOAT = re.compile(r"-?(\d+\.\d*|\.\d+|\d+)([eE][-+]?\d+)?")


def integer_literal(operand: Operand) -> int | None:
    if not isinstance(operand, str) or not _INTEGER.fullmatch(operand):
        return None
    digits = operand.removesuffix("U")
    is_octal = re.fullmatch(r"-?0[0-7]+", digits)
    return int(digits, 8 if is_octal else 0)


@functools.lru_cache(maxsize=4096)
def constant(value: int, dtype: np.dtype) -> np.ndarray:
    """An integer's low bits in every lane."""
    if dtype == PRED:
        return np.full(LANES, value != 0)
    bits = bits_of(dtype)
    return np.full(LANES, value % (1 << bits), UNSIGNED[bits]).view(dtype)


def _literal(text: str, dtype: np.dtype) -> np.ndarray | None:
    if (integer := integer_literal(text)) is not None:
        if dtype.kind == "f" and integer != 0:
            raise Fault(f"the integer `{text}` stands where a floating-point operand must")
        return constant(integer, dtype)
    if match := _HEX_FLOAT.fullmatch(text):
        values = constant(int(match[2] or match[3], 16), F32 if match[2] else F64)
        values = -values if match[1] else values
    elif _DECIMAL_FLOAT.fullmatch(text):
        values = np.full(LANES, float(text))
    else:
        return None
    if dtype.itemsize < 4:
        raise Fault(f"the floating-point literal `{text}` stands where {bits_of(dtype)} bits must")
    return values.astype(F32 if dtype.itemsize == 4 else F64).view(dtype)


def _lay_out(variables: list[Variable]) -> tuple[dict[str, int], int]:
    offsets, end = {}, 0
    for variable in variables:
        offsets[variable.name] = -(-end // variable.alignment) * variable.alignment
        end = offsets[variable.name] + variable.size
    return offsets, end


class Operands:
    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.slots: dict[str, int] = {}  # only the registers that are used get one
        self.parameter_offsets, _ = _lay_out(entry.parameters)
        dynamic_last = sorted(entry.shared, key=lambda variable: variable.size == 0)
        self.shared_offsets, self.static_shared_bytes = _lay_out(dynamic_last)
        self._readers: dict[tuple[Operand, np.dtype], Reader] = {}

    def initial_registers(self) -> list[np.ndarray]:
        poison = POISON * 0x0001_0001_0001_0001
        return [constant(poison, UNSIGNED[self.entry.register_bits[name]]) for name in self.slots]

    def register_bits(self, operand: Operand) -> int | None:
        return self.entry.register_bits.get(operand) if isinstance(operand, str) else None

    def slot(self, operand: Operand, bits: int) -> int:
        declared = self.register_bits(operand)
        if declared is None or not isinstance(operand, str):
            raise Fault(f"`{operand}` is not a declared register")
        if declared != bits:
            raise Fault(f"`{operand}` has {declared} bits, and the instruction needs {bits}")
        return self.slots.setdefault(operand, len(self.slots))

    def reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        if (operand, dtype) not in self._readers:
            self._readers[operand, dtype] = self._new_reader(operand, dtype)
        return self._readers[operand, dtype]

    def narrowing_reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        """`st` and `cvt` may take the low bits of a wider register."""
        bits = self.register_bits(operand)
        if bits is None or bits <= bits_of(dtype):
            return self.reader(operand, dtype)
        read, narrow = self.reader(operand, UNSIGNED[bits]), UNSIGNED[bits_of(dtype)]
        return lambda group: read(group).astype(narrow).view(dtype)

    def writer(self, operand: Operand, dtype: np.dtype) -> Writer:
        if operand == "_":
            return lambda group, lanes, values: None
        slot = self.slot(operand, bits_of(dtype))

        def write(group: Warpgroup, lanes: np.ndarray, values: np.ndarray) -> None:
            if slot in group.unwritable:
                raise pending_register(group, slot, "written")
            if lanes is not group.live:
                values = np.where(lanes, values, group.registers[slot].view(values.dtype))
            group.registers[slot] = values

        return write

    def widening_writer(self, operand: Operand, dtype: np.dtype) -> Writer:
        """`ld` and `cvt` may fill a wider register, extending the sign of a signed type."""
        bits = self.register_bits(operand)
        if bits is None or bits <= bits_of(dtype):
            return self.writer(operand, dtype)
        wide = UNSIGNED[bits]
        narrow = dtype if dtype.kind == "i" else UNSIGNED[bits_of(dtype)]
        write = self.writer(operand, wide)
        return lambda group, lanes, values: write(group, lanes, values.view(narrow).astype(wide))

    def address(self, operand: Operand) -> Reader:
        """Reads addresses as `int64`. One in a 32-bit register wraps round."""
        if not isinstance(operand, Address):
            raise Fault(f"`{operand}` stands where an address must")
        if self.register_bits(operand.base) == 32:
            read, offset = self.reader(operand.base, U32), constant(operand.offset, U32)
            return lambda group: (read(group) + offset).astype(S64)
        read, offset = self.reader(operand.base, S64), constant(operand.offset, S64)
        return (lambda group: read(group) + offset) if operand.offset else read

    def _new_reader(self, operand: Operand, dtype: np.dtype) -> Reader:
        if not isinstance(operand, str):
            raise Fault("a vector or an address stands where one value must")
        if operand in self.entry.register_bits:
            return _register_reader(self.slot(operand, bits_of(dtype)), dtype)
        if operand.startswith("!") and dtype == PRED:
            read = self.reader(operand[1:], PRED)
            return lambda group: ~read(group)
        if special := SPECIAL_REGISTERS.get(operand):
            return lambda group: np.broadcast_to(special(group), LANES).astype(dtype)
        name, _, displacement = operand.partition("+")
        offset = integer_literal(displacement or "0")
        if name in self.shared_offsets and offset is not None:
            address = SHARED_BASE + self.shared_offsets[name] + offset
            return lambda group: constant(group.block.shared_window + address, dtype)
        if name in self.parameter_offsets and offset is not None:
            values = constant(self.parameter_offsets[name] + offset, U64).astype(dtype)
        else:
            values = _literal(operand, dtype)
        if values is None:
            raise Fault(f"`{operand}` is not declared")
        return lambda group: values


def _register_reader(slot: int, dtype: np.dtype) -> Reader:
    def read(group: Warpgroup) -> np.ndarray:
        if slot in group.unreadable:
            raise pending_register(group, slot, "read")
        values = group.registers[slot]
        return values if values.dtype is dtype else values.view(dtype)

    return read


def pending_register(group: Warpgroup, slot: int, verb: str) -> Fault:
    role = "accumulator" if slot in group.unreadable else "operand"
    return Fault(
        f"pending {role}: `{group.program.register_names[slot]}` is {verb} while a `wgmma` may still use it"
        f"\n  the `wgmma`: {group.unwritable[slot].instruction.cited()}",
        "commit the `wgmma`, and wait for its group with `wgmma.wait_group` first",
    )
