"""Which kernels a graph becomes, and that random graphs of views, broadcasts and reductions are right."""

import os
import random
import re
import subprocess
import sys
import tomllib

import pytest

import tilec

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEEDS = range(200 if os.getenv("TILEC_EXHAUSTIVE") else 8)


def launches(compiler):
    """For each call. The report is a file that compiles by itself."""
    kernels = tilec.loads(compiler.source)
    return [len(kernels[name].compile(target="sm_90a").launches) for name in compiler.calls]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w, b: F.gelu(F.linear(x, w, b)), [1]),
        (lambda x, w, b: F.silu(x @ w) * (x @ w.T), [1]),
        (lambda x, w, b: (total := x + b, F.layer_norm(total, [512], b, b)), [1]),
        (lambda x, w, b: F.layer_norm(x @ w[:, :64], [64]), [1]),
        (lambda x, w, b: (x.transpose(1, 2) * b[:, None]).contiguous().softmax(-1), [1]),
        (lambda x, w, b: x.view(2, 128, 8, 64).float().square().mean(-1).sqrt(), [1]),
        (
            lambda x, w, b: x[..., :64] * b[:64] + torch.cat([-x[..., 32:64], x[..., :32]], -1) * w[0, :64],
            [1],
        ),
        (lambda x, w, b: (torch.cat([x[:, 3:], w[None, :5].expand(2, 5, 512)], 1) * b).relu(), [1]),
        (lambda x, w, b: F.silu(x[0, :1] @ w) * (x[0, :1] @ w.T) + b, [1]),
        (lambda x, w, b: F.pad(x, (3, -1, 0, 2), value=0.5).tanh(), [1]),
    ],
    ids=[
        "epilogue",
        "siblings",
        "residual and norm",
        "short norm",
        "transposed softmax",
        "split rows",
        "rotary",
        "unequal parts",
        "one row",
        "padding",
    ],
)
def test_what_fuses_is_one_launch(compiler_on, function, expected):
    compiler = compiler_on("ref")
    inputs = [
        (torch.randn(shape) * scale).bfloat16()
        for shape, scale in [((2, 128, 512), 1), ((512, 512), 0.03), (512, 1)]
    ]
    torch.testing.assert_close(compiler(function)(*inputs), function(*inputs), rtol=2e-2, atol=2e-2)
    assert launches(compiler) == expected


@pytest.mark.parametrize("function", [lambda x: x / x.sum(), lambda x: (y := x.exp(), y.sum())])
def test_a_long_reduction_does_not_hold_other_work_to_one_block(compiler, function):
    x = torch.rand(300_000, device=compiler.device)
    torch.testing.assert_close(compiler(function)(x), function(x), rtol=1e-5, atol=0)
    assert len(compiler.calls) == 2


@pytest.mark.parametrize("columns", [513, 524, 519])
def test_a_product_with_misaligned_rows(compiler, columns):
    x, w, b = (
        torch.randint(-2, 3, shape).to(compiler.device, torch.bfloat16)
        for shape in [(520, 16), (columns, 16), (columns,)]
    )
    assert torch.equal(compiler(F.linear)(x, w, b), F.linear(x, w, b))
    assert compiler.left == {}


def test_attention_written_out_is_one_launch(compiler_on):
    compiler, q = compiler_on("ref"), torch.randn(2, 256, 64).bfloat16()
    function = lambda q: (q @ q.mT / 16).softmax(-1) @ q  # noqa: E731
    torch.testing.assert_close(compiler(function)(q), function(q), rtol=2e-2, atol=2e-2)
    assert launches(compiler) == [1]


def test_the_manual_shows_what_is_printed(compiler_on, examples, capsys):
    blocks = (examples.parent / "docs" / "torch-compile.md").read_text(encoding="utf-8").split("```")[1::2]
    exec(blocks[1].removeprefix("python"), {"torch": torch})
    printed, shown = (
        re.sub(r"_[0-9a-f]{6}\(", "(", text.strip()) for text in (capsys.readouterr().out, blocks[2])
    )
    assert printed == shown


def random_step(chance, values):
    """A function from the values so far to one more."""
    first, second = (chance.randrange(max(0, len(values) - reach), len(values)) for reach in (2, 6))
    x, y = values[first], values[second]
    dim, keep = chance.randrange(max(1, x.ndim)), chance.random() < 0.7
    order = chance.sample(range(x.ndim), x.ndim)
    factor = chance.choice([n for n in (1, 2, 3, 4, 6) if x.numel() % n == 0])
    dims = order[: chance.randint(1, 2)]
    steps = [
        *[lambda v: v[first] + v[second], lambda v: v[first] * v[second].tanh()] * 3,
        lambda v: v[first].sin(),
        lambda v: v[first] * 0.5,
        lambda v: v[first].permute(order),
        lambda v: v[first].contiguous(),
        lambda v: v[first].reshape(factor, -1),
        lambda v: v[first].reshape(v[second].shape) - v[second],
        lambda v: v[first].unflatten(dim, (factor, -1)),
        lambda v: v[first].unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
        lambda v: v[first].narrow(dim, 1, x.shape[dim] // 2),
        lambda v: v[first].select(dim, -1),
        lambda v: v[first].mean(dims, keep),
        lambda v: v[first] - v[first].amax(dims, True),
        lambda v: v[first].softmax(dim),
        lambda v: torch.cat([v[first], v[second]], dim),
        lambda v: v[first] @ v[second].mT / y.shape[-1],
        lambda v: v[first].index_select(dim, torch.arange(4, device=v[0].device) % x.shape[dim]),
        lambda v: v[first] + torch.arange(x.numel(), device=v[0].device).view(x.shape) / x.numel(),
        lambda v: v[first].cumsum(dim),
    ]
    return chance.choice(steps)


def random_graph(seed, device, length=22):
    chance = random.Random(seed)
    inputs = [torch.randn(shape) + 0.3 for shape in [(6,), (4, 1), (6, 4, 2), (2, 4, 6)]]
    values, steps = list(inputs), []
    while len(steps) < length:
        step = random_step(chance, values)
        try:
            value = step(values)
        except (RuntimeError, IndexError):  # the shapes do not fit
            continue
        if 0 < value.numel() <= 2000 and 0 < value.ndim <= 5:
            values.append(value)
            steps.append(step)
    kept = [*chance.sample(range(len(inputs), len(values) - 1), 3), -1]

    def function(*values):
        values = list(values)
        for step in steps:
            values.append(step(values))
        return [values[number] for number in kept]

    from torch.fx.experimental.proxy_tensor import make_fx

    inputs = [x.to(device) for x in inputs]
    return make_fx(function)(*inputs), inputs


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_and_its_gradients(compiler, seed):
    function, inputs = random_graph(seed, compiler.device)
    inputs = [x.requires_grad_() for x in inputs]

    def outcome(function):
        results = function(*inputs)
        return results, torch.autograd.grad(
            sum(y.cos().sum() for y in results), inputs, materialize_grads=True
        )

    torch.testing.assert_close(outcome(compiler(function)), outcome(function), rtol=1e-3, atol=1e-4)
    assert compiler.calls


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 4])
def test_a_random_graph_on_the_simulator(compiler_on, seed):
    function, inputs = random_graph(1000 + seed, "cpu")
    torch.testing.assert_close(compiler_on("sim")(function)(*inputs), function(*inputs), rtol=1e-4, atol=1e-5)


def test_the_name_works_with_no_import_where_tilec_is_installed(child_environment, tmp_path, examples):
    metadata = tmp_path / "tilec-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: tilec\nVersion: 0\n")
    project = tomllib.loads((examples.parent / "pyproject.toml").read_text())["project"]
    entry = project["entry-points"]["torch_dynamo_backends"]["tilec"]
    (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\ntilec = {entry}\n")
    script = "import torch; print(torch.compile(lambda x: x * 2, backend='tilec')(torch.ones(2)).tolist())"
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=child_environment, cwd=tmp_path, text=True
    )
    assert printed == "[2.0, 2.0]\n"


def test_a_loss_keeps_no_log_softmax(compiler):
    x = torch.randn(2, 32, 100).to(compiler.device, torch.bfloat16).requires_grad_()
    labels = torch.randint(100, (64,), device=compiler.device)
    loss = lambda x: F.cross_entropy(x.float().flatten(0, 1), labels)  # noqa: E731
    torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y, x)) for f in (compiler(loss), loss)))
    assert not re.search(r"f32\[[^]]*,", compiler.source)


def test_kernels_that_differ_in_one_detail_are_not_shared(compiler):
    def function(a, b, c):
        return (
            a * 0.0,
            a * -0.0,
            a - b,
            b - a,
            a - a,
            a.clamp_min(1),
            a.clamp_max(1),
            a.T - b,
            c * 0.0,
            b**2,
            b**3,
        )

    inputs = [torch.arange(16.0, device=compiler.device).view(4, 4) * n for n in (1, 2, 3)]
    for got, expected in zip(compiler(function)(*inputs), function(*inputs), strict=True):
        assert torch.equal(got.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_norms_backward_pass_reads_its_rows_once(compiler_with_sim, dynamic):
    compiler = compiler_with_sim
    shapes = [(1100, 16), (16, 16), (16,), (16,), (16,)]
    inputs = [torch.randn(shape, device=compiler.device, requires_grad=True) for shape in shapes]
    dy = torch.randn_like(inputs[0])
    if dynamic:
        torch._dynamo.mark_dynamic(inputs[0], 0)
    function = lambda x, w, b, gain, shift: F.layer_norm(F.linear(x, w, b), [16], gain, shift)  # noqa: E731
    gradients = [torch.autograd.grad(f(*inputs), inputs[2:], dy) for f in (compiler(function), function)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert [name.split("_")[0] for name in compiler.reports[1].calls] == ["layer", "mm", "mm"]


def test_a_total_over_unmerged_dimensions_goes_by_rows(compiler):
    x, w = (torch.randint(3, shape, device=compiler.device) for shape in [(2, 512, 1024), (512, 1024)])
    assert compiler(lambda x, w: (x * w).sum())(x, w) == (x * w).sum()
    assert len(compiler.calls) == 2


@pytest.mark.parametrize(("reduction", "weighted"), [("mean", True), ("sum", False), ("none", True)])
def test_a_cross_entropys_gradient_is_elementwise(compiler, reduction, weighted):
    x = torch.randn(6, 10, device=compiler.device, requires_grad=True)
    labels = torch.tensor([3, 9, 2, 0, 2, 5], device=compiler.device)
    weight = torch.rand(10, device=compiler.device) if weighted else None
    loss = lambda x: F.cross_entropy(x, labels, weight, ignore_index=2, reduction=reduction)  # noqa: E731
    torch.testing.assert_close(*(torch.autograd.grad(f(x).square().sum(), x) for f in (compiler(loss), loss)))
    assert "sum(" not in str(compiler.reports[1])


def test_gathered_rows_are_computed_where_they_are_summed(compiler_with_sim):
    compiler = compiler_with_sim
    x, w = (torch.randn(shape, device=compiler.device) for shape in [(24, 64), (24, 1)])
    order = torch.randperm(24, device=compiler.device)
    function = lambda x, w, order: (x * w)[order].view(6, 4, 64).sum(1)  # noqa: E731
    torch.testing.assert_close(compiler(function)(x, w, order), function(x, w, order))
    assert len(compiler.calls) == 1
    assert re.search(r"table\[\w+, n\]", compiler.source)


@pytest.mark.parametrize(("choices", "keys"), [(256, "u8"), (257, "i16")])
def test_positions_are_sorted_as_narrow_keys(compiler, choices, keys):
    x = torch.randn(9, choices, device=compiler.device)
    x[0, -1] = 9
    function = lambda x: x.topk(3).indices.flatten().sort(stable=True)  # noqa: E731
    torch.testing.assert_close(tuple(compiler(function)(x)), tuple(function(x)))
    assert f".to({keys})" in compiler.source
