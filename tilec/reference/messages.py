"""What `print` and a failed `assert` say. The runtime uses this too, so that every backend says the same."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tilec.errors import ExecutionError, Place


def print_line(format: str, values: Iterable[Any]) -> None:
    print(format.format(*(str(np.asarray(value)) for value in values)))


def failed_assertion(message: str, place: Place | None = None) -> ExecutionError:
    return ExecutionError(f"assertion failed: {message}", place)
