"""The file of tuning records. Its format is public, and stated in docs/tuning.md."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilec.abi.signature import Constant
from tilec.abi.variant import Choices, SizeClass, TensorClass, Variant
from tilec.errors import Error, Place, TileWarning
from tilec.system.files import replace_file, text_of

FORMAT, VERSION = "tilec tuning", 1
SUFFIX = ".tuning.json"
_KEY_FIELDS = {"kernel": str, "gpu": str, "constants": dict, "variant": dict}
_SIZE_RANGE = re.compile(r"(-?\d{1,20}) to (-?\d{1,20})(.*)")
_SIZE_CLASS = re.compile(r"(-?\d{1,20}) to (-?\d{1,20})(?:, a multiple of (2|4|8|16))?")
_TENSOR_CLASS = re.compile(r"(?:strided|axis ([0-7]) contiguous), aligned to (1|2|4|8|16)(, TMA)?")

Entry = dict[str, Any]  # a record as JSON has it


@dataclass(frozen=True)
class Setting:
    """What tuning chooses. The empty one is the untuned kernel."""

    constants: tuple[tuple[str, Constant], ...] = ()  # `tune` constants, by name
    choices: Choices = ()

    def __str__(self) -> str:
        parts = [f"{name}={value}" for name, value in self.constants]
        for stage, choice in self.choices:
            parts.append(f"stage {stage}: " + " ".join(f"{name}={value}" for name, value in choice))
        return "; ".join(parts) or "untuned"


def key_of(kernel: str, gpu: str, constants: Mapping[str, Constant], variant: Variant) -> Entry:
    described = {
        "target": variant.target,
        "tensors": {name: _tensor_text(tensor) for name, tensor in variant.tensors},
        "sizes": {name: _size_text(size) for name, size in variant.sizes},
    }
    return {"kernel": kernel, "gpu": gpu, "constants": dict(constants), "variant": described}


def _tensor_text(tensor: TensorClass) -> str:
    order = "strided" if tensor.unit_axis is None else f"axis {tensor.unit_axis} contiguous"
    return f"{order}, aligned to {tensor.alignment}" + ", TMA" * tensor.mappable


def _size_text(size: SizeClass) -> str:
    return f"{size.low} to {size.high}" + f", a multiple of {size.divisor}" * (size.divisor > 1)


def variant_in(entry: Entry, like: Variant) -> Variant | None:
    """The inverse of `key_of`. None unless its target, tensors and sizes are a row-major `like`'s."""
    described, tensors, sizes = entry["variant"], [], []
    try:
        for name, row_major in like.tensors:
            axis, alignment, tma = _fields(_TENSOR_CLASS, described["tensors"][name])
            is_beyond = axis and (row_major.unit_axis is None or int(axis) > row_major.unit_axis)
            if is_beyond or (tma and (not axis or alignment != "16")):
                return None
            tensors.append((name, TensorClass(int(axis) if axis else None, int(alignment), bool(tma))))
        for name, _ in like.sizes:
            low, high, divisor = _fields(_SIZE_CLASS, described["sizes"][name])
            sizes.append((name, SizeClass(int(low), int(high), int(divisor or 1))))
    except (LookupError, TypeError, ValueError):
        return None
    if not all(-(1 << 63) <= x.low <= x.high < 1 << 64 and x.low < 1 << 63 for _, x in sizes):
        return None
    variant = Variant(like.target, tuple(tensors), tuple(sizes))
    return variant if key_of("", "", {}, variant)["variant"] == described else None


def _fields(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if not (match := pattern.fullmatch(text)):
        raise ValueError(text)
    return match.groups("")


def _key_text(entry: Entry) -> str:
    return json.dumps([entry[name] for name in _KEY_FIELDS], sort_keys=True)  # tells 1 from 1.0 and true


def _covers(entry: Entry, key: Entry) -> bool:
    """Whether they differ only in that the entry's sizes have wider ranges.

    So a user can widen a record, and a release with finer classes of sizes still finds the old ones.
    """
    wide, narrow = entry["variant"].get("sizes"), key["variant"].get("sizes")
    if not isinstance(wide, dict) or not isinstance(narrow, dict) or wide.keys() != narrow.keys():
        return False
    for name in narrow:
        outer, inner = (_SIZE_RANGE.fullmatch(str(sizes[name])) for sizes in (wide, narrow))
        if not (outer and inner and outer[3] == inner[3]):
            return False
        if not int(outer[1]) <= int(inner[1]) <= int(inner[2]) <= int(outer[2]):
            return False
    return _key_text(entry | {"variant": entry["variant"] | {"sizes": narrow}}) == _key_text(key)


def _setting_of(entry: Entry) -> Setting:
    """Raises ValueError if the entry is not of the format. Whether it suits its kernel shows later."""
    for name, kind in (_KEY_FIELDS | {"tune": dict, "stages": dict}).items():
        if not isinstance(entry, dict) or not isinstance(entry.get(name), kind):
            raise ValueError(f'a record needs "{name}", as {"a string" if kind is str else "an object"}')
    if not all(isinstance(value, Constant) for value in entry["tune"].values()):
        raise ValueError('"tune" may hold only numbers, truth values and strings')
    choices = []
    for stage, choice in entry["stages"].items():
        if not (stage.isdecimal() and isinstance(choice, dict) and {*map(type, choice.values())} == {int}):
            raise ValueError('"stages" must give each stage\'s number an object of integers')
        choices.append((int(stage), tuple(sorted(choice.items()))))
    return Setting(tuple(sorted(entry["tune"].items())), tuple(sorted(choices)))


class Records:
    """Those of one file; with no path, records that last as long as this object."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # kernels, whose calls a new record changes
        self._entries: dict[str, Entry] = {}
        self._read_from: bytes | None = None
        self._lock = threading.RLock()

    def exist(self) -> bool:
        """For a call, which a damaged file must not stop."""
        try:
            return bool(self.entries())
        except Error as error:
            warnings.warn(f"{error.place}: {error.message}; the file is ignored", TileWarning, stacklevel=2)
            return False

    def find(self, key: Entry) -> Setting | None:
        """The record of this key, or else the first that covers it."""
        entry = self._entry(key)
        return None if entry is None else _setting_of(entry)

    def source_of(self, key: Entry) -> str | None:
        """The digest of the source on which that record's `tune` constants were checked, if it has one."""
        return (self._entry(key) or {}).get("source")

    def _entry(self, key: Entry) -> Entry | None:
        entries = self._entries
        return entries.get(_key_text(key)) or next((e for e in entries.values() if _covers(e, key)), None)

    def entries(self) -> dict[str, Entry]:
        """As they are now: another process may have tuned."""
        with self._lock:
            if self.path is not None:
                contents = self._read(self.path)
                if contents != self._read_from:
                    self._entries = {} if contents is None else _parse(contents, str(self.path))
                    self._read_from = contents
            return self._entries

    @staticmethod
    def _read(path: Path) -> bytes | None:
        try:
            return path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise Error(f"cannot read the tuning records: {error.strerror}", Place(str(path), 1)) from None

    def check_writable(self) -> None:
        """Before a search, whose result would otherwise be lost."""
        self.entries()
        if self.path is not None and not os.access(self.path.parent, os.W_OK | os.X_OK):
            raise Error(f"cannot write {self.path}", hint="name another file with `using(tuning=PATH)`")

    def save(self, key: Entry, setting: Setting, measured: Entry, source: str | None = None) -> None:
        """Replaces the record of that key, and keeps all others."""
        stages = {str(stage): dict(choice) for stage, choice in setting.choices}
        chosen = {"tune": dict(setting.constants), "stages": stages}
        checked_on = {"source": source} if source and setting.constants else {}
        new = {_key_text(key): key | chosen | checked_on | {"measured": measured}}
        with self._lock:
            if self.path is None:
                self._entries = self._entries | new
                return
            try:
                with _locked(self.path.parent):
                    replace_file(self.path, _serialized(self.entries() | new))
            except OSError as error:
                raise Error(f"cannot write {self.path}: {error.strerror}") from None


@functools.cache
def _records_in(path: Path) -> Records:
    return Records(path)


def records_in(path: str | os.PathLike[str]) -> Records:
    """One object for each file, so that every kernel that uses it hears of a change."""
    return _records_in(Path(os.path.realpath(path)))


def path_beside(source: str) -> str:
    return source.removesuffix(".tile") + SUFFIX


def records_beside(source: str) -> Records:
    return records_in(path_beside(source))


def _parse(contents: bytes, file: str) -> dict[str, Entry]:
    line, hint = 1, "repair the file, or delete it and tune again"
    try:
        document = json.loads(text_of(contents))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f'"format" is not "{FORMAT}"')
        if document.get("version") != VERSION:
            hint = "a newer tilec may read it"
            raise ValueError(
                f"they are of version {document.get('version')}, and tilec reads version {VERSION}"
            )
        if not isinstance(document.get("records"), list):
            raise ValueError('"records" is not a list')
        for entry in document["records"]:
            _setting_of(entry)
        return {_key_text(entry): entry for entry in document["records"]}
    except json.JSONDecodeError as error:
        line, problem = error.lineno, error.msg
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise Error(f"cannot read the tuning records: {problem}", Place(file, line), hint)


def _serialized(entries: Mapping[str, Entry]) -> bytes:
    """Sorted, with a line for each field, so that tuning again makes a small difference to commit."""
    records = []
    for key in sorted(entries):
        fields = (f"      {json.dumps(k)}: {json.dumps(v, sort_keys=True)}" for k, v in entries[key].items())
        records.append("    {\n" + ",\n".join(fields) + "\n    }")
    heading = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "records": [\n'
    return (heading + ",\n".join(records) + "\n  ]\n}\n").encode()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two processes that save at once must both be kept. Locking the folder leaves no file behind."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems lock nothing
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
