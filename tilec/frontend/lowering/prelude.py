"""Calls into prelude.tile."""

from __future__ import annotations

import functools
from importlib import resources

from tilec.frontend.files import File, Loader
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.values import Value


@functools.cache
def prelude_file() -> File:
    text = resources.files("tilec.frontend").joinpath("prelude.tile").read_text(encoding="utf-8")
    return Loader().load("<prelude>", text)


def call_prelude(emit: Emitter, name: str, *arguments: Value) -> Value:
    outer, emit.in_prelude = emit.in_prelude, True
    try:
        return emit.inline(prelude_file().names[name], arguments, {})
    finally:
        emit.in_prelude = outer
