"""An explanation, and the forms that it can take."""

from __future__ import annotations

import dataclasses
import html
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilec.abi.signature import Constant
from tilec.errors import Place
from tilec.explaining.facts import Card, Launch
from tilec.explaining.listings import Line

JSON_VERSION = 1


@dataclass(frozen=True)
class Code:
    sources: Mapping[str, str]  # by the names in places
    ptx: Sequence[Line]
    print_ir: Callable[[], list[tuple[str, Sequence[Line]]]]  # before the first pass, and after each


@dataclass(frozen=True)
class Explanation:
    """What the compiler made of one call. Public, but for `code`; `str` gives the text of `tilec explain`."""

    kernel: str
    doc: str
    place: Place
    target: str
    card: Card
    values: Mapping[str, Constant]  # compile-time parameters, scalars and sizes
    assumed: tuple[str, ...]  # those of them that nobody gave
    is_tuned: bool
    attempts: int  # more than 1 if a configuration overflowed shared memory or spilled
    retries: tuple[str, ...]  # the cause and the remedy of each that led to this binary
    stages: int  # in the source, before fusion
    kept_on_chip: tuple[str, ...]  # the temps that fusion removed
    assembler_notes: tuple[str, ...]
    launches: tuple[Launch, ...]
    code: Code = field(repr=False, compare=False)

    @property
    def ptx(self) -> str:
        return "".join(f"{text}\n" for text, _ in self.code.ptx)

    def __str__(self) -> str:
        from tilec.explaining.text import text_of

        return text_of(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython looks for this and the next."""
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def to_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, **plain(self)}, indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page, which needs no other file and no network."""
        from tilec.explaining.page import page_of

        return page_of(self)


def plain(value: Any) -> Any:
    """As JSON has it, in which a number is finite."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare}
    if isinstance(value, Place):
        return value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
