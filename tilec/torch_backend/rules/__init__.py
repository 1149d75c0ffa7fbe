"""What each PyTorch operator becomes. Importing these modules fills the recorder's tables."""

from tilec.torch_backend.rules import (  # noqa: F401
    attention,
    borrowed,
    convolutions,
    creation,
    elementwise,
    flex,
    lists,
    matmuls,
    moments,
    movement,
    pooling,
    reductions,
    rows,
    scatters,
)
