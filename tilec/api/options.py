"""How a kernel is compiled and run, as opposed to what it is called with."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilec.abi.signature import Declaration
from tilec.errors import ArgumentError
from tilec.hardware.targets import target_named

if TYPE_CHECKING:
    from tilec.passes.pipeline import Pipeline

BACKENDS = ("gpu", "sim", "ref")


@dataclass(frozen=True)
class Options:
    """What `Kernel.using` sets. Public."""

    backend: str | None = None  # by default `gpu` for arrays on a GPU, else `ref`
    target: str | None = None  # by default the GPU's own, else sm_90a
    pipeline: Pipeline | None = None
    check: bool = False  # whether `assert` counts in compiled code
    seed: int = 0  # sim: the order in which warps run
    step_budget: int | None = None  # sim: stops an endless loop
    progress: Callable[[str, int, int], None] | None = None  # sim: a launch's name, blocks done, all blocks
    tile_size: Any = None  # ref: the sizes of the `tiles` that state none
    tuning: bool | str | os.PathLike[str] = True  # the records: beside the source, none, or in this file
    stream: int | None = None  # gpu: a CUstream, for arrays whose library has no current one that we know
    unordered: bool = False  # whether the gradients of calls may use atomics, where those are faster

    def __post_init__(self) -> None:
        if not isinstance(self.unordered, bool):
            raise ArgumentError(f"`unordered` must be True or False, not {self.unordered!r}")
        if not isinstance(self.tuning, bool | str | os.PathLike) or self.tuning == "":
            raise ArgumentError(f"`tuning` must be a path, True or False, not {self.tuning!r}")
        if self.backend not in (None, *BACKENDS):
            raise ArgumentError(
                f"there is no backend {self.backend!r}", hint=f"the backends are {', '.join(BACKENDS)}"
            )
        if self.stream is not None and (type(self.stream) is not int or not 0 <= self.stream < 1 << 64):
            raise ArgumentError(
                f"`stream` must be a CUDA stream's handle, as an integer, not {self.stream!r}"
            )
        if self.target is not None:
            target_named(str(self.target))
        if self.pipeline is not None and not _is_pipeline(self.pipeline):
            raise ArgumentError(f"`pipeline` must be a tilec.Pipeline, not {type(self.pipeline).__name__}")


def _is_pipeline(value: object) -> bool:
    from tilec.passes.pipeline import Pipeline

    return isinstance(value, Pipeline)


def _is_target(value: object) -> bool:
    return isinstance(value, str) and value.startswith("sm_")


def split_options(
    declaration: Declaration, keywords: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, object]]:
    """`target` and `pipeline`, and the kernel's arguments. Where it has such a name too, the value tells."""
    own = {*declaration.constants, *declaration.tunables}
    for parameter in declaration.parameters:
        own.update([parameter.name], *(size.symbols for size in parameter.shape or () if size is not None))
    options, arguments = {}, dict(keywords)
    for name, is_option in (("target", _is_target), ("pipeline", _is_pipeline)):
        if (value := arguments.pop(name, None)) is not None:
            (arguments if name in own and not is_option(value) else options)[name] = value
    return options, arguments
