"""Errors as values."""

import importlib
import json
import pickle

import numpy as np
import pytest

import tilec


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


def test_an_error_is_data_and_nothing_is_printed(kernels, capfd):
    x = -np.ones(3, np.float32)
    failures = {
        "compile": lambda: tilec.loads("kernel k(x: f32[N]):\n    grid:\n        y = z\n", "k.tile").k(x),
        "argument": lambda: kernels.scale(x, "two"),
        "execution": lambda: kernels.positions.using(backend="sim", check=True)(x),
    }
    for kind, fail in failures.items():
        with pytest.raises(tilec.Error) as caught:
            fail()
        error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), copy.place, str(copy)) == (type(error), error.place, str(error))
        data = json.loads(json.dumps(copy.as_dict()))
        assert (data["kind"], data["message"], data["line"]) == (kind, error.message, error.place.line)
    assert capfd.readouterr() == ("", "")


def test_every_class_of_error_can_be_pickled_whatever_it_is_made_from():
    for module in ("tilec.compiler", "tilec.simulator"):
        importlib.import_module(module)
    for kind in descendants(tilec.Error):
        error = kind.__new__(kind)
        tilec.Error.__init__(error, "why", hint="how")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), copy.args, copy.as_dict()) == (kind, ("why",), error.as_dict())


def test_an_output_too_large_for_the_host_is_an_error():
    count = tilec.loads("kernel count(out y: i8[N]):\n    grid:\n        y[0] = 1\n").count
    with pytest.raises(tilec.ArgumentError, match="no memory"):
        count(N=1 << 60)


@pytest.mark.parametrize("backend", [None, pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_call_that_fails_leaves_host_arrays_as_they_were(backend):
    source = """\
kernel f(inout total: f32[N], x: f32[N], out y: f32[N]):
    grid n in tiles(N):
        total[n] += 1
        y[n] = 5
    grid:
        assert x[0] > 0, "low"
"""
    f, whole = tilec.loads(source).f.using(backend=backend, check=True), np.arange(8, dtype=np.float32)
    with pytest.raises(tilec.ExecutionError, match="low"):
        f(whole[::2], np.zeros(4, np.float32), y=whole[::-2])
    assert whole.tolist() == list(range(8))
    f(whole[::2], np.ones(4, np.float32), y=whole[::-2])
    assert whole.tolist() == [1, 5, 3, 5, 5, 5, 7, 5]
