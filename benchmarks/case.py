"""One row of the table: an example kernel, its inputs, its right answer and what it is timed against."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

import tilec

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
Function = Callable[..., Any]  # takes a case's arguments, and returns what its kernel does
TRITON, TORCH_COMPILE = "Triton", "torch.compile"


@dataclass(frozen=True)
class Data:
    """Makes a row's inputs. The tests shrink them, to check the rows themselves on a CPU."""

    device: str = "cuda"
    longest: int | None = None
    blank: bool = False  # memory that is never touched costs nothing, and is enough to compile for

    def length(self, length: int) -> int:
        return min(length, self.longest or length)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        make = torch.empty if self.blank else torch.randn
        return make([self.length(length) for length in shape], dtype=dtype, device=self.device)

    def bytes(self, *shape: int) -> torch.Tensor:
        blank = dataclasses.replace(self, blank=True).normal(*shape, dtype=torch.uint8)
        return blank if self.blank else blank.random_()

    def integers(self, values: torch.Tensor | Sequence[int]) -> torch.Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32)


@dataclass(frozen=True)
class Case:
    kernel: tilec.Kernel
    arguments: tuple[Any, ...]
    expected: Function
    work: float  # of one call, in the unit's numerator
    unit: str = "TFLOP/s"
    peer_name: str = "a copy"
    peer: Function | None = None  # None for a copy's bandwidth
    keywords: Mapping[str, Any] = field(default_factory=dict)
    # The further columns. Each makes its settings only when asked, and is shown at the best of them.
    others: Mapping[str, Callable[[], Sequence[Function]]] = field(default_factory=dict)
    fill: Callable[[], object] = lambda: None  # computes the inputs that follow from the others
    cold: bool = False  # whether the inputs must come from memory, not from L2
    graphs: bool = True  # False for a long call whose peer may refuse to be captured
    compiled: Function | None = None  # where there is time, the peer is this under `torch.compile`
    updated: tuple[int, ...] = ()  # the arguments that it changes, which follow its results in an answer
    tolerance: float | None = None  # of a whole result's relative error, in place of each element's own

    def ours(self, *arguments: Any) -> Any:
        return self.kernel(*arguments, **self.keywords)

    def answer(self) -> Any:
        """The arguments stay as they are."""
        arguments = [x.clone() if i in self.updated else x for i, x in enumerate(self.arguments)]
        results = self.ours(*arguments)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        first, *others = (*results, *(arguments[i] for i in self.updated))
        return (first, *others) if others else first


Rows = dict[str, Callable[[Data], Case]]


def rows_of(prefix: str, *cases: Callable[[Data], Case]) -> Rows:
    return {f"{prefix}-{case.__name__.replace('_', '-')}": case for case in cases}


def streaming(
    kernel: tilec.Kernel, arguments: Sequence[Any], expected: Function, written: int, **more: Any
) -> Case:
    """Its work is the bytes that must move: each argument once, and so many more."""
    read = sum(argument.nbytes for argument in arguments if isinstance(argument, torch.Tensor))
    return Case(kernel, tuple(arguments), expected, (read + written) / 1e9, "GB/s", **more)


@functools.cache
def example(name: str, file: str | None = None) -> tilec.Kernel:
    """Without tuning records, since the table is of the compiler's own choices."""
    return tilec.load(EXAMPLES / f"{file or name}.tile")[name].using(tuning=False)


def triton_kernels() -> ModuleType:
    """Imported late, because most rows do without Triton."""
    from benchmarks import triton_kernels

    return triton_kernels


def torch_compiled(function: Function) -> Callable[[], list[Function]]:
    def settings() -> list[Function]:
        torch.compiler.reset()  # after a few shapes of one function it would stop compiling
        return [torch.compile(function, dynamic=False)]

    return settings


def wrong_elements(answer: Any, expected: Any, tolerance: float | None = None) -> str | None:
    """As `tilec.comparing` judges, but on the device: the host would take minutes for these sizes."""
    if isinstance(expected, tuple):
        problems = [wrong_elements(*pair, tolerance) for pair in zip(answer, expected, strict=True)]
        return next((f"output {i}: {problem}" for i, problem in enumerate(problems) if problem), None)
    wide = torch.float32 if answer.is_floating_point() else torch.int64
    got, expected = answer.to(wide), expected.to(wide)
    if got.shape != expected.shape:
        return f"the shape is {list(got.shape)}, not {list(expected.shape)}"
    if tolerance:
        error = float((got - expected).float().norm() / expected.float().norm())
        return None if error <= tolerance else f"the relative error is {error:.3g}"
    if tolerance == 0 or not answer.is_floating_point():
        wrong = got != expected
    else:
        rows = expected.square().mean(dim=-1, keepdim=True)
        typical = torch.maximum(rows, rows.mean()).sqrt()
        noise = torch.finfo(answer.dtype).eps * (512 if answer.dtype == torch.float32 else 4)
        wrong = ~((got - expected).abs() <= noise * (expected.abs() + typical))  # NaN is wrong too
    if not wrong.any():
        return None
    first = tuple(int(i) for i in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; the first, at {list(first)}, "
        f"is {float(got[first]):.6g} for {float(expected[first]):.6g}"
    )
