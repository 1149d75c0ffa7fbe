"""The instruction set, one file to a family, and the decoding of an entry into a program."""

from __future__ import annotations

from tilec.simulator.decoder import DEFINITIONS, ON_FLOATS, Decoder, Definition
from tilec.simulator.faults import Fault
from tilec.simulator.formats import FLOATS, PRED
from tilec.simulator.instructions import (  # noqa: F401 (importing them fills the tables)
    atomics,
    barriers,
    control,
    conversions,
    copies,
    floating,
    integer,
    loads,
    mbarriers,
    mma,
    moves,
    tcgen05,
    tensor_memory,
    warp,
    wgmma,
)
from tilec.simulator.operands import Operands
from tilec.simulator.program import Program, Step
from tilec.simulator.syntax import Entry, Instruction

_MOST_NAMING_MODIFIERS = 3


def decode(entry: Entry) -> Program:
    binder = Operands(entry)
    last_line = entry.instructions[-1].ptx_line if entry.instructions else 1
    implied_return = Instruction("ret", (), (), None, "ret", last_line, None)
    steps, cell_bytes = [], 16
    for instruction in [*entry.instructions, implied_return]:
        try:
            definition, modifiers = _look_up(instruction)
            decoder = Decoder(instruction, binder, modifiers)
            action = definition(decoder)
            if decoder.modifiers:
                raise Fault(f"unknown modifier `.{decoder.modifiers[0]}` of `{instruction.opcode}`")
            guard = binder.reader(instruction.guard, PRED) if instruction.guard else None
        except Fault as fault:
            raise fault.at(instruction, f"`{entry.name}`") from None
        steps.append(Step(instruction, action, guard, decoder.together))
        cell_bytes = min(cell_bytes, decoder.shared_access_bytes)
    return Program(
        entry=entry,
        steps=steps,
        initial_registers=binder.initial_registers(),
        register_names=list(binder.slots),
        parameter_offsets=list(binder.parameter_offsets.values()),
        static_shared_bytes=binder.static_shared_bytes,
        cell_bytes=cell_bytes,
    )


def _look_up(instruction: Instruction) -> tuple[Definition, tuple[str, ...]]:
    """The definition with the longest matching name, and the modifiers that are left for it."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode in ON_FLOATS and any(name.removesuffix("x2") in FLOATS for name in modifiers):
        return ON_FLOATS[opcode], modifiers
    for length in range(min(len(modifiers), _MOST_NAMING_MODIFIERS), -1, -1):
        if definition := DEFINITIONS.get(".".join((opcode, *modifiers[:length]))):
            return definition, modifiers[length:]
    raise Fault(f"unknown instruction `{'.'.join((opcode, *modifiers))}`")
