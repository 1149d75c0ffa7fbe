"""The fast call for a repeated call on PyTorch's tensors must notice every way in which a call differs."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from ml_dtypes import bfloat16

import tilec
from tilec.runtime.fast_call import MISS

torch = pytest.importorskip("torch")


def warmed(kernel, *positional, **keywords):
    kernel = kernel.using()
    for _ in range(2):
        kernel(*positional, **keywords)
    return kernel


def test_a_repeated_call_takes_the_fast_call_and_keeps_no_tensor(kernels, device):
    x = torch.rand(4, 4, device=device)
    add, first = warmed(kernels.add, x, x), weakref.ref(x)
    add._calls.run = None
    x = x + 1
    assert torch.equal(add(x, x), 2 * x) and first() is None


def test_each_of_many_shapes_keeps_its_fast_call(kernels, device, monkeypatch):
    scale, vectors = kernels.scale.using(), [torch.rand(n, device=device) for n in range(1, 16)]
    for number in range(3):
        if number == 2:
            monkeypatch.setattr("tilec.runtime.known_calls.glance", None)
        assert all(torch.equal(scale(x), 2 * x) for x in vectors)


def test_an_address_that_is_aligned_otherwise_misses_the_fast_call(kernels):
    whole = torch.rand(16)
    for usual, other in [(0, 1), (1, 0), (1, 2)]:
        fast_call = warmed(kernels.scale, whole[usual : usual + 8])._calls.latest
        assert fast_call((whole[usual + 4 : usual + 12],), {}) is not MISS
        assert fast_call((whole[other : other + 8],), {}) is MISS


def test_other_tensors_get_their_own_launches(kernels, device):
    whole = torch.rand(64, device=device)
    x = whole[:16].view(4, 4)
    for other in (x.T, x[:3], x.double(), whole[1:17].view(4, 4), torch.nn.Parameter(x), x[:0]):
        assert torch.equal(warmed(kernels.add, x, x)(other, other), 2 * other)


def test_what_was_refused_still_is(kernels, device):
    whole = torch.rand(64, device=device)
    x, y = whole[:16].view(4, 4), whole[16:32].view(4, 4)
    add, freed = warmed(kernels.add, x, x, y=y), x.clone()
    freed.untyped_storage().resize_(0)
    for positional, keywords, message in [
        ((x, x), {"y": whole[12:28].view(4, 4)}, "overlaps"),
        ((y, y), {"y": whole[4:20].view(4, 4)}, "overlaps"),
        ((x, x._neg_view()), {"y": y}, "not a plain"),
        ((x, x.to("meta")), {"y": y}, "not a plain"),
        ((x, freed), {"y": y}, "not a plain"),
        ((x, 1), {"y": y}, "must be an array"),
        ((x, x), {"w": y}, "no parameter"),
        ((x, x, y), {}, "takes 2 positional"),
    ]:
        with pytest.raises(tilec.ArgumentError, match=message):
            add(*positional, **keywords)


def test_other_scalars_are_noticed(kernels, device):
    x = torch.ones(4, device=device)
    scale = kernels.scale.using()
    for by in (0.0, -0.0, bfloat16(0.0), bfloat16(-0.0), 3, 3.5, True, float("inf")):
        for _ in range(3):
            assert repr(scale(x, by)[0].item()) == repr(float(by))
    with pytest.raises(tilec.ArgumentError, match=r"cannot hold 1e\+60"):
        scale(x, 1e60)
    with pytest.raises(tilec.ArgumentError, match=r"must be an integer, not 4\.0"):
        warmed(kernels.reverse_start, x, 4)(x, 4.0)


def test_threads_share_a_kernel(kernels, device):
    def work(number):
        x = torch.full((4 + number % 2,), float(number), device=device)
        results = [kernels.rotate4(x) for _ in range(300 if device == "cuda" else 5)]
        return all(torch.equal(y, x) for y in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


def test_a_model_that_holds_a_kernel_can_be_copied(kernels):
    model = torch.nn.Module()
    model.scale, model.kernels = kernels.scale, kernels
    assert copy.deepcopy(model).scale(torch.ones(1)).item() == 2
