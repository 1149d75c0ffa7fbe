"""`atom` and `red`. Lanes that hit one address take their turns in lane order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilec.simulator.decoder import Decoder, define
from tilec.simulator.formats import FLOATS, INTEGERS, STORAGE, U8
from tilec.simulator.instructions.integer import LOGIC
from tilec.simulator.instructions.spaces import (
    SCOPES,
    SHARED_SPACES,
    blocks_of,
    resolve,
    take_cache_hints,
    take_space,
)
from tilec.simulator.memory import Buffer, Memory
from tilec.simulator.program import Action
from tilec.simulator.shared import offsets_of
from tilec.simulator.warpgroup import Warpgroup, active, spread

Update = Callable[..., np.ndarray]  # the new value, from the old one and the operands

_TYPES = (*INTEGERS, "f32", "f64", "f16", "bf16", "f16x2", "bf16x2")
_INTEGER_UPDATES: dict[str, Update] = {
    **LOGIC,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_HALF_UPDATES: dict[str, Update] = {"add": np.add, "min": np.fmin, "max": np.fmax}


def _flushing_add(old: np.ndarray, value: np.ndarray) -> np.ndarray:
    flush = FLOATS["f32"].flush
    return flush(flush(old) + flush(value))


def _half_update(name: str, update: Update) -> Update:
    form = FLOATS[name.removesuffix("x2")]

    def on_bits(old: np.ndarray, value: np.ndarray) -> np.ndarray:
        return form.encode(update(form.decode(old), form.decode(value))).view(old.dtype)

    return on_bits


def _apply(
    memory: Memory | Buffer, addresses: np.ndarray, update: Update, operands: list[np.ndarray]
) -> np.ndarray:
    """Updates memory in rounds of distinct addresses, and returns the values that were there."""
    order = np.argsort(addresses, kind="stable")
    distinct, starts, counts = np.unique(addresses[order], return_index=True, return_counts=True)
    old = np.empty_like(operands[0])
    current = memory.load(distinct, old[0].nbytes).view(old.dtype)
    for turn in range(counts.max()):
        contended = counts > turn
        lanes = order[starts[contended] + turn]
        old[lanes] = before = current[contended]
        current[contended] = update(before, *[values[lanes] for values in operands])
    memory.store(distinct, current.view(U8))
    return old


@define("atom", "red")
def _atomic(decoder: Decoder) -> Action:
    declared_space = take_space(decoder, ("global", *SHARED_SPACES))
    decoder.option(("relaxed", "acquire", "release", "acq_rel"))
    decoder.option(SCOPES)
    name = decoder.choice(_TYPES)
    length = int((decoder.option(("v2", "v4", "v8")) or "v1")[1])
    dtype = STORAGE[name]
    if name in INTEGERS:
        operation = decoder.choice(_INTEGER_UPDATES)
        update = _INTEGER_UPDATES[operation]
    elif name in ("f32", "f64"):
        operation, update = decoder.choice(("add",)), np.add
    else:
        decoder.expect("noftz")
        operation = decoder.choice(_HALF_UPDATES if length > 1 else ("add",))
        update = _half_update(name, _HALF_UPDATES[operation])
    if length > 1 or name.startswith("bf16"):
        decoder.require_hopper()
    if declared_space != "global":
        decoder.shared_access_bytes = min(length * dtype.itemsize, 16)

    returns, arity = decoder.opcode == "atom", 2 if operation == "cas" else 1
    operands = decoder.operands(returns + 1 + arity + take_cache_hints(decoder))
    names = decoder.vector(operands[0], length) if returns and operands[0] != "_" else ()
    writes = [decoder.writer(name, dtype) for name in names]
    address = decoder.address(operands[returns])
    sources = [
        [decoder.reader(element, dtype) for element in decoder.vector(operand, length)]
        for operand in operands[returns + 1 :][:arity]
    ]

    def atomic(group: Warpgroup, lanes: np.ndarray) -> None:
        values = [active(np.stack([read(group) for read in reads], axis=1), lanes) for reads in sources]
        space, addresses = resolve(declared_space, active(address(group), lanes))
        if space == "global":
            group.require_waited(lanes)
            # Only the adders of global memory flush f32 subnormals.
            old = _apply(
                group.cluster.launch.memory, addresses, _flushing_add if name == "f32" else update, values
            )
            if races := group.cluster.launch.races:
                if returns:
                    races.observe(group, active(group.threads, lanes), addresses)
                races.publish(group, active(group.threads, lanes), addresses)
        else:
            old = np.empty_like(values[0])
            for block, chosen in blocks_of(group, space, addresses):
                offsets = offsets_of(addresses[chosen])
                block.shared.claim_for_atomic(group.access(lanes).rows(chosen), offsets, old[0].nbytes)
                unchecked = Buffer(block.shared.data, "shared memory", 0, writable=True)
                old[chosen] = _apply(unchecked, offsets, update, [operand[chosen] for operand in values])
        for write, column in zip(writes, spread(old, lanes).T):
            write(group, lanes, column)

    return atomic
