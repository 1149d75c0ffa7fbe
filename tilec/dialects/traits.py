"""What passes need to know of an operation, whichever it is."""

from __future__ import annotations

from xdsl.traits import OpTrait


class Elementwise(OpTrait):
    """Each element of its result comes from its place and from one element of each operand, with no exchange.

    So it can be computed again cheaply, in any layout, or for just a part of an axis.
    """


class AlongAnAxis(OpTrait):
    """It combines or reorders the elements along its `axis`."""


class MatrixProduct(OpTrait):
    """It multiplies matrices, or gives the sums of such a product."""


class Forwards(OpTrait):
    """Its result has only the elements of its first operand, unchanged."""


class ReadsTensor(OpTrait):
    """It reads global memory, if its base is a tensor."""


class WritesTensor(OpTrait):
    """It writes global memory."""


class FillsSlot(OpTrait):
    """It puts data into the next slot of its channel."""
