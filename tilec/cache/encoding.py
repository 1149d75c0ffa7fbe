"""Plain data to JSON and back. Unlike a pickle, an entry can name no class but our records, and runs no code.

None, truth values, integers and strings are themselves. All else is a list of a tag and its parts:
`["tuple", 1, 2]`, `["tilec.abi.plan.Address", "x"]`. Records go by the fields that they compare.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import struct
from collections.abc import Callable, Mapping
from typing import Any

from tilec import dtypes, errors
from tilec.abi import menu, plan, signature, sizes, variant

_RECORDS: dict[str, type] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for module in (menu, plan, signature, sizes, variant)
    for kind in vars(module).values()
    if isinstance(kind, type) and (dataclasses.is_dataclass(kind) or kind is errors.Place)
    if kind is not dtypes.DType
}
_TAGS = {kind: tag for tag, kind in _RECORDS.items()}
_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: frozenset(items),
    "dict": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "bytes": base64.b64decode,
    "float": lambda bits: struct.unpack(">d", bytes.fromhex(bits))[0],
    "dtype": dtypes.BY_NAME.__getitem__,
    **_RECORDS,
}


def encode(value: object) -> bytes:
    """Raises ValueError for what is not plain data."""
    try:
        return json.dumps(_tree_of(value), separators=(",", ":")).encode()
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def decode(data: bytes) -> Any:
    """Raises ValueError for what `encode` did not write."""
    try:
        return _value_of(json.loads(data))
    except (LookupError, TypeError, RecursionError, struct.error) as error:
        raise ValueError(f"not an encoded value: {error!r}") from None


def _tree_of(value: Any) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return ["float", struct.pack(">d", value).hex()]  # JSON's numbers have no NaN or infinity
        case bytes():
            return ["bytes", base64.b64encode(value).decode()]
        case dtypes.DType():
            return ["dtype", value.name]
        case _ if type(value) in _TAGS:
            if not isinstance(value, tuple):
                fields = (
                    getattr(value, f.name) if f.compare else f.default for f in dataclasses.fields(value)
                )
                return [_TAGS[type(value)], *map(_tree_of, fields)]
            return [_TAGS[type(value)], *map(_tree_of, value)]
        case Mapping():
            return ["dict", *(_tree_of(part) for item in value.items() for part in item)]
        case frozenset():
            return ["set", *sorted(map(_tree_of, value), key=repr)]
        case _ if type(value) in (tuple, list):
            return [type(value).__name__, *map(_tree_of, value)]
    raise ValueError(f"a {type(value).__name__} is not plain data")


def _value_of(tree: Any) -> Any:
    return _MAKERS[tree[0]](*map(_value_of, tree[1:])) if isinstance(tree, list) else tree
