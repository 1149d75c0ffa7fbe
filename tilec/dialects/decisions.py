"""The attributes in which the compiler keeps what it knows of a call, and what it has decided."""

from __future__ import annotations

import dataclasses
import json
import typing
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeVar

from xdsl.dialects import func, scf
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from tilec.abi.variant import Choices, Variant
from tilec.dialects.kinds import Obstacle, Overlap, Unsplit

T = TypeVar("T")


class RecordAttr(Data[T]):
    """A frozen dataclass, written `<field = value, …>`. Fields at their defaults are left out."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        (record,) = typing.get_args(cls.__orig_bases__[0])  # type: ignore[attr-defined]
        return _parse(parser, record)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(_text(self.data))


def _text(value: Any) -> str:
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return f"<{', '.join(f'{field.name} = {_text(x)}' for field, x in fields if x != field.default)}>"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _parse(parser: AttrParser, kind: Any) -> Any:
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        kinds = typing.get_type_hints(kind)

        def field() -> tuple[str, Any]:
            name = parser.parse_keyword_in(kinds)
            parser.parse_punctuation("=")
            return name, _parse(parser, kinds[name])

        try:
            return kind(**dict(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, field)))
        except (TypeError, ValueError) as error:
            parser.raise_error(str(error))
    if typing.get_origin(kind) is tuple:
        items = list(typing.get_args(kind))

        def item() -> Any:
            return _parse(parser, items[0] if ... in items or len(items) == 1 else items.pop(0))

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, item))
    if kind is str or (isinstance(kind, type) and issubclass(kind, StrEnum)):
        return kind(parser.parse_str_literal())
    return parser.parse_boolean() if kind is bool else parser.parse_integer(allow_boolean=False)


@irdl_attr_definition
class VariantAttr(RecordAttr[Variant]):
    """A kernel's `variant`, until `specialize` has written it into the types and the assumptions."""

    name = "tile.variant"


class Cause(StrEnum):
    """Why a stage is compiled again."""

    OVERFLOW = "overflow"  # of shared memory
    RARE_BRANCH = "rare branch"  # a spill, where a branch of `fold-exponents` holds registers
    PRODUCER = "producer"  # a spill so small that the producer's spare registers cover it
    EPILOGUE = "epilogue"  # a small spill, where ptxas may have hoisted an epilogue above its first store
    TILES = "tiles"  # any other spill


@dataclass(frozen=True)
class Retry:
    stage: int
    cause: Cause
    bytes: int  # that were spilled, or needed


@dataclass(frozen=True)
class Search:
    """What steers the choice of each stage's configuration. Stages go by their numbers."""

    tuned: Choices = ()  # in place of the compiler's own
    picked: Choices = ()  # by the call's sizes
    retries: tuple[Retry, ...] = ()
    portable_clusters: bool = False  # none has more than 8 blocks

    def has_retried(self, stage: int, cause: Cause) -> bool:
        return any((retry.stage, retry.cause) == (stage, cause) for retry in self.retries)


@irdl_attr_definition
class SearchAttr(RecordAttr[Search]):
    """A kernel's `search`: its tuned and picked choices, and its retries after an overflow or a spill."""

    name = "tile.search"


@dataclass(frozen=True)
class Hints:
    """The choices that a program pins; 0 leaves one to the compiler."""

    warps: int = 0  # of a block, that share a tile
    slots: int = 0  # of each ring that a main loop's loads fill
    cluster: int = 0  # blocks

    def __bool__(self) -> bool:
        return self != Hints()

    def __str__(self) -> str:
        return ", ".join(f"{name} = {count}" for name, count in vars(self).items() if count)

    @property
    def problem(self) -> str | None:
        """Why no stage could meet them."""
        if self.warps not in (0, 1, 2, 4, 8, 16, 32):
            return f"`warps` must be a power of 2, up to 32, not {self.warps}"
        wrong = (name for name in ("slots", "cluster") if not 0 <= getattr(self, name) <= 16)
        return next((f"`{name}` must be from 1 to 16, not {getattr(self, name)}" for name in wrong), None)


@irdl_attr_definition
class HintsAttr(RecordAttr[Hints]):
    """A stage's `hints`: the choices that its `hint` statements pin."""

    name = "tile.hints"


@dataclass(frozen=True)
class Schedule:
    overlap: Overlap
    multistage: bool = False  # whether the consumers start their own `cp.async` some trips ahead
    ping_pong: bool = False  # whether two consumer warpgroups take turns at the tensor cores
    obstacle: Obstacle = Obstacle.NONE  # of a serial one


@irdl_attr_definition
class ScheduleAttr(RecordAttr[Schedule]):
    """The `schedule` that `pipeline-loops` gave a loop of MMAs."""

    name = "tile.schedule"


@dataclass(frozen=True)
class Issue:
    order: int
    lag: int = 0  # trip `i` runs it for iteration `i - lag`
    in_turn: bool = False  # of ping-pong


@irdl_attr_definition
class IssueAttr(RecordAttr[Issue]):
    """An operation's `issue`: its place in its loop's schedule, until the loop is expanded."""

    name = "tile.issue"


@dataclass(frozen=True)
class Split:
    does: str  # "parts", "total", "spread" for loops that only store, or "whole"
    shares: int = 1
    why: Unsplit = Unsplit.NONE  # of a whole one


@irdl_attr_definition
class SplitAttr(RecordAttr[Split]):
    """A stage's `split`: what `split-reductions` made of its long loops."""

    name = "tile.split"


def variant_of(kernel: func.FuncOp) -> Variant | None:
    return found.data if isinstance(found := kernel.attributes.get("variant"), VariantAttr) else None


def search_of(kernel: func.FuncOp) -> Search:
    return found.data if isinstance(found := kernel.attributes.get("search"), SearchAttr) else Search()


def schedule_of(loop: scf.ForOp) -> Schedule | None:
    return found.data if isinstance(found := loop.attributes.get("schedule"), ScheduleAttr) else None
