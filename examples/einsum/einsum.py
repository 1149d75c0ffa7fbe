"""A front end: `einsum("bhmd,bhnd->bhmn", q, k)` builds a kernel's IR, and calls it.

Run this file to see the PTX of a product.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import tilec
from tilec import dtypes
from tilec.ir import KernelBuilder, Range, Value


def einsum(spec: str, *arrays: Any) -> Any:
    """As NumPy's, with an explicit result and no `...`. The arrays have one type, which the result keeps."""
    name = str(arrays[0].dtype).removeprefix("torch.")
    dtype = next(dtype for dtype in dtypes.BY_NAME.values() if dtype.numpy.name == name)
    return kernel_for(spec, dtype)(*arrays)


@functools.cache
def kernel_for(spec: str, dtype: dtypes.DType) -> tilec.Kernel:
    if not re.fullmatch(r"[a-zA-Z,]*->[a-zA-Z]*", spec):
        raise ValueError(f"{spec!r} is not of the form 'mk,kn->mn'")
    *terms, result = re.split(",|->", spec)
    letters = list(dict.fromkeys("".join(terms)))
    if len(set(result)) < len(result) or not set(result) <= set(letters):
        raise ValueError(f"each letter of the result of {spec!r} must come once, and be an operand's")
    summed = [letter for letter in letters if letter not in result]
    product = _matrix_product(terms, result)
    tiled = product or _along_rows(terms, result)

    k = KernelBuilder("einsum", doc=spec)
    sizes = {letter: k.size(letter) for letter in letters}
    inputs = [k.input(f"x{i}", dtype, [sizes[letter] for letter in term]) for i, term in enumerate(terms)]
    output = k.output("result", dtype, [sizes[letter] for letter in result])
    at: dict[str, Range | Value] = {}  # a range for each tiled letter, and a position for each other one
    kept = [letter for letter in tiled if letter in result]

    def read(number: int, order: Sequence[str]) -> Value:
        term = terms[number]
        return _arranged(inputs[number][tuple(map(at.get, term))], [x for x in term if x in tiled], order)

    def add_terms(total: Value, rest: Sequence[str]) -> Value:
        """A loop for each letter in `rest`, and the products in the innermost."""

        def step(item: Range | Value, total: Value) -> Value:
            at[rest[0]] = item
            return add_terms(total, rest[1:])

        if rest and rest[0] in tiled:
            return k.for_tiles(sizes[rest[0]], total, step, name=rest[0])
        if rest:
            return k.for_range(sizes[rest[0]], total, step)
        if product:
            row, column, depth = product
            return total + read(0, [row, depth]) @ read(1, [depth, column])
        factors = [read(number, tiled).to(dtype.wide) for number in range(len(terms))]
        return total + functools.reduce(Value.__mul__, factors).sum(axis=tuple(range(len(kept), len(tiled))))

    with k.grid() as grid:
        at |= {letter: grid.range(sizes[letter]) for letter in result if letter not in tiled}
        at |= {letter: grid.tiles(sizes[letter], name=letter) for letter in kept}
        total = k.zeros([at[letter] for letter in kept], dtype.wide)
        total = add_terms(total, sorted(summed, key=tiled.__contains__))
        output[tuple(map(at.get, result))] = _arranged(total, kept, [x for x in result if x in tiled])
    return tilec.from_ir(k.module()).einsum


def _matrix_product(terms: Sequence[str], result: str) -> list[str]:
    """The letters of a GEMM's rows, columns and depth, each as far right as can be; or none."""
    if len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        return []
    a, b = terms
    groups = (set(a) - set(b) & set(result), set(b) - set(a) & set(result), set(a) & set(b) - set(result))
    return [
        min(sorted(group), key=lambda x: _from_the_end(x, [a, b, result])) for group in groups if all(groups)
    ]


def _along_rows(terms: Sequence[str], result: str) -> list[str]:
    """One letter of the result, and one that is summed. A letter that picks a diagonal cannot be a range."""
    free = [x for term in terms for x in term if all(other.count(x) < 2 for other in terms)]
    groups = ([x for x in free if x in result], [x for x in free if x not in result])
    return [min(group, key=lambda x: _from_the_end(x, [*terms, result])) for group in groups if group]


def _from_the_end(letter: str, terms: Sequence[str]) -> list[int]:
    return sorted(len(term) - term.index(letter) for term in terms if letter in term)


def _arranged(tile: Value, letters: Sequence[str], order: Sequence[str]) -> Value:
    """With its axes in this order, and an axis of 1 for each letter that it lacks."""
    if not letters:
        return tile
    tile = tile.transpose([letters.index(x) for x in order if x in letters])
    return tile[tuple(slice(None) if x in letters else None for x in order)]


if __name__ == "__main__":
    print(kernel_for("mk,kn->mn", dtypes.bf16).compile().ptx)
