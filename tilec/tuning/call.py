"""A call as tuning sees it: what its record is filed under, and what each setting makes of it."""

from __future__ import annotations

import hashlib
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from tilec.abi.plan import Compiled
from tilec.abi.signature import Constant, Declaration
from tilec.abi.variant import Variant
from tilec.api.classified import Classified
from tilec.api.compile_cache import Instance
from tilec.errors import ArgumentError, CompileError, TileWarning
from tilec.tuning.records import Entry, Records, Setting, key_of

_COMMENT = re.compile(r"""#[^\n"']*$|^\s*#.*""", re.MULTILINE)  # before a quote, a `#` may be in a string


@dataclass(frozen=True)
class TunableCall:
    declaration: Declaration
    classify: Callable[[Mapping[str, Constant]], Classified]  # with these constants added

    def key(self, gpu: str) -> Entry:
        call = self.classify({})
        constants = {**self.declaration.constants, **call.instance.constants}
        return key_of(self.declaration.name, gpu, constants, call.variant)

    def source_digest(self) -> str:
        """Of the kernel's file and its imports, wherever they lie, less comments and blank lines."""
        texts = self.classify({}).instance._program.sources.values()
        lines = (line.rstrip() for text in texts for line in _COMMENT.sub("", text).split("\n"))
        return hashlib.sha256("\n".join(filter(None, lines)).encode(errors="replace")).hexdigest()[:16]

    def open_tunables(self) -> dict[str, tuple[Constant, ...]]:
        """The `tune` constants that the call does not set, with their values."""
        instance = self.classify({}).instance
        tunables = instance.signature.tunables
        return {name: values for name, values in tunables.items() if name not in instance.constants}

    def with_portable_clusters(self) -> TunableCall:
        return replace(self, classify=lambda constants: self.classify(constants).with_portable_clusters())

    def under(self, setting: Setting) -> tuple[Instance, Variant]:
        tunables = self.open_tunables()
        for name, value in setting.constants:
            if repr(value) not in map(repr, tunables.get(name, ())):
                raise CompileError(f"`{name}` is no `tune` constant that may be {value!r}")
        call = self.classify(dict(setting.constants))
        return (
            (call.instance, replace(call.variant, choices=setting.choices))
            if setting.choices
            else call.picked()
        )

    def recorded_binary(self, records: Records, gpu: str) -> Compiled | None:
        """None if there is no record, or if it no longer suits the kernel."""
        setting = records.find(key := self.key(gpu))
        if setting is None or setting == Setting():
            return None
        try:
            # Tile sizes are the compiler's to choose, but a constant may now change the answer.
            if setting.constants and records.source_of(key) not in (None, self.source_digest()):
                raise CompileError("the source has changed since its `tune` constants were checked")
            instance, variant = self.under(setting)
            return instance.compiled(variant, None)
        except (CompileError, ArgumentError) as error:
            message = (
                f"the record of `{self.declaration.name}` in {records.path or 'memory'} is ignored: "
                f"{error.message}; tune the kernel again"
            )
            warnings.warn(message, TileWarning, stacklevel=2)
            return None
