"""The tensor-parallel example under torchrun. Its processes talk over the loopback interface alone."""

import importlib.util
import re
import subprocess
import sys

import pytest

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize(
    ("processes", "words", "where"),
    [
        (2, "--device cpu --tokens 20 --width 48 --hidden 101", "2 × cpu over gloo"),  # unequal shares
        pytest.param(1, "--device cuda", "1 × cuda over nccl", marks=pytest.mark.gpu),
    ],
    ids=["gloo", "nccl"],
)
def test_the_shares_add_up_to_the_whole_mlp(examples, child_environment, processes, words, where):
    script = examples / "distributed/tensor_parallel.py"
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={processes}", script, *words.split()]
    done = subprocess.run(
        command, env=child_environment | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert 0 < float(re.search(rf"{where}: the worst error is (\S+)", done.stdout)[1]) < 2**-7
