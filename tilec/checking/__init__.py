"""Whether a pass keeps a kernel's answer, and which pass loses it. The names in `__all__` are public."""

from tilec.checking.bisecting import Verdict, bisect
from tilec.checking.one_pass import check_pass

__all__ = ["Verdict", "bisect", "check_pass"]
