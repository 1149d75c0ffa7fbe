"""A sweep's jobs, and the binaries that they need. Nothing here needs PyTorch or a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tilec
from benchmarks.ahead import describe
from benchmarks.checkouts import ROOT, compile_with
from tilec.abi.plan import Compiled
from tilec.abi.variant import NARROW_LIMIT, SizeClass, Variant
from tilec.api.compile_cache import Instance
from tilec.cost import tunables
from tilec.runtime.binding.arguments import Binding, bind, given_values, integers_in, row_major, tensors_of
from tilec.runtime.binding.constants import choose_constants, describe_tensors
from tilec.runtime.binding.examples import with_example

Choice = Mapping[int, Mapping[str, int]] | None  # a table for each stage; None is the compiler's own
_PEERS = (None, "cublas", "copy", "cudnn")
# The examples whose peer computes the same function, and so gives the right answer.
_SAME_AS_PEER = {("matmul.tile", "cublas"), ("batched_matmul.tile", "cublas"), ("attention.tile", "cudnn")}


@functools.cache
def _kernel(file: str | None, source: str | None, name: str, target: str) -> tilec.Kernel:
    library = tilec.load(ROOT / file) if file else tilec.loads(source or "")
    return library[name].using(tuning=False, target=target)


@dataclass(frozen=True)
class Job:
    """One call of a kernel, and the configurations to time it in."""

    target: str
    kernel: str
    file: str | None = None  # from the checkout's root
    source: str | None = None  # in place of a file
    sizes: Mapping[str, Any] = field(default_factory=dict)  # and scalars
    constants: Mapping[str, Any] = field(default_factory=dict)
    transposed: Iterable[str] = ()  # the tensors whose last two axes are stored the other way round
    choices: Iterable[Choice] = (None,)
    peer: str | None = None
    any_size: bool = False  # each forced choice is compiled once, for all sizes but a tile's whole axes
    tunables: Mapping[str, Any] = field(default_factory=dict)  # in place of those in cost/tunables.py
    tree: str | None = None  # another checkout to compile with, in its own configuration
    name: str | None = None  # only for the reader of the results

    @property
    def peer_answers(self) -> bool:
        return (Path(self.file or "").name, self.peer) in _SAME_AS_PEER

    @property
    def loaded(self) -> tilec.Kernel:
        return _kernel(self.file, self.source, self.kernel, self.target)

    def arguments(self) -> dict[str, Any]:
        """With tensors that are never touched, and so cost nothing."""
        declaration, numbers = self.loaded.declaration, {**self.constants, **self.sizes}
        signature = self.loaded.kernel_cache.instance(choose_constants(declaration, numbers, {})).signature
        numbers |= with_example(signature, given_values(declaration, signature, numbers), {})[0]
        if unknown := set(self.transposed) - {tensor.name for tensor in tensors_of(signature)}:
            raise ValueError(f"`{self.kernel}` has no tensor `{min(unknown)}`")
        for tensor in tensors_of(signature):
            shape, dtype = row_major(tensor, integers_in(numbers)).shape, tensor.dtype.numpy
            if tensor.name in self.transposed:
                numbers[tensor.name] = np.empty((*shape[:-2], shape[-1], shape[-2]), dtype).swapaxes(-1, -2)
            else:
                numbers[tensor.name] = np.empty(shape, dtype)
        return numbers

    def binding(self) -> Binding:
        declaration, named = self.loaded.declaration, self.arguments()
        signature = self.loaded.classify((), named).instance.signature
        return bind(declaration, signature, named, describe_tensors(declaration, named))

    def variant(self, instance: Instance, usual: Variant, choice: Mapping[int, Mapping[str, int]]) -> Variant:
        """Of a forced choice."""
        axes = {name: known.unit_axis for name, known in usual.tensors}
        rows = (x.shape[axis] for x in tensors_of(instance.signature) if (axis := axes[x.name]) is not None)
        in_rows = {name for length in rows for name in length.symbols}  # only their divisors shape the code
        sizes = tuple(
            (name, SizeClass(1, NARROW_LIMIT, math.gcd(known.divisor, 8) if name in in_rows else 1))
            if self.any_size and name not in instance.signature.extent_symbols
            else (name, known)
            for name, known in usual.sizes
        )
        choices = tuple((stage, tuple(table.items())) for stage, table in choice.items())
        return dataclasses.replace(usual, sizes=sizes, choices=choices)

    def compile(self, choice: Choice) -> Compiled:
        if self.tree:
            return compile_with(ROOT / self.tree, self.loaded, (), self.arguments())
        from tilec.compiler import compile_kernel  # before the patch, and past the disk cache

        with mock.patch.multiple(tunables, **self.tunables) if self.tunables else contextlib.nullcontext():
            call = self.loaded.classify((), self.arguments())
            variant = (
                call.picked()[1] if choice is None else self.variant(call.instance, call.variant, choice)
            )
            return compile_kernel(call.instance.module, variant)


@dataclass(frozen=True)
class Trial:
    number: int
    job_number: int
    job: Job
    choice: Choice
    binary: int  # its place among the plan's `compiles`

    def line(self) -> dict[str, Any]:
        """What names it in the results."""
        fields = (
            "name",
            "file",
            "kernel",
            "target",
            "sizes",
            "constants",
            "transposed",
            "tunables",
            "tree",
            "any_size",
            "peer",
        )
        named = {name: value for name in fields if (value := getattr(self.job, name))}
        return {"job": self.job_number, **named, "choice": self.choice}


class Plan:
    """Unless its peer gives the answer, a job starts with this checkout's own configuration, which does."""

    def __init__(self, jobs: Iterable[Mapping[str, Any]], target: str) -> None:
        self.trials: list[Trial] = []
        self.by_job: list[list[Trial]] = []
        self.compiles: list[Callable[[], Compiled]] = []
        self.refused: list[dict[str, Any]] = []
        self._binaries: dict[object, int] = {}
        for number, fields in enumerate(jobs):
            try:
                self.by_job.append(self._trials(number, Job(**{"target": target, **fields})))
            except Exception as error:
                self.refused.append(
                    {"job": number, "kernel": fields.get("kernel"), "problem": describe(error)}
                )

    def _trials(self, number: int, job: Job) -> list[Trial]:
        if job.peer not in _PEERS:
            raise ValueError(f"there is no peer {job.peer!r}")
        if job.tree and (job.tunables or any(choice is not None for choice in job.choices)):
            raise ValueError("another checkout takes neither choices nor tunables")
        call = job.loaded.classify((), job.arguments())
        instance, usual = call.instance, call.variant
        wanted = [(job, choice) for choice in job.choices]
        if not job.peer_answers or not wanted:
            first = dataclasses.replace(job, tunables={}, tree=None), None
            wanted = [first, *(other for other in wanted if other != first)]
        variants = [each.variant(instance, usual, choice) if choice else usual for each, choice in wanted]
        for (each, choice), variant in zip(wanted, variants):
            sizes = repr(each.sizes) if choice is None else None  # which pick their own configuration
            key = instance, variant, repr(each.tunables), each.tree, sizes
            if key not in self._binaries:
                self._binaries[key] = len(self.compiles)
                self.compiles.append(functools.partial(each.compile, choice))
            self.trials.append(Trial(len(self.trials), number, each, choice, self._binaries[key]))
        return self.trials[-len(wanted) :]
