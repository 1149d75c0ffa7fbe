"""PTX to machine code, with NVIDIA's assembler."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tilec.errors import DeviceError

# From the first that reads our PTX, up to one whose binaries a driver for CUDA 13 would refuse.
_LEAST_VERSION, _TOO_NEW = (12, 8), (14, 0)
_REMEDY = "pip install 'nvidia-cuda-nvcc==13.0.*', or put CUDA 12.8 to 13 on the PATH; `ref` needs neither"


@dataclass(frozen=True)
class Assembled:
    cubin: bytes
    registers: dict[str, int]  # for each entry, a thread's
    spill_bytes: dict[str, int]  # for each entry, the stores'
    notes: tuple[str, ...]  # the C75xx lines: ptxas succeeded, but made asynchronous work wait


@functools.cache
def find_ptxas() -> str:
    """The wheel's ptxas comes first, since its version is the one that we test."""
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        if found := shutil.which("ptxas", path=str(wheel.locate_file("nvidia/cu13/bin"))):
            return found
    if not (found := shutil.which("ptxas")):
        raise DeviceError("NVIDIA's assembler, ptxas, is not installed", hint=_REMEDY)
    version = _version_of(found)
    if not _LEAST_VERSION <= tuple(map(int, re.findall(r"\d+", version))) < _TOO_NEW:
        raise DeviceError(f"the version of {found} is {version}, which tilec cannot use", hint=_REMEDY)
    return found


def ptxas_version() -> str:
    return _version_of(find_ptxas())


def _version_of(ptxas: str) -> str:
    found = re.search(r"V(\d[\d.]*)", _run(ptxas, "--version"))
    return found[1] if found else "unknown"


def assemble(ptx: str, target: str) -> Assembled:
    with tempfile.TemporaryDirectory(prefix="tilec-") as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        # Relative names keep the temporary folder out of messages and out of the binary.
        log = _run(
            find_ptxas(), "-v", f"-arch={target}", source.name, "-o", binary.name, folder=folder, ptx=ptx
        )
        cubin = binary.read_bytes()
    registers: dict[str, int] = {}
    spill_bytes: dict[str, int] = {}
    # An entry's name is the user's, so each pattern has a character that no name can have.
    _, *parts = re.split(r"Compiling entry function '(.+?)'", log)
    for name, report in zip(parts[::2], parts[1::2]):
        registers[name] = _count(r"Used (\d+) registers", report)
        spill_bytes[name] = _count(r"(\d+) bytes spill stores", report)
    notes = tuple(line.strip() for line in log.splitlines() if re.search(r"\(C75\d\d\)", line))
    return Assembled(cubin, registers, spill_bytes, notes)


def _count(pattern: str, report: str) -> int:
    found = re.search(pattern, report)
    return int(found[1]) if found else 0


def _run(ptxas: str, *arguments: str, folder: str | None = None, ptx: str = "") -> str:
    try:
        done = subprocess.run(
            [ptxas, *arguments], cwd=folder, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise DeviceError(f"cannot run {ptxas}: {error.strerror}") from None
    log = done.stdout + done.stderr
    if done.returncode != 0:
        raise DeviceError(f"ptxas failed with status {done.returncode}:\n{_with_quoted_lines(log, ptx)}")
    return log


def _with_quoted_lines(log: str, ptx: str, most: int = 10) -> str:
    """The first messages, each followed by the line of PTX that it blames, since the file is gone."""
    ptx_lines = ptx.splitlines()
    shown: list[str] = []
    for message in log.splitlines()[:most]:
        shown.append(message)
        if (found := re.search(r", line (\d+);", message)) and 0 < int(found[1]) <= len(ptx_lines):
            shown.append("    " + ptx_lines[int(found[1]) - 1].strip())
    return "\n".join(shown)
