"""`mma` and `wgmma`, on operands that are laid out element by element as the manual describes."""

import ml_dtypes
import numpy as np
import pytest

from tests.simulator.harness import registers

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "f32": np.float32,
    "f64": np.float64,
    "s32": np.int32,
}


def small_integers(rng, name, shape):
    """Their products and sums are exact in every type."""
    return rng.integers(0 if name == "u8" else -3, 4, shape).astype(DTYPES[name])


def fragment_indices(rows, columns, run_length):
    """The (row, column) of each of a thread's elements, for warps of 16 rows, or of 8."""
    halves = min(rows // 4, 16) // 8
    thread, element = np.ogrid[:128, : rows * columns // 128]
    piece, inside = np.divmod(element, run_length)
    row = thread // 32 * 8 * halves + thread % 32 // 4 + piece % halves * 8
    return row, piece // halves * 4 * run_length + thread % 4 * run_length + inside


def operand_fragments(matrix):
    return matrix[fragment_indices(*matrix.shape, max(4 // matrix.itemsize, 1))]


def accumulator_fragments(matrix):
    return matrix[fragment_indices(*matrix.shape, 2)]


def transfer(opcode, argument, prefix, fragments, first=0):
    """Loads or stores each thread's fragment. Returns the lines, and the vector of registers."""
    count = fragments[0].nbytes // 4
    lines = [f"mad.wide.u32 %d0, %t, {4 * count}, {argument};"]
    for index in range(count):
        register, address = f"{prefix}{first + index}", f"[%d0+{4 * index}]"
        lines.append(
            f"ld.global.b32 {register}, {address};"
            if opcode == "ld"
            else f"st.global.b32 {address}, {register};"
        )
    return "\n".join(lines), registers(prefix, count, first)


@pytest.mark.parametrize(
    "form",
    [
        "16 f32.f16.f16",
        "8 f32.f16.f16",
        "16 f16.f16.f16",
        "16 f32.bf16.bf16",
        "8 f32.bf16.bf16",
        "8 f32.tf32.tf32",
        "32 s32.s8.u8",
        "16 s32.s8.s8",
        "32 f32.e4m3.e5m2",
    ],
)
def test_mma_multiplies_in_each_warp(run, form):
    depth, types = int(form.split()[0]), form.split()[1]
    d_type, a_type, b_type = types.split(".")
    rng = np.random.default_rng(0)
    a, b = small_integers(rng, a_type, (64, depth)), small_integers(rng, b_type, (32, depth))
    c = small_integers(rng, d_type, (64, 8))
    held = operand_fragments(a), operand_fragments(b), accumulator_fragments(c)
    load_a, a_registers = transfer("ld", "%a0", "%r", held[0])
    load_b, b_registers = transfer("ld", "%a1", "%r", held[1], first=4)
    load_c, c_registers = transfer("ld", "%a2", "%c", held[2])
    body = f"""
        {load_a} {load_b} {load_c}
        mma.sync.aligned.m16n8k{depth}.row.col.{types}.{d_type}
            {c_registers}, {a_registers}, {b_registers}, {c_registers};
        {transfer("st", "%a2", "%c", held[2])[0]}
    """
    run(body, *held)
    product = a.astype(float).reshape(4, 16, depth) @ b.astype(float).reshape(4, 8, depth).swapaxes(1, 2)
    np.testing.assert_array_equal(held[2], accumulator_fragments(product.reshape(64, 8) + c))


@pytest.mark.parametrize("form", ["8 4 f64", "16 4 f64", "16 8 f64", "16 16 f64", "8 16 s8"])
def test_mma_of_f64_and_of_eight_rows(run, form):
    rows, depth, name = *map(int, form.split()[:2]), form.split()[2]
    total, rng = "f64" if name == "f64" else "s32", np.random.default_rng(0)
    a, b = small_integers(rng, name, (4 * rows, depth)), small_integers(rng, name, (32, depth))
    c = small_integers(rng, total, (4 * rows, 8))
    held = operand_fragments(a), operand_fragments(b), accumulator_fragments(c)
    size, lines, vectors = c.itemsize, [f".reg .b{8 * c.itemsize} %x<8>, %y<4>, %z<4>;"], []
    for number, (prefix, fragments) in enumerate(zip(("%x", "%y", "%z"), held)):
        count = fragments[0].nbytes // size
        lines.append(f"mad.wide.u32 %d0, %t, {size * count}, %a{number};")
        lines += [f"ld.global.b{8 * size} {prefix}{i}, [%d0+{size * i}];" for i in range(count)]
        vectors.append(registers(prefix, count))
    opcode = f"mma.sync.aligned.m{rows}n8k{depth}.row.col.{total}.{name}.{name}.{total}"
    lines.append(f"{opcode} {vectors[2]}, {', '.join(vectors)};")
    lines += [f"st.global.b{8 * size} [%d0+{size * i}], %z{i};" for i in range(rows // 4)]
    run("\n".join(lines), *held)
    product = a.astype(float).reshape(4, rows, depth) @ b.astype(float).reshape(4, 8, depth).swapaxes(1, 2)
    np.testing.assert_array_equal(held[2], accumulator_fragments(product.reshape(-1, 8) + c))


def lay_out(image, start, matrix, swizzle, transposed):
    """Puts a matrix [m or n, k] into an image of shared memory; returns its descriptor, less the address."""
    row, k = np.indices(matrix.shape)
    size, span = matrix.itemsize, swizzle or 16
    leading, stride = (2048, 1024) if transposed and swizzle else (128, 1024 if swizzle else 256)
    if not transposed:
        along_k = k * size if swizzle else k * size // 16 * leading + k * size % 16
        offsets = row // 8 * stride + row % 8 * span + along_k
    else:
        row_step, k_step = (leading, stride) if swizzle else (stride, leading)
        offsets = row * size // span * row_step + row * size % span + k % 8 * span + k // 8 * k_step
    offsets = start + offsets
    offsets ^= offsets // 128 % (span // 16) * 16
    image.view(matrix.dtype)[offsets // size] = matrix
    return leading // 16 << 16 | stride // 16 << 32 | (0, 128, 64, 32).index(swizzle) << 62


# Types, n, the swizzle, where A is, and which operands are transposed.
WGMMA_FORMS = [
    *[("f32.bf16.bf16", 64, swizzle, "shared", "") for swizzle in (0, 32, 64, 128)],
    *[("f32.f16.f16", 128, swizzle, "shared", "ab") for swizzle in (0, 32, 64, 128)],
    ("f32.bf16.bf16", 24, 128, "shared", "a"),
    ("f16.f16.f16", 80, 128, "registers", "b"),
    ("f32.tf32.tf32", 8, 128, "registers", ""),
    ("f32.e4m3.e5m2", 40, 64, "shared", ""),
    ("s32.s8.u8", 48, 128, "registers", ""),
]


@pytest.mark.parametrize(("types", "columns", "swizzle", "a_home", "transposed"), WGMMA_FORMS)
def test_wgmma_follows_its_descriptors(run, types, columns, swizzle, a_home, transposed):
    d_type, a_type, b_type = types.split(".")
    depth, rng = 32 // np.dtype(DTYPES[a_type]).itemsize, np.random.default_rng(0)
    a, b = small_integers(rng, a_type, (64, depth)), small_integers(rng, b_type, (columns, depth))
    c = small_integers(rng, d_type, (64, columns))
    # A later step along k starts inside the swizzle's span.
    a_start, b_start = 0, 16384 + (32 if swizzle > 32 and "b" not in transposed else 0)
    image = np.zeros(32768, np.uint8)
    a_descriptor = lay_out(image, a_start, a, swizzle, "a" in transposed)
    b_descriptor = lay_out(image, b_start, b, swizzle, "b" in transposed)
    a_held, c_held = operand_fragments(a), accumulator_fragments(c)
    load_a, a_registers = transfer("ld", "%a1", "%r", a_held, first=8)
    load_c, c_registers = transfer("ld", "%a2", "%c", c_held)
    a_operand = "%d4" if a_home == "shared" else a_registers
    immediates = [] if d_type == "s32" else [1, -1]
    if depth == 16:
        immediates += [int(name in transposed) for name in ("ab" if a_home == "shared" else "b")]
    body = f"""
        shl.b32 %r0, %t, 4;
    fill:
        mad.wide.u32 %d0, %r0, 1, %a0; add.u32 %r1, %s, %r0;
        ld.global.v2.b64 {{%d1, %d2}}, [%d0]; st.shared.v2.b64 [%r1], {{%d1, %d2}};
        add.u32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, {len(image)}; @%p0 bra fill;
        fence.proxy.async.shared::cta; bar.sync 0;
        bfe.u32 %r2, %s, 4, 14; cvt.u64.u32 %d3, %r2;
        add.u64 %d4, %d3, {a_descriptor + a_start // 16:#x};
        add.u64 %d5, %d3, {b_descriptor + b_start // 16:#x};
        {load_a} {load_c}
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{types}
            {c_registers}, {a_operand}, %d5, {", ".join(map(str, [1, *immediates]))};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {transfer("st", "%a2", "%c", c_held)[0]}
    """
    run(body, image, a_held, c_held, shared=len(image))
    sign = 1 if d_type == "s32" else -1
    np.testing.assert_array_equal(
        c_held, accumulator_fragments(sign * a.astype(float) @ b.astype(float).T + c)
    )


def test_tf32_operands_are_truncated(run):
    out = np.zeros(1, np.float32)
    body = """
        mov.b32 %r0, 0x3F801FFF; mov.b32 %r1, 0x3F800000; mov.b32 %r2, 0;
        mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32
            {%c0, %c1, %c2, %c3}, {%r0, %r0, %r0, %r0}, {%r1, %r1}, {%r2, %r2, %r2, %r2};
        st.global.b32 [%a0], %c0;
    """
    run(body, out, threads=32)
    assert out[0] == 8
