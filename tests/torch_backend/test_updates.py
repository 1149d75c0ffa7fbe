"""Inputs that a graph mutates, and the mode that replays CUDA graphs."""

import os
import random

import pytest

torch = pytest.importorskip("torch")
from torch.utils._pytree import tree_map_only  # noqa: E402

F = torch.nn.functional


def agree(compiler, function, *arguments):
    """In the results, and in the inputs afterwards."""
    ours, theirs = (
        tree_map_only(torch.Tensor, lambda x: x.to(compiler.device, copy=True), arguments) for _ in "ab"
    )
    torch.testing.assert_close((compiler(function)(*ours), ours), (function(*theirs), theirs))


def by_index(cache, new, at):
    cache[1].index_copy_(1, at, new)


def by_put(cache, new, at):
    cache[1, :, at] = new


def by_slices(cache, new, at):
    cache[0, :2, 5:6] = new[:2]
    cache[1, 1:, 7:8] = new[1:]


@pytest.mark.parametrize("update", [by_index, by_put, by_slices])
def test_an_update_writes_only_what_is_new(compiler_with_sim, update):
    def step(cache, new, at):
        update(cache, new * 2, at)
        return cache.sum(2)

    agree(compiler_with_sim, step, torch.randn(2, 3, 64, 8), torch.randn(3, 1, 8), torch.tensor([9]))
    assert compiler_with_sim.left == {}
    assert not [name for name in compiler_with_sim.calls if name.startswith("copy")]
    assert len(compiler_with_sim.calls) == (3 if update is by_slices else 2)


def test_old_values_are_read_before_they_are_overwritten(compiler):
    def tangle(a, b, c, d, e):
        late = a.flip(0)
        a[1:] = a[:-1].clone()
        b.copy_(b.T + 1)
        kept = c.clone()
        c.copy_(d * 2)
        d.copy_(kept)
        before = e * 3
        e[0] = 7
        return late @ a, before + e, e

    agree(compiler, tangle, *(torch.randn(6, 6) for _ in range(5)))


def test_a_result_that_is_also_copied_into_an_input_stays_apart_from_it(compiler):
    x = torch.zeros(4, device=compiler.device)
    y, same = compiler(lambda x: (y := x + 1, x.copy_(y)))(x)
    x += 1
    assert (y.tolist(), same.tolist()) == ([1] * 4, [2] * 4)


def test_running_statistics_are_updated_in_training(compiler):
    layers = [torch.nn.BatchNorm1d(3, device=compiler.device) for _ in "ab"]
    x = torch.randn(5, 3, device=compiler.device, requires_grad=True)
    gradients = [torch.autograd.grad(f(x).exp().sum(), x) for f in (compiler(layers[0]), layers[1])]
    torch.testing.assert_close(
        *zip(gradients, (layer.state_dict() for layer in layers)), rtol=1e-4, atol=1e-5
    )


def test_an_optimiser_updates_each_parameter_in_one_kernel(compiler):
    def trained(compile):
        torch.manual_seed(0)
        parameters = [torch.randn(shape, device=compiler.device) for shape in [(5, 7), (9,)]]
        optimiser = torch.optim.AdamW(parameters, lr=0.1, foreach=True)
        step = compile(optimiser.step)
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = torch.randn_like(parameter)
            step()
        return parameters

    torch.testing.assert_close(
        trained(lambda step: compiler(step, fullgraph=False)), trained(lambda step: step)
    )
    assert compiler.left == {}
    sources = [text for report in compiler.reports for text in report.kernels.values()]
    assert sum(text.count("inout") >= 3 for text in sources) == 2  # a parameter and its two moments


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_pytorchs_modes_are_taken_on_the_cpu(compiler_on, mode):
    assert torch.compile(lambda x: x + 1, backend="tilec", mode=mode)(torch.ones(2)).tolist() == [2, 2]


@pytest.fixture
def replays(compiler_on, monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph))[1]
    )
    return graphs


@pytest.mark.gpu
def test_reduce_overhead_replays_a_step_that_updates_a_cache(replays):
    def step(cache, table, ids, at):
        cache.index_copy_(0, at, F.embedding(ids, table).softmax(-1))
        return cache.sum(0)

    table, caches = torch.randn(9, 32, device="cuda"), [torch.zeros(8, 32, device="cuda") for _ in "ab"]
    torch._dynamo.mark_static_address(caches[0])
    compiled = torch.compile(step, backend="tilec", mode="reduce-overhead")
    for position in range(5):
        given = table, *(torch.tensor([x], device="cuda") for x in (8 - position, position))
        torch.testing.assert_close(compiled(caches[0], *given), step(caches[1], *given))
    torch.testing.assert_close(*caches)
    assert len(replays) >= 3


@pytest.mark.gpu
def test_reduce_overhead_replays_both_passes_of_training(replays):
    layer = torch.nn.Linear(32, 32, device="cuda")
    loss = lambda x: layer(x).tanh().square().mean()  # noqa: E731
    compiled = torch.compile(loss, backend="tilec", mode="reduce-overhead")
    for rows in (8, 8, 8, 8, 12, 12, 12):
        x = torch.randn(rows, 32, device="cuda")
        torch.testing.assert_close(*(torch.autograd.grad(f(x), layer.weight) for f in (compiled, loss)))
    assert len(set(replays)) >= 4  # two passes for two sizes


def with_constants_of_the_cpu(x, at):
    y = x * 2
    y[:, 0], y[at, at] = 1.5, -1
    y = y[torch.arange(3), at] * torch.tensor([1.0, 2, 3]).to(x.device) / torch.tensor(7.0).sqrt()
    return y, x.detach().bfloat16() * torch.tensor(1 + 2**-8)


def test_constants_of_the_cpu_follow_the_other_tensors(compiler_on):
    compiler = compiler_on("ref")
    x, at = torch.empty(5, 8, device="meta", requires_grad=True), torch.empty(3, device="meta").long()
    compiler(with_constants_of_the_cpu)(x, at)[0].sum().backward()
    assert "mul" in compiler.left and not compiler.taken  # it would take any work that stayed on the CPU


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_reduce_overhead_replays_a_graph_with_constants_of_the_cpu(replays, trains):
    compiled = torch.compile(with_constants_of_the_cpu, backend="tilec", mode="reduce-overhead")
    for _ in range(4):
        x, at = torch.randn(5, 8, device="cuda", requires_grad=trains), torch.randperm(5, device="cuda")[:3]
        got, expected = (f(x, at) for f in (compiled, with_constants_of_the_cpu))
        torch.testing.assert_close(got[0], expected[0])
        assert torch.equal(got[1], expected[1])
        if trains:
            torch.testing.assert_close(*(torch.autograd.grad(y[0].sum(), x) for y in (got, expected)))
    assert len(set(replays)) == 1 + trains


def random_statement(chance):
    """On four square matrices, of which the first three are inputs, and on a list of results."""
    a, b, c = (chance.randrange(4) for _ in range(3))
    i, j = chance.randrange(4), chance.randrange(4)
    statements = [
        lambda x, at, out: x[a].add_(x[b] * x[c].tanh()),
        lambda x, at, out: x[a].copy_(x[b].T.clone()),
        lambda x, at, out: x[a].copy_(x[b].softmax(i % 2)),
        lambda x, at, out: x[a][i].copy_(x[b][:, j].clone()),
        lambda x, at, out: x[a][i : i + 2, j : j + 2].copy_(x[b][:2, 2:4] + 1),
        lambda x, at, out: x[a][1:].index_copy_(i % 2, at, x[b][1:].index_select(i % 2, at - 1)),
        lambda x, at, out: x[a].index_add_(0, at, x[b][:2].clone()),
        lambda x, at, out: x[a].copy_(torch.cat([x[b][:, 3:], -x[c][:, :3]], 1) * 0.5),
        lambda x, at, out: x[a].copy_(x[b] @ x[c] / 4),
        lambda x, at, out: out.append(x[a] * 2),
        lambda x, at, out: out.append(F.pad(x[a][i:], (j, 1)).sum(0)),
        lambda x, at, out: out.append(x[a].cummax(0).values),
    ]
    return chance.choice(statements)


@pytest.mark.parametrize("seed", range(200 if os.getenv("TILEC_EXHAUSTIVE") else 4))
def test_random_updates(compiler, seed):
    chance = random.Random(seed)
    statements = [random_statement(chance) for _ in range(chance.randint(3, 8))]

    def function(a, b, c, at):
        matrices, results = [a, b, c, a + b], []
        for statement in statements:
            statement(matrices, at, results)
        return matrices[3], results

    agree(compiler, function, *(torch.randn(6, 6) for _ in range(3)), torch.tensor([3, 1]))


def test_a_slice_at_a_dynamic_position_is_written_in_place(compiler):
    def step(cache, new, position):
        cache[:2, position : position + 1] = new

    compiled, cache = compiler(step, dynamic=None), torch.zeros(3, 9, 4, device=compiler.device)
    for position in (2, 5, 7):
        compiled(cache, torch.full((2, 1, 4), position, device=cache.device).float(), position)
    assert cache.sum((0, 2)).tolist() == [0, 0, 16, 0, 0, 40, 0, 56, 0]
    assert [len(report.calls) for report in compiler.reports] == [1, 1]


@pytest.mark.parametrize("retains", [False, True])
def test_the_gradient_of_a_loss_overwrites_its_logits_unless_they_are_needed_again(compiler, retains):
    x, w = (torch.randn(rows, 8, device=compiler.device, requires_grad=True) for rows in (64, 5000))
    labels = torch.randint(5000, (64,), device=compiler.device)
    loss = lambda x, w: F.cross_entropy(x @ w.T, labels)  # noqa: E731
    got, expected = compiler(loss)(x, w), torch.autograd.grad(loss(x, w), (x, w))
    for _ in range(1 + retains):
        torch.testing.assert_close(torch.autograd.grad(got, (x, w), retain_graph=retains), expected)
    assert ("inout x" in str(compiler.reports[1])) != retains
