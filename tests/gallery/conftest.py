import numpy as np
import pytest

from tests.gallery.harness import TARGETS, Gallery
from tilec.reference import FIRST_TILING, SECOND_TILING


@pytest.fixture(params=TARGETS)
def gallery(request, backend):
    if backend == "ref":  # it has no target, so its two runs differ in their tile sizes
        tiling = FIRST_TILING if request.param == TARGETS[0] else SECOND_TILING
        return Gallery({"backend": backend, "tile_size": tiling})
    return Gallery({"backend": backend, "target": request.param})


@pytest.fixture
def random():
    return np.random.default_rng(0)
