"""Writes the Python that repeats one prepared call, with no loop and no key to build. For `add(a, b, c=c)`:

    def repeat(positional, keywords):
        if len(positional) != 2 or len(keywords) != 1:
            return MISS
        a0, a1, = positional
        a2 = keywords.get(name2, MISS)
        if not (guard(a0, a1, a2) and forward_mode._current_level < 0 and not dispatch_modes()):
            return MISS
        p0 = a0.data_ptr(); p1 = a1.data_ptr(); p2 = a2.data_ptr()
        if not p0 or not p1 or not p2 or (p0 | p1 | p2) & 15 or low0 <= p2 - p0 < high0 or ...:
            return MISS
        increment_version((a2, ))
        run((p0, p1, p2, ))
        return a2

Whatever is in doubt is a MISS, and takes the general way. No text of the user's enters the source.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np

from tilec.runtime.call import PreparedCall
from tilec.runtime.frameworks.base import WIDEST_ACCESS, Guard

MISS = object()
FastCall = Callable[[Sequence[Any], Mapping[str, Any]], Any]  # gives what the kernel returns, or MISS


def fast_call_for(call: PreparedCall, arguments: Sequence[Any], keywords: Sequence[str]) -> FastCall | None:
    """A quicker way to repeat a call that has this one's key, where the framework allows one."""
    tensors = [arguments[position] for position in call.given]
    if call.fast_call is None or not call.fast_call[0](*tensors):  # a guard tells more apart than a key
        if (guard := call.framework.guard(tensors)) is None:
            return None
        call.fast_call = guard, _written(call, guard, arguments, keywords)
    return call.fast_call[1]


def _written(call: PreparedCall, guard: Guard, arguments: Sequence[Any], keywords: Sequence[str]) -> FastCall:
    """For calls like the one with these arguments, of which the last are passed by these keywords."""
    autograd = call.autograd
    assert autograd is not None, "only PyTorch has guards"
    known: dict[str, Any] = {"MISS": MISS, "guard": guard, "run": call.runner}
    for name in ("forward_mode", "dispatch_modes", "is_grad_enabled", "increment_version"):
        known[name] = getattr(autograd, name)
    positional = len(arguments) - len(keywords)
    lines = _missing_if(f"len(positional) != {positional} or len(keywords) != {len(keywords)}")
    if positional:
        lines.append("".join(f"a{i}, " for i in range(positional)) + "= positional")
    for i, keyword in enumerate(keywords, positional):
        known[f"name{i}"] = keyword
        lines.append(f"a{i} = keywords.get(name{i}, MISS)")

    alike = [
        f"guard({', '.join(f'a{i}' for i in call.given)})",
        "forward_mode._current_level < 0",
        "not dispatch_modes()",
    ]
    if autograd.requiring_grad(arguments):  # as those of every call that passes the guard then do
        alike.insert(0, "not is_grad_enabled()")
    unchanged = []
    for i, value in enumerate(arguments):
        if i not in call.given:
            known |= {f"type{i}": type(value), f"value{i}": value, f"text{i}": repr(value)}
            is_zero = isinstance(value, float | np.generic) and value == 0  # which equals -0.0
            alike.append(f"type(a{i}) is type{i}")
            is_same = f"repr(a{i}) == text{i}" if is_zero else f"a{i} == value{i}"
            (unchanged if i in call.varying else alike).append(is_same)
    lines += _missing_if(f"not ({' and '.join(alike)})")

    lines.append("; ".join(f"p{n} = a{i}.data_ptr()" for n, i in enumerate(call.given)))
    misalignments = {n: a.misalignment for n, a in enumerate(call.given_arrays) if not a.strided.is_empty}
    doubts = [f"not p{n}" for n in misalignments]  # its storage was freed
    if aligned := [f"p{n}" for n, misalignment in misalignments.items() if not misalignment]:
        doubts.append(f"({' | '.join(aligned)}) & {WIDEST_ACCESS - 1}")
    doubts += [f"p{n} % {WIDEST_ACCESS} != {offset}" for n, offset in misalignments.items() if offset]
    for number, (first, second, near) in enumerate(call.hazards):
        known |= {f"low{number}": near.start, f"high{number}": near.stop}
        doubts.append(f"low{number} <= p{second} - p{first} < high{number}")
    lines += _missing_if(" or ".join(doubts) or "False")

    if call.varying:
        known |= {"bits_of": call.bits_of, "usual_bits": call.bits_of(*(arguments[i] for i in call.varying))}
        scalars = ", ".join(f"a{i}" for i in call.varying)
        lines.append(f"bits = usual_bits if {' and '.join(unchanged)} else bits_of({scalars})")
    for number, allocate in enumerate(call.allocators):
        known[f"allocate{number}"] = allocate
        lines.append(f"a{len(arguments) + number}, p{len(call.given) + number} = allocate{number}()")
    lines += [f"increment_version((a{i}, ))" for i in autograd.overwritten]
    addresses = "".join(f"p{n}, " for n in range(len(call.given) + len(call.allocators)))
    lines.append(f"run(({addresses}){' + bits' if call.varying else ''})")
    lines.append("return " + ", ".join(f"a{i}" for i in call.returned))
    exec(_compiled("\n    ".join(["def repeat(positional, keywords):", *lines])), known)
    return known["repeat"]


def _missing_if(condition: str) -> list[str]:
    return [f"if {condition}:", "    return MISS"]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<tilec fast call>", "exec")
