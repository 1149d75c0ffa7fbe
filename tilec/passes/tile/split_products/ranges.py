"""For which numbers the products of parts are as good as FMAs, and the records that tell.

- No element but 0 may be below 2⁻¹⁰³, where its last part could be subnormal.
- None may reach 2¹²⁷, where its first could round to infinity. Infinities and NaN fail here too.
- No term but 0 may be below 2⁻¹⁰², where a tensor core may flush what still counts.
- No term may reach 2⁹⁶. No sum of parts overflows then, which could give NaN in place of an infinity.

A tensor's range is known before the product starts. A computed operand is tested as it is made.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue

from tilec import dtypes
from tilec.dialects import tile
from tilec.dialects.build import Builder, Operand
from tilec.dialects.types import extents_of, value_type

_BIAS, _FRACTION_BITS = 127, 23
_LEAST_ELEMENT, _MOST_ELEMENT = -103, 126  # exponents
_LEAST_TERM, _MOST_TERM = -102, 94  # sums of two


class Ranges:
    """`extremes` has two maxima for each tensor: of its magnitudes' bits, and of their negatives.

    Those leave 0 out. `misfit` is one word, which a computed element that is out of range makes other than 0.
    """

    def __init__(self, tensors: Sequence[SSAValue], extremes: SSAValue, misfit: SSAValue) -> None:
        self.tensors, self.extremes, self.misfit = tensors, extremes, misfit

    def note(self, builder: Builder, tensor: SSAValue, values: SSAValue) -> None:
        """A tile of the tensor."""
        bits = _magnitudes(builder, values)
        for offset, most in enumerate((bits, builder.map("neg", bits))):
            for axis in reversed(range(len(extents_of(values)))):
                most = builder.add(tile.ReduceOp("max", most, axis)).result
            place = _at(builder, 2 * self.tensors.index(tensor) + offset)
            builder.add(tile.AtomicOp("max", self.extremes, place, most))

    def _exponents(self, builder: Builder, tensor: SSAValue) -> list[SSAValue]:
        """The least and the greatest."""
        first = 2 * self.tensors.index(tensor)
        least = builder.map("not", _word(builder, self.extremes, first + 1))
        fields = (
            builder.map("shr", x, _FRACTION_BITS) for x in (least, _word(builder, self.extremes, first))
        )
        return [builder.map("sub", builder.cast(x, dtypes.i32), _BIAS) for x in fields]

    def tests(self, host: Builder, pairs: Iterable[tuple[SSAValue, SSAValue]]) -> list[SSAValue]:
        """Of all the tensors, and of the terms that these pairs of them make."""

        def within(least: SSAValue, most: SSAValue, low: int, high: int) -> SSAValue:
            return host.map("and", host.map("ge", least, low), host.map("le", most, high))

        found = {tensor: self._exponents(host, tensor) for tensor in self.tensors}
        tests = [within(least, most, _LEAST_ELEMENT, _MOST_ELEMENT) for least, most in found.values()]
        for a, b in pairs:
            least, most = (host.map("add", *ends) for ends in zip(found[a], found[b]))
            tests.append(within(least, most, _LEAST_TERM, _MOST_TERM))
        return tests

    def watch(self, builder: Builder, computed: SSAValue, partner: SSAValue | None) -> None:
        """`partner` is the tensor that it is multiplied by. Two computed operands halve the terms' range."""
        low, high = (builder.constant(x // 2, dtypes.i32) for x in (_LEAST_TERM, _MOST_TERM))
        if partner is not None:
            least, most = self._exponents(builder, partner)
            low = builder.map("max", builder.map("sub", _LEAST_TERM, least), _LEAST_ELEMENT)
            high = builder.map("min", builder.map("sub", _MOST_TERM, most), _MOST_ELEMENT)

        def bits_of(exponent: SSAValue, bias: Operand) -> SSAValue:
            field = builder.cast(builder.map("add", exponent, bias), dtypes.u32)
            return builder.map("shl", field, _FRACTION_BITS)

        bits = _magnitudes(builder, computed)
        is_small = builder.map(
            "and", builder.map("lt", bits, bits_of(low, _BIAS)), builder.map("ne", bits, 0)
        )
        is_unfit = builder.map("or", is_small, builder.map("ge", bits, bits_of(high, _BIAS + 1)))
        report = builder.add(tile.AtomicOp("max", self.misfit, _at(builder, 0), bits, is_unfit))
        report.attributes[tile.SELDOM] = UnitAttr()

    def all_were_fit(self, host: Builder) -> SSAValue:
        return host.map("eq", _word(host, self.misfit, 0), 0)


def _magnitudes(builder: Builder, values: SSAValue) -> SSAValue:
    return builder.map("and", builder.map("bitcast", values, dtype=dtypes.u32), (1 << 31) - 1)


def _at(builder: Builder, place: int) -> list[tile.Index]:
    return [tile.Index(builder.constant(place), builder.constant(1))]


def _word(builder: Builder, words: SSAValue, place: int) -> SSAValue:
    fill, type = builder.constant(0, dtypes.u32), value_type(dtypes.u32, ())
    return builder.add(tile.LoadOp(words, _at(builder, place), fill, type)).result
