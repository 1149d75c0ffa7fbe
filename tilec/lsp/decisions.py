"""What `explain` says of a kernel's grids. It takes seconds, so it has a process, which an edit can end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from tilec.api.compile_cache import CachedProgram
from tilec.api.library import Kernels
from tilec.errors import Error, Place
from tilec.tuning.records import Records, records_beside


async def explain_elsewhere(file: str, sources: Mapping[str, str], kernel: str) -> dict[str, Any]:
    pipe = asyncio.subprocess.PIPE
    # The child imports what we do, and nothing from the folder that the editor happens to be in.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = (sys.executable, "-P", "-m", __name__)
    child = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environment)
    try:
        printed, _ = await child.communicate(json.dumps([file, sources, kernel]).encode())
    except asyncio.CancelledError:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
        raise
    if child.returncode:
        return {"heading": "the compiler failed; the language server's log says how", "launches": []}
    return json.loads(printed)


def text_for_grid(explained: Mapping[str, Any], grid: Place) -> str:
    launches = explained["launches"]
    own = [text for place, text in launches if place and tuple(place[:2]) == grid[:2]]
    if launches and not own:
        own = ["No launch starts at this grid: it is fused into another, or never runs."]
        own += [text for _, text in launches]
    return "\n\n".join([explained["heading"], *own])


def _explain(file: str, sources: Mapping[str, str], kernel: str) -> dict[str, Any]:
    try:
        records = Records() if file.startswith("<") else records_beside(file)
        explanation = Kernels(CachedProgram(sources[file], file, sources), records)[kernel].explain()
    except Error as error:
        return {"heading": str(error), "launches": []}
    from tilec.explaining.text import sections_of

    heading, *sections = sections_of(explanation)
    places = [launch.place for launch in explanation.launches]
    return {"heading": heading, "launches": list(zip(places, sections))}


if __name__ == "__main__":
    print(json.dumps(_explain(*json.load(sys.stdin))))
