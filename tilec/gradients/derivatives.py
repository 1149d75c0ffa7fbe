"""The derivatives of elementwise operations. At ties and kinks they are PyTorch's.

Each takes the result and the operands, and gives a factor for each operand's gradient, or None for 0.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from tilec.dialects.tile.elementwise import CLIPS
from tilec.gradients.building import add, all_of, apply, constant, mul, select, sub
from tilec.gradients.graph import Node
from tilec.gradients.products import ONE, Product, reciprocal

Partials = Sequence[Product | None]

STEPS = ("floor", "ceil", "round", "floor_divide")  # whose derivative is 0
BOUNDED = ("max", "min", "abs")  # whose derivative is finite whatever the operands
# These use their result only as a factor, so one that was rounded on its way to an output serves.
PROPORTIONAL = ("div", "exp", "exp2")
_SATURATED = 2.0**60  # beside which 1 is lost in any float
_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)


def _sharing(wins: str) -> Callable[[Node, Node, Node], Partials]:
    def partials(_: Node, a: Node, b: Node) -> Partials:
        share = ONE * select(apply("eq", a, b), 0.5, constant(1, a.dtype))
        return [share.where(apply("not", apply(wins, other, own))) for own, other in ((a, b), (b, a))]

    return partials


def _one_less_square(x: Node) -> Node:
    return mul(sub(1, x), add(1, x))


def _power(y: Node, base: Node, exponent: Node) -> Partials:
    is_flat = all_of([apply("eq", base, 0), apply("ge", exponent, 0)])
    return (
        (ONE * exponent * apply("power", base, sub(exponent, 1))).where(apply("ne", exponent, 0)),
        (ONE * y * apply("log", base)).where(apply("not", is_flat)),
    )


def _atan2(_: Node, y: Node, x: Node) -> Partials:
    radius = apply("hypot", x, y)
    scale = (reciprocal(radius) * reciprocal(radius)).where(apply("ne", radius, 0))
    return scale * x, -scale * y


def _digamma(x: Node) -> Node:
    """Reflected to above 1/2, stepped up by 6, and then Stirling's series."""
    is_reflected = apply("lt", x, 0.5)
    low = select(is_reflected, sub(1, x), x)
    inverse = apply("div", 1, high := add(low, 6))
    square = mul(inverse, inverse)
    series = mul(square, sub(1 / 12, mul(square, sub(1 / 120, mul(square, 1 / 252)))))
    result = sub(sub(apply("log", high), mul(inverse, 0.5)), series)
    for step in range(6):
        result = sub(result, apply("div", 1, add(low, step)))
    cotangent = apply("div", math.pi, apply("tan", mul(sub(x, apply("round", x)), math.pi)))
    return select(is_reflected, sub(result, cotangent), result)


def _bell(x: Node) -> Product:
    return ONE * _TWO_BY_ROOT_PI * apply("exp", apply("neg", mul(x, x)))


DERIVATIVES: dict[str, Callable[..., Partials]] = {
    "add": lambda y, a, b: (ONE, ONE),
    "sub": lambda y, a, b: (ONE, -ONE),
    "mul": lambda y, a, b: (ONE * b, ONE * a),
    "div": lambda y, a, b: (reciprocal(b), -reciprocal(b) * y),
    "fma": lambda y, a, b, c: (ONE * b, ONE * a, ONE),
    "neg": lambda y, x: [-ONE],
    "cast": lambda y, x: [ONE],
    "broadcast": lambda y, x: [ONE],
    "ptx": lambda y, *operands: [*[None] * (len(operands) - 1), ONE],  # the last is its meaning
    "select": lambda y, c, a, b: (None, ONE.where(c), ONE.where(apply("not", c))),
    "max": _sharing("gt"),
    "min": _sharing("lt"),
    "abs": lambda y, x: [
        (ONE * select(apply("lt", x, 0), -1, constant(1, x.dtype))).where(apply("ne", x, 0))
    ],
    "remainder": lambda y, a, b: (ONE, -ONE * apply("floor_divide", a, b)),
    "sqrt": lambda y, x: [reciprocal(y) * 0.5],
    "rsqrt": lambda y, x: [ONE * -0.5 * y * y * y],
    "power": _power,
    "hypot": lambda y, a, b: [(reciprocal(y) * x).where(apply("ne", y, 0)) for x in (a, b)],
    "exp": lambda y, x: [ONE * y],
    "exp2": lambda y, x: [ONE * y * math.log(2)],
    "expm1": lambda y, x: [ONE * apply("exp", x)],
    "log": lambda y, x: [reciprocal(x)],
    "log2": lambda y, x: [reciprocal(x) * (1 / math.log(2))],
    "log10": lambda y, x: [reciprocal(x) * (1 / math.log(10))],
    "log1p": lambda y, x: [reciprocal(add(1, x))],
    "sigmoid": lambda y, x: [ONE * y * sub(1, y)],
    "tanh": lambda y, x: [ONE * sub(1, mul(y, y))],
    "sinh": lambda y, x: [ONE * apply("cosh", x)],
    "cosh": lambda y, x: [ONE * apply("sinh", x)],
    "sin": lambda y, x: [ONE * apply("cos", x)],
    "cos": lambda y, x: [-ONE * apply("sin", x)],
    "tan": lambda y, x: [ONE * add(1, mul(y, y))],
    "asin": lambda y, x: [ONE * apply("rsqrt", _one_less_square(x))],
    "acos": lambda y, x: [-ONE * apply("rsqrt", _one_less_square(x))],
    "atan": lambda y, x: [reciprocal(add(1, mul(x, x)))],
    "atan2": _atan2,
    "erf": lambda y, x: [_bell(x)],
    "erfc": lambda y, x: [-_bell(x)],
    "lgamma": lambda y, x: [ONE * _digamma(x)],
}


def without_overflow(gradient: Product, power: Node) -> Product:
    """With `power / (1 + power)` as one factor, which is 1 where a sigmoid's exponential has overflowed."""
    for inverse in (x for x in gradient.factors if x.kind == "div" and x.operands[0].number == 1):
        divisor = inverse.operands[1]
        is_sigmoid = divisor.kind == "add" and {x.number or x for x in divisor.operands} == {1, power}
        if is_sigmoid and power in gradient.factors:
            others = Counter(gradient.factors) - Counter([inverse, power])
            share = select(apply("gt", power, _SATURATED), 1, mul(power, inverse))
            return replace(gradient, factors=(*others.elements(), share))
    return gradient


def partials_of(node: Node, result: Node, operands: Sequence[Node]) -> Partials:
    """Of an elementwise node, from its result and operands as the backward pass has them."""
    if node.kind in ("max", "min") and CLIPS in dict(node.detail or ()):
        within, beyond = ("ge", "lt") if node.kind == "max" else ("le", "gt")
        return ONE.where(apply(within, *operands)), ONE.where(apply(beyond, *operands))
    return DERIVATIVES[node.kind](result, *operands)
