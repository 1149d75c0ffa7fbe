"""The forms that the IR goes through. A pass `needs` one or a span of them, and may `leave` a later one."""

from __future__ import annotations

from enum import Enum


class Form(Enum):
    """Each value says what holds from then on."""

    WRITTEN = "it is the program as written, in the tile dialect"
    SPECIALIZED = "tensors' types have their classes, and sizes their ranges"
    DECODED = "no `tile.scaled_dot` is left"
    REPORTED = "no `tile.print` or `tile.assert` is left"
    STREAMED = "every whole axis fits on the chip"
    CONFIGURED = "stages have their warps, tile sizes and padded extents, and each `tile.dot` its unit"
    EXPANDED = "no `tile.fold` is left, and no `tile.scan` meets padding before its elements"
    REGROUPED = "a `tile.reshape`, `tile.repeat` or `tile.repack` leaves each element in its thread"
    PADDED = "extents are constants, accesses have lengths, and no `tile.range` is left"
    SCHEDULED = "stages have their numbers of blocks, and no `tile.grid` is left"
    LOWERED = "no `tile.dot` is left: MMAs get their operands through channels of one slot"
    BOUNDED = "an access checks only its lengths and its mask, which keep it inside its tensor"
    NATIVE = "the target has an instruction for every cast"
    LAID_OUT = "every tile has a layout"
    PIPELINED = "loops of MMAs have their schedules, and warps their roles"
    FOLDED = "a loop may end in a rare branch, which `pipeline-loops` could not schedule"
    EXCHANGED = "no `tile.reduce` or `sm.convert` is left: threads exchange by shuffles and shared memory"
    PLANNED = "every buffer has its offset, and every stage its bytes of shared memory"
    SYNCHRONIZED = "barriers and fences order all accesses"

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    def up_to(self, last: Form) -> tuple[Form, ...]:
        forms = tuple(Form)
        return forms[forms.index(self) : forms.index(last) + 1]
