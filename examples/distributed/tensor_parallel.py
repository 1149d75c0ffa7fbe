"""An MLP whose hidden units are dealt out to processes. tilec computes, and torch.distributed adds up.

    torchrun --standalone --nproc-per-node gpu examples/distributed/tensor_parallel.py
    torchrun --standalone --nproc-per-node 2 examples/distributed/tensor_parallel.py --device cpu

With GPUs each process takes one, and NCCL carries the sum. On the CPU, gloo does, and kernels run on `ref`.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tilec

LAYERS = tilec.load(Path(__file__).with_name("layers.tile"))
TOLERANCE = 2**-6  # of the largest output: two roundings to bf16


class ParallelMlp:
    """This process's columns of the first weight, and the same rows of the second."""

    def __init__(self, weights: list[torch.Tensor], device: torch.device) -> None:
        w_up, b_up, w_down, b_down = weights

        def share(whole: torch.Tensor, axis: int) -> torch.Tensor:
            return whole.tensor_split(dist.get_world_size(), axis)[dist.get_rank()].contiguous().to(device)

        self.w_up, self.b_up, self.w_down = share(w_up, 1), share(b_up, 0), share(w_down, 0)
        self.b_down = b_down.to(device)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        part = LAYERS.down(LAYERS.up(x, self.w_up, self.b_up), self.w_down)
        # Kernels run on PyTorch's current stream, which the collective waits for and then holds back.
        dist.all_reduce(part)
        return LAYERS.finish(part, self.b_down)


def problem(tokens: int, width: int, hidden: int) -> list[torch.Tensor]:
    """The input and the whole weights, the same in every process."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(tokens, width), (width, hidden), (hidden,), (hidden, width), (width,)]
    scales = [1, width**-0.5, 1, hidden**-0.5, 1]
    return [
        (torch.randn(shape, generator=generator) * scale).bfloat16() for shape, scale in zip(shapes, scales)
    ]


def whole_mlp(*tensors: torch.Tensor) -> torch.Tensor:
    x, w_up, b_up, w_down, b_down = (tensor.float() for tensor in tensors)
    return torch.nn.functional.gelu(x @ w_up + b_up) @ w_down + b_down


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--hidden", type=int, default=2048)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    if min(options.tokens, options.width, options.hidden) < 1:
        parser.error("the sizes must be positive")
    if options.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            parser.error(f"each process needs a GPU of its own, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    x, *weights = problem(options.tokens, options.width, options.hidden)
    y = ParallelMlp(weights, device)(x.to(device))

    expected = whole_mlp(x, *weights).to(device)
    error = ((y - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf)
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        where = f"{dist.get_world_size()} × {device.type} over {dist.get_backend()}"
        print(f"{where}: the worst error is {error.item():.2e} of the largest output")
    dist.destroy_process_group()
    if error > TOLERANCE:
        sys.exit("that is more than rounding explains")


if __name__ == "__main__":
    main()
