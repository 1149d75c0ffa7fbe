"""What a pickle holds of a kernel or a library: a dictionary of plain data, with a version.

It has the program's text, so it needs no source file, and no binary, so it suits any GPU and a later tilec.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from tilec.api.compile_cache import CachedProgram, KernelCache
from tilec.api.derived import DerivedProgram, Request
from tilec.api.options import Options
from tilec.errors import Error
from tilec.tuning.records import Records, records_in

VERSION = 1


def program_state(program: CachedProgram, records: Records) -> dict[str, Any]:
    path = records.path and str(records.path)
    state: dict[str, Any] = {
        "version": VERSION,
        "file": program.file,
        "sources": program.sources,
        "records": path,
    }
    while isinstance(program, DerivedProgram):
        state["derived"] = [(program.origin.declaration.name, *program.request), *state.get("derived", ())]
        program = program.origin.program
    return state


def restored_program(state: Mapping[str, Any]) -> tuple[CachedProgram, Records]:
    if state.get("version") != VERSION:
        raise Error(
            f"this pickle of tilec's is of version {state.get('version')}, and tilec reads version {VERSION}",
            hint="a newer tilec may read it",
        )
    file, sources, path = state["file"], state["sources"], state["records"]
    program = CachedProgram(sources[file], file, sources)
    for kernel, *request in state.get("derived", ()):
        program = DerivedProgram(KernelCache(program, kernel), Request(*request))
    return program, records_in(path) if path else Records()


def options_state(options: Options) -> dict[str, Any]:
    """Those that were set. A stream's handle means nothing in another process."""
    state = {
        field.name: value
        for field in dataclasses.fields(options)
        if (value := getattr(options, field.name)) != field.default and field.name != "stream"
    }
    if not isinstance(options.tuning, bool):
        state["tuning"] = os.path.abspath(options.tuning)
    return state
