"""What PyTorch promises beyond the values of single operators."""

import math

import pytest

import tilec

torch = pytest.importorskip("torch")
F = torch.nn.functional


def random(compiler, *shape, dtype=torch.float32):
    return (torch.randn(shape) + 0.5).to(compiler.device, dtype)


def exactly(compiler, function, *arguments):
    got, expected = compiler(function)(*arguments), function(*arguments)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
def test_shifts_by_any_count(compiler_with_sim, dtype):
    x = torch.tensor([[-77], [100]], device=compiler_with_sim.device).to(dtype)
    counts = torch.tensor([-128, -1, 0, 3, 8, 31, 32, 64, 65], device=x.device).to(dtype)
    exactly(compiler_with_sim, lambda x, n: (x << n, x >> n, (x >> 4) & 15, (x << 2) >> 2), x, counts)
    assert not compiler_with_sim.left


def test_the_gradient_of_a_value_that_fills_some_rows_twice(compiler):
    x, value = (random(compiler, *shape).requires_grad_() for shape in ((5, 5), ()))
    rows, given = torch.tensor([1, 1, 3, 1], device=x.device), torch.arange(25.0, device=x.device).view(5, 5)
    filled = compiler(lambda x, rows, value: x.index_fill(0, rows, value), fullgraph=False)(x, rows, value)
    assert torch.autograd.grad(filled, value, given)[0].item() == 120


def test_an_operator_whose_fake_version_has_another_shape_is_an_error(compiler):
    name = f"tilec_tests::twice_on_{compiler.device}"
    twice = torch.library.custom_op(
        name, lambda x: x.repeat(2), mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    twice.register_fake(torch.empty_like)
    with pytest.raises(RuntimeError, match=r"twice_on_.* gave the shape \[6\], and its fake version \[3\]"):
        compiler(lambda x: twice(x).sum())(random(compiler, 3))


def test_types_are_promoted_as_in_pytorch(compiler):
    def mix(whole, byte, half, brain, truth, scalar):
        return (
            *(whole + byte, byte * byte, byte - 200, -byte, whole * 0.5, half + whole, half + brain),
            *(
                truth + truth,
                truth * 3,
                half * scalar,
                scalar * 2,
                whole > 2.5,
                brain == 0.1,
                byte.to(torch.int8),
            ),
            *(
                torch.where(truth, whole, half),
                byte.sum(),
                truth.sum(),
                (half * 9).to(torch.int16),
                half.bool(),
            ),
        )

    device = compiler.device
    whole, byte = (
        torch.tensor([-7, 2, 3, 2049], device=device),
        torch.tensor([0, 17, 200, 255], device=device),
    )
    half = torch.tensor([0.0, -1.5, 0.1, 1000], device=device)
    scalar = torch.tensor(0.25, dtype=torch.float64, device=device)
    exactly(compiler, mix, whole, byte.byte(), half.half(), half.bfloat16(), whole > 2, scalar)
    assert compiler.left == {}


def test_integer_division_rounds_as_it_is_told(compiler):
    def divide(x):
        return [y for d in (2, -3) for y in (x // d, x % d, torch.div(x, d, rounding_mode="trunc"))]

    exactly(compiler, divide, torch.arange(-7, 8, device=compiler.device))
    assert compiler.left == {}


def test_integer_division_by_zero_is_still_an_error(compiler_on):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiler_on("ref")(lambda x, y: (x + 1) // y)(torch.ones(3, dtype=int), torch.zeros(3, dtype=int))


def test_nan_and_infinity_pass_as_in_pytorch(compiler):
    def probe(x):
        return x.relu(), x.amax(1), x.argmax(1), x.argmin(1), x.clamp(-1, 1), x.sign(), x.softmax(1), x * 0

    x = torch.tensor([[6, math.nan, 8], [5, 5, -math.inf], [-math.inf] * 3, [0, math.inf, 0]])
    exactly(compiler, probe, x.to(compiler.device))
    assert compiler.left == {}


def test_a_value_with_several_readers_is_rounded(compiler):
    def kahan(total, term):
        new = total + term
        return new, term - (new - total)

    total, term = (random(compiler, 50, dtype=torch.bfloat16) * scale for scale in (100, 0.1))
    exactly(compiler, kahan, total, term)
    assert kahan(total, term)[1].any()


def test_the_gradient_of_a_maximum_finds_its_element_again(compiler):
    x = random(compiler, 9, 33, dtype=torch.bfloat16).requires_grad_()
    function = lambda x: (x * 1.7 + 0.3).amax(1).sum()  # noqa: E731
    torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiler(function), function)))


def test_results_have_the_strides_of_eager_pytorch(compiler):
    def layouts(x, image):
        return x.T + 1, (x.T * 2).contiguous(), image.relu(), (x + 1)[1:, ::2], F.layer_norm(x.T, [5]) * 0 + 1

    image = random(compiler, 2, 3, 4, 5).to(memory_format=torch.channels_last)
    exactly(compiler, layouts, random(compiler, 5, 7), image)


def test_an_input_may_lie_anywhere_in_its_storage(compiler):
    function, storage = lambda x: x[1:].T * 2 + x[0, :, None], random(compiler, 100)
    compiled = compiler(function)
    for offset in (0, 3, 16):
        x = storage[offset : offset + 60].view(6, 10)[:, ::2]
        torch.testing.assert_close(compiled(x), function(x))
    assert len(compiler.reports) == 1


def test_mutation_and_aliases_hold(compiler):
    def mutate(x, y):
        before = x * 2
        x.add_(y)
        x[0].zero_()
        return before, x.view(-1), y.clone()

    x, y = random(compiler, 3, 4), random(compiler, 4)
    twin = x.clone()
    got = compiler(mutate)(x, y)
    torch.testing.assert_close((got, x), (mutate(twin, y), twin))
    assert got[1].data_ptr() == x.data_ptr()
    assert got[2].data_ptr() != y.data_ptr()
    assert {"mul", "add"} <= compiler.taken


def test_equal_results_do_not_share_memory(compiler):
    first, second = compiler(lambda x: (x + 1, x + 1))(random(compiler, 4))
    assert first.data_ptr() != second.data_ptr()


def test_empty_tensors_are_left_and_scalars_taken(compiler):
    def degenerate(empty, scalar):
        return empty * 2, empty.sum(0) + scalar, empty.T @ empty, scalar.sum() * scalar, scalar.softmax(0)

    exactly(compiler, degenerate, random(compiler, 0, 3), random(compiler))
    assert set(compiler.left.values()) == {"a tensor is empty"}
    assert {"add", "sum", "mul", "_softmax"} <= compiler.taken


def test_f64_keeps_its_digits(compiler):
    x = random(compiler, 6, 6, dtype=torch.float64) / 3
    function = lambda x: (x @ x * 0.1).abs().sqrt().exp().mean(1).log10().cos() ** 0.3  # noqa: E731
    torch.testing.assert_close(compiler(function)(x), function(x), rtol=1e-14, atol=0)
    assert not compiler.left


def test_indexing_follows_numpy(compiler_with_sim):
    def index(x, i, j):
        return x[i], x[:, i] * 2, x[i, :, j], x[:, i, j], x[..., j[0]], x.transpose(0, 2)[j - 1] + 1

    device = compiler_with_sim.device
    i, j = torch.tensor([2, -1, 0], device=device), torch.tensor([[1], [-3]], device=device).int()
    exactly(compiler_with_sim, index, random(compiler_with_sim, 3, 4, 5), i, j)
    assert compiler_with_sim.left == {}


@pytest.mark.parametrize("backend", ["ref", "sim"])
def test_an_index_out_of_range_is_an_error(compiler_on, backend):
    look_up = compiler_on(backend)(lambda table, ids, rows: (F.embedding(ids, table), table[rows]))
    table = torch.randn(5, 8)
    for ids, rows in [(5, 0), (-1, 0), (0, 5), (0, -6)]:
        with pytest.raises(IndexError, match="out of range"):
            look_up(table, torch.tensor([1, ids, 1]), torch.tensor([1, rows, 1]))
    assert torch.equal(look_up(table, torch.tensor([1, 4, 1]), torch.tensor([1, -5, 1]))[1][1], table[0])


def test_one_graph_serves_all_sizes(compiler):
    def block(x, weight):
        hidden = F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight).flatten(0, 1)
        steps = torch.arange(x.shape[1], device=x.device) / x.shape[1]
        return hidden.softmax(-1), torch.cat([x[:, 1:], x * steps[:, None]], 1).var(1), x.shape[0] * 2

    compiled = compiler(block, dynamic=True)
    for batch, length, width in [(3, 5, 8), (2, 19, 11), (7, 4, 16)]:
        inputs = [random(compiler, *shape).requires_grad_() for shape in [(batch, length, width), (width, 6)]]
        got, expected = compiled(*inputs), block(*inputs)
        torch.testing.assert_close(got, expected)
        gradients = (torch.autograd.grad(y[0].square().sum() + y[1].sum(), inputs) for y in (got, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert [report.direction for report in compiler.reports] == ["forward", "backward"]
    assert compiler.left == {}


def test_a_float_that_changes_is_a_parameter_of_the_kernel(compiler):
    function, x = lambda x, gain: (x * gain + gain).relu(), random(compiler, 5, dtype=torch.bfloat16)
    compiled = compiler(function, dynamic=True)
    for gain in (0.3, -1.7, 2.5):
        torch.testing.assert_close(compiled(x, gain), function(x, gain))
    assert len(compiler.reports) == 1
    assert compiler.calls[-1].startswith("mul_add_relu")


def test_a_factor_need_not_fit_the_type_that_it_scales(compiler):
    function = lambda x, factor, on_cpu: (x * factor, x / factor, x * on_cpu, x / on_cpu)  # noqa: E731
    arguments = torch.tensor([0.25, -0.5], device=compiler.device).half(), 65536.0, torch.tensor(65536.0)
    got = compiler(function, dynamic=True)(*arguments)
    assert [y.tolist() for y in got] == [[2**14, -(2**15)], [2**-18, -(2**-17)]] * 2


def test_sizes_that_depend_on_data_are_left(compiler):
    function = lambda x: (x * 2)[x > 0].exp().sum() + x  # noqa: E731
    x = random(compiler, 20)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiler(function)(x), function(x))
    assert "exp" in compiler.left
    assert {"mul", "add"} <= compiler.taken


def test_other_operators_run_in_between_with_the_same_random_numbers(compiler):
    def mixed(x):
        return F.dropout(torch.fft.rfft(x * 2).abs().cummax(1).values + 1, 0.5).lgamma() * 3

    x, results = random(compiler, 4, 16), []
    for function in (compiler(mixed), mixed):
        torch.manual_seed(1)
        results.append(function(x))
    torch.testing.assert_close(*results)
    assert {"cummax", "lgamma", "_fft_r2c"} <= compiler.left.keys()
    assert len(compiler.calls) == 3


def test_autocast_reaches_products_and_attention(compiler):
    def layer(x, weight):
        hidden = F.linear(x, weight)
        return F.scaled_dot_product_attention(hidden, x, x)

    x, weight = random(compiler, 1, 2, 9, 16), random(compiler, 16, 16) / 8
    with torch.autocast(compiler.device, torch.bfloat16):
        torch.testing.assert_close(compiler(layer)(x, weight), layer(x, weight), rtol=2e-2, atol=2e-2)
    assert compiler.left == {}


@pytest.mark.gpu
def test_tf32_is_used_only_where_it_is_allowed(compiler_on):
    compiler = compiler_on("gpu")
    a, identity = torch.full((256, 256), 1 + 2**-12, device="cuda"), torch.eye(256, device="cuda")
    multiply = compiler(lambda a, b: a @ b)
    assert torch.equal(multiply(a, identity), a)
    torch.set_float32_matmul_precision("high")
    try:
        assert torch.equal(multiply(a, identity), torch.ones_like(a))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_pytorch_runs_a_graph_that_the_compiler_refuses(compiler_on, monkeypatch):
    def refuse(*_, **__):
        raise tilec.CompileError("too large")

    def attend(q):
        return (
            F.scaled_dot_product_attention(q, q[:, :2], q[:, 2:], is_causal=True, enable_gqa=True)
            .square()
            .sum()
        )

    monkeypatch.setattr(tilec.Kernel, "__call__", refuse)
    q = torch.randn(2, 4, 5, 8, requires_grad=True)
    with pytest.warns(tilec.TileWarning, match="too large"):
        got = torch.autograd.grad(compiler_on("ref")(attend)(q), q)
    torch.testing.assert_close(got, torch.autograd.grad(attend(q), q))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"bakend": "sim"}}, "did you mean `backend`"),
        ({"options": {"backend": "cpu"}}, "must be ref, sim or gpu"),
        ({"options": {"report": True}}, "must be a function"),
        ({"options": {"target": "sm_1"}}, "sm_1"),
        ({"options": {"pipeline": "simplify"}}, "must be a tilec.Pipeline"),
        ({"mode": "fastest"}, "has no mode"),
        ({"options": {"cuda_graphs": 1}}, "must be True or False"),
    ],
)
def test_a_wrong_option_is_named(compiler_on, keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message):
        torch.compile(lambda x: x + 1, backend="tilec", **keywords)(torch.ones(2))


def test_a_pipeline_compiles_the_kernels():
    labels = []
    pipeline = (
        tilec.Pipeline.default().without("form-fmas").observed_by(lambda label, *_: labels.append(label))
    )
    compiled = torch.compile(
        lambda x: x * 2 + 1, backend="tilec", options={"pipeline": pipeline, "backend": "sim"}
    )
    assert compiled(torch.ones(2)).tolist() == [3, 3]
    assert "insert-barriers" in labels and "form-fmas" not in labels
