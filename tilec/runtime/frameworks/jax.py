"""JAX's arrays and tracers, as XLA will hand them to `runtime.xla`: row-major, at addresses not yet known."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from tilec.errors import ArgumentError
from tilec.runtime.frameworks.base import Array, Framework, element_type
from tilec.runtime.frameworks.strided import Strided


class Jax(Framework):
    module_name = "jax"

    @staticmethod
    def owns(jax: Any, kind: type) -> bool:
        return issubclass(kind, jax.Array | jax.core.Tracer)

    def __init__(self, jax: Any) -> None:
        self.module = jax

    def _devices(self, array: Any) -> tuple[Any, ...]:
        """A tracer does not tell, and is taken to be on the default device."""
        jax = self.module
        if not isinstance(array, jax.core.Tracer):
            return () if array.is_deleted() else tuple(array.devices())
        chosen = jax.config.jax_default_device
        return (chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0],)

    def glance(self, array: Any) -> tuple[int, Hashable]:
        return 0, (self, array.dtype, array.shape, self._devices(array))

    def describe(self, name: str, array: Any) -> Array:
        devices = self._devices(array)
        if len(devices) > 1:
            raise ArgumentError(
                f"`{name}` is on {len(devices)} devices", hint="call the kernel in `jax.shard_map`"
            )
        if (device := next(iter(devices), None)) is None:
            raise ArgumentError(f"`{name}` was deleted or donated")
        if device.platform not in ("cpu", "gpu"):
            raise ArgumentError(f"`{name}` is on a {device.platform}, not on a CPU or a GPU")
        if not all(isinstance(length, int) for length in array.shape):
            raise ArgumentError(f"`{name}` has the symbolic shape {array.shape}")
        gpu = device.local_hardware_id if device.platform == "gpu" else None
        return Array(Strided.row_major(element_type(name, array.dtype), array.shape), 0, True, self, gpu)

    def address(self, array: Any) -> int:
        if isinstance(array, self.module.core.Tracer):
            raise ArgumentError("a traced array has no values yet", hint="do this outside `jax.jit`")
        return array.block_until_ready().unsafe_buffer_pointer()
