import pytest

from tests.simulator import harness


@pytest.fixture
def run_on_gpu():
    if not harness.gpu_is_hopper():
        pytest.skip("the simulator's tests are written for an sm_90 GPU")
    return harness.run_on_gpu


@pytest.fixture(params=["sim", pytest.param("gpu", marks=pytest.mark.gpu)])
def run(request):
    """Holds the simulator and the hardware to the same expectation."""
    if request.param == "sim":
        return harness.assemble_and_simulate
    return request.getfixturevalue("run_on_gpu")
