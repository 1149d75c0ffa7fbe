"""Checks one row's answer, then times it beside its peers."""

from __future__ import annotations

import dataclasses
import time
import zlib
from typing import Any

import torch

from benchmarks import compiling
from benchmarks.bandwidth import copies
from benchmarks.case import TORCH_COMPILE, TRITON, Case, Data, Function, Rows, torch_compiled, wrong_elements
from benchmarks.isolation import Result, dying_after
from benchmarks.table import COMPILE, TUNED
from benchmarks.timing import FULL, Pace, median_seconds, outsizing_l2
from benchmarks.tuned import beside_the_tuner

MOST_COPIES = 256  # of the inputs; the smallest drawn GEMM has half a megabyte


def measure(
    name: str, rows: Rows, data: Data, binaries: compiling.Binaries, with_others: bool, pace: Pace = FULL
) -> Result:
    start = time.perf_counter()
    torch.manual_seed(zlib.crc32(name.encode()))  # an answer left in memory by another row must not fit
    case = binaries.running(name, rows[name](data))
    if binaries.against:
        theirs = binaries.running(name, case, binaries.against)
        peer = {"peer": theirs.ours, "peer_name": "the other checkout", "graphs": True}
        case = dataclasses.replace(case, expected=lambda *_: theirs.answer(), **peer)
    elif case.compiled and pace.compiles_peers:
        case = dataclasses.replace(case, peer=torch_compiled(case.compiled)()[0], peer_name=TORCH_COMPILE)
    if name.startswith(TUNED):
        result = beside_the_tuner(case, pace)
    else:
        result = _compile_times(case) if name in COMPILE else _speeds(case, data, with_others, pace)
    if "microseconds" in result and (seconds := binaries.estimated_seconds(name)):
        result["estimated_microseconds"] = seconds * 1e6
    return result | {"wall_seconds": round(time.perf_counter() - start, 2)}


def _compile_times(case: Case) -> Result:
    ours, peer = compiling.our_cold_seconds(case), compiling.triton_cold_seconds(case)
    return {"unit": "ms", "tilec": ours * 1e3, "peer": peer * 1e3, "peer_name": TRITON, "ratio": peer / ours}


def _speeds(case: Case, data: Data, with_others: bool, pace: Pace) -> Result:
    case.fill()
    with dying_after(pace.hang_seconds):
        answer = case.answer()
        torch.cuda.synchronize()
    expected = case.expected(*case.arguments)
    if problem := wrong_elements(answer, expected, case.tolerance):
        return {"error": problem}
    peer_work, peers = (case.work, [case.peer]) if case.peer else copies(data)
    others, failures = _working_settings(case, expected) if with_others else ({}, {})
    del answer, expected

    columns = {"tilec": [case.ours], "peer": peers, **others}
    functions = [function for settings in columns.values() for function in settings]
    inputs = outsizing_l2(case.arguments, MOST_COPIES) if case.cold else [case.arguments]
    times = iter(median_seconds(functions, inputs, case.graphs, case.unit == "TFLOP/s", pace))
    seconds = {column: min(next(times) for _ in settings) for column, settings in columns.items()}
    ours, peer = case.work / seconds["tilec"], peer_work / seconds["peer"]
    built = case.kernel.compile(*case.arguments, **case.keywords)
    return {
        "unit": case.unit,
        "tilec": ours,
        "peer": peer,
        "peer_name": case.peer_name,
        "ratio": ours / peer,
        "others": {column: case.work / seconds[column] for column in others},
        "others_failed": failures,
        "microseconds": seconds["tilec"] * 1e6,
        "launches": len(built.launches),
        "registers": max(launch.registers for launch in built.launches),
        "spill_bytes": sum(launch.spill_bytes for launch in built.launches),
        "assembler_notes": list(built.assembler_notes),
    }


def _working_settings(case: Case, expected: Any) -> tuple[dict[str, list[Function]], dict[str, str]]:
    """For each further column, the settings that give the right answer; or why it has none."""
    working: dict[str, list[Function]] = {}
    problems: dict[str, str] = {}
    for column, settings in case.others.items():
        for function in settings():
            try:
                problem = wrong_elements(function(*case.arguments), expected)
            except Exception as error:  # a peer that cannot do this row must not cost us the row
                problem = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if problem:
                problems[column] = problem
            else:
                working.setdefault(column, []).append(function)
    return working, {column: problem for column, problem in problems.items() if column not in working}
