"""A kernel whose PTX and plan are written by hand, so that the runtime is tested apart from the compiler."""

import functools

import tilec
from tilec.abi import plan
from tilec.codegen.ptxas import assemble
from tilec.errors import Place

SOURCE = """\
kernel shift(x: f32[M, N], by: f32, times: i32, out y: f32[M, N]):
    require times < 10, "too many times"
    grid m in tiles(M), n in tiles(N):
        y[m, n] = x[m, n] + by * times
"""

# `add` does target = source + by, with a block for each row and a thread for each of up to 32 columns.
# `ignore` takes a tensor map and does nothing.
PTX = """\
.version 8.7
.target {target}
.address_size 64
.visible .entry add(
    .param .u64 source, .param .u64 source_row, .param .u64 source_column,
    .param .u64 target, .param .u64 target_row, .param .u64 target_column,
    .param .u64 columns, .param .f32 by
) {{
    .reg .b32 %r; .reg .b64 %row, %column, %at, %step; .reg .f32 %x, %by; .reg .pred %outside;
    mov.u32 %r, %ctaid.x; cvt.u64.u32 %row, %r;
    mov.u32 %r, %tid.x; cvt.u64.u32 %column, %r;
    ld.param.u64 %step, [columns]; setp.ge.u64 %outside, %column, %step;
    @%outside ret;
    ld.param.u64 %at, [source];
    ld.param.u64 %step, [source_row]; mad.lo.s64 %at, %row, %step, %at;
    ld.param.u64 %step, [source_column]; mad.lo.s64 %at, %column, %step, %at;
    ld.global.f32 %x, [%at];
    ld.param.f32 %by, [by]; add.f32 %x, %x, %by;
    ld.param.u64 %at, [target];
    ld.param.u64 %step, [target_row]; mad.lo.s64 %at, %row, %step, %at;
    ld.param.u64 %step, [target_column]; mad.lo.s64 %at, %column, %step, %at;
    st.global.f32 [%at], %x;
    ret;
}}
.visible .entry ignore(.param .align 64 .b8 map[128]) {{
    ret;
}}
"""


def add(source, target, by, blocks="M"):
    tensors = [(plan.Address(t), plan.Stride(t, 0), plan.Stride(t, 1)) for t in (source, target)]
    arguments = (*tensors[0], *tensors[1], plan.Scalar("N", "i64"), plan.Scalar(by, "f32"))
    return plan.Launch("add", blocks, 32, 60_000, arguments)


STEPS = (
    plan.Temp("$t", "f32", ("M", "N")),
    add("x", "$t", 0.0),
    plan.Loop("$i", 0, "times", 1, (add("$t", "$t", "by"),)),
    add("$t", "y", 0.0),
    # Last, to show that no launch is made before it is met.
    plan.Assign("$few", "lt", "bool", "i32", ("times", 10)),
    plan.Require("$few", "too many times", Place("<string>", 2, 5)),
)


@functools.cache
def compiled(target, steps=STEPS):
    ptx = PTX.format(target=target)
    return plan.Compiled(target, ptx, assemble(ptx, target).cubin, steps)


def shift_kernel(monkeypatch, steps=STEPS):
    """SOURCE's kernel, with `steps` where the compiler's plan would be."""
    monkeypatch.setattr(
        "tilec.api.compile_cache.Instance.compiled", lambda _, variant, __: compiled(variant.target, steps)
    )
    return tilec.loads(SOURCE).shift
