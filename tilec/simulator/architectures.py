"""What a `.target` allows."""

from __future__ import annotations

from dataclasses import dataclass

# By compute capability. The others have an H100's, which is also a B200's.
_SHARED_KILOBYTES = {75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}


@dataclass(frozen=True)
class Architecture:
    name: str

    @property
    def capability(self) -> int:
        return int(self.name.removeprefix("sm_").rstrip("af") or 0)

    @property
    def is_specific(self) -> bool:
        """Whether it adds the instructions that later generations need not have."""
        return self.name.endswith(("a", "f"))

    @property
    def has_tensor_memory(self) -> bool:
        return self.name == "sm_100a"

    @property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return 1024 * _SHARED_KILOBYTES.get(self.capability, 227)
