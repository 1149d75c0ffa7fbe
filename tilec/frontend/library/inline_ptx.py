"""`ptx`, the way out where the compiler lacks an instruction."""

from __future__ import annotations

from xdsl.ir import SSAValue
from xdsl.utils.exceptions import VerifyException

from tilec.dialects.queries import maker
from tilec.dialects.tile import MapOp
from tilec.frontend.library.registry import builtin
from tilec.frontend.lowering.broadcasting import combined_extents, with_rank
from tilec.frontend.lowering.calls import call
from tilec.frontend.lowering.conversions import as_operand, materialize
from tilec.frontend.lowering.emitter import Emitter
from tilec.frontend.lowering.indexing import spread
from tilec.frontend.lowering.values import Value, describe, is_function


@builtin
def ptx(emit: Emitter, text: Value, *operands: Value, meaning: Value = None) -> SSAValue:
    usage = 'it is `ptx("ex2.approx.ftz.f32 $0, $1;", x, meaning=exp2)`'
    if not isinstance(text, str):
        raise emit.error(f"the first argument of `ptx` must be a string, not {describe(text)}", usage)
    if not operands or meaning is None:
        raise emit.error(
            "`ptx` needs an operand, and `meaning=`: a fn that says what the text computes", usage
        )
    emit.need_stage("`ptx`")
    if emit.in_grid_head:
        raise emit.error("the axes of a grid cannot use `ptx`")
    values = [materialize(emit, as_operand(emit, x)) for x in operands]
    extents = combined_extents(emit, values)
    meant = call(emit, meaning, values, {}) if is_function(meaning) else meaning
    meant = spread(emit, materialize(emit, as_operand(emit, meant)), extents)
    result = emit.ptx(text, *(with_rank(emit, x, len(extents)) for x in values), meaning=meant)
    try:
        maker(result, MapOp).verify_()
    except VerifyException as error:
        raise emit.error(str(error)) from None
    return result
