"""Orders a call's launches with the work of array owners that use other streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tilec.errors import ArgumentError
from tilec.runtime import driver
from tilec.runtime.binding.arguments import Binding
from tilec.runtime.frameworks.foreign import Foreign

# Given a call's tensors, in the order of `Binding.arrays`, it surrounds the launches.
Ordering = Callable[[Sequence[Any]], contextlib.AbstractContextManager[None]]


def stream_getter(binding: Binding, named: int | None) -> Callable[[], int]:
    """The stream of the launches: the first tensor's, if its framework has a current one."""
    assert binding.gpu is not None
    if named is not None and not isinstance(binding.framework, Foreign):
        raise ArgumentError(
            "the option `stream` is not for PyTorch's, CuPy's or JAX's arrays, which bring their own",
            hint="make the stream current in that framework instead",
        )
    if binding.framework.has_streams:
        return binding.framework.stream_getter(binding.gpu)
    return lambda: named or driver.DEFAULT_STREAM


def ordering(binding: Binding, named: int | None) -> Ordering | None:
    """None if all tensors live on the stream of the launches."""
    gpu, frameworks = binding.gpu, [array.framework for array in binding.arrays.values()]
    if gpu is None or (binding.framework.has_streams and len(set(map(type, frameworks))) == 1):
        return None
    device, current_stream = driver.opened_device(gpu), stream_getter(binding, named)

    @contextlib.contextmanager
    def ordered(arrays: Sequence[Any]) -> Iterator[None]:
        stream = current_stream()
        owners = {framework.hand_over(array, gpu, stream) for framework, array in zip(frameworks, arrays)}
        others = [owner for owner in owners if owner is not None and owner != stream]
        with device.activated():
            for other in others:
                device.make_wait(stream, other)
            yield
            for other in others:
                device.make_wait(other, stream)
            # An owner whose stream we do not know could read too early, or give the memory to another array.
            if None in owners and named is None and not device.is_capturing(stream):
                device.synchronize(stream)

    return ordered
