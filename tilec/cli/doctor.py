"""`tilec doctor`."""

from __future__ import annotations

import importlib.metadata
import platform
import sys

import click

import tilec
from tilec.cache import store
from tilec.codegen import ptxas
from tilec.hardware.targets import TARGETS
from tilec.runtime import driver

_PACKAGES = ("xdsl", "numpy", "ml_dtypes", "cuda-bindings", "torch")


@click.command("doctor")
def doctor_command() -> None:
    """Say what is there and what is missing. Fails only if nothing can be compiled."""
    _report("tilec", f"{tilec.__version__}, on Python {platform.python_version()}")
    _report("packages", ", ".join(f"{name} {_version_of(name)}" for name in _PACKAGES))
    can_compile = _report_assembler()
    _report_gpus()
    _report_cache()
    if not can_compile:
        _report("backends", "ref")
        sys.exit(1)
    _report("backends", "sim, ref" if driver.why_no_gpu() else "gpu, sim, ref")
    _report("target", f"{driver.default_target()} by default")
    for name in (target.name for target in TARGETS.values() if not target.has_run):
        _report("", f"{name} is assembled and simulated, but has not run on hardware")


def _report(subject: str, text: str) -> None:
    click.echo(f"{subject:<11}{text}")


def _report_missing(subject: str, error: tilec.Error) -> None:
    _report(subject, f"missing: {error.message}")
    if error.hint:
        _report("", f"hint: {error.hint}")


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _report_assembler() -> bool:
    try:
        _report("assembler", f"ptxas {ptxas.ptxas_version()}, at {ptxas.find_ptxas()}")
    except tilec.DeviceError as error:
        _report_missing("assembler", error)
        return False
    return True


def _report_cache() -> None:
    folder, limit = store.folder(), store.limit()
    if folder is None:
        _report(
            "cache", "off: " + ("no home folder; set TILEC_CACHE_DIR" if limit else "TILEC_CACHE_BYTES is 0")
        )
        return
    files = store.files_in(folder)
    used = sum(file.bytes for file in files)
    state = "" if store.is_writable(folder) else "; not writable, so nothing new is kept"
    _report("cache", f"{folder}: {len(files)} entries, {used / 2**20:.1f} of {limit / 2**20:.1f} MiB{state}")


def _report_gpus() -> None:
    try:
        major, minor = driver.driver_version()
        count = driver.device_count()
    except tilec.DeviceError as error:
        _report_missing("driver", error)
        return
    _report("driver", f"supports CUDA {major}.{minor}")
    for ordinal in range(count):
        try:
            device = driver.device(ordinal)
            device.check_usable()
        except tilec.DeviceError as error:
            _report(f"GPU {ordinal}", f"unusable: {error.message}")
        else:
            _report(f"GPU {ordinal}", f"{device}, {device.multiprocessors} multiprocessors, {device.target}")
            _report_targets(device)


def _report_targets(device: driver.Device) -> None:
    _report("", f"can run {', '.join(target.name for target in device.targets)}")
    if not device.loads_cubins:
        _report("", "this driver assembles each kernel's PTX itself, so a first call takes longer")
    for name in (target.name for target in device.targets if not target.has_run):
        _report("", f"the default is the portable {device.target}; `--target {name}` opts in to {name}")
