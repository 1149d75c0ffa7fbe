"""What the compiler decided for a call, and why. `Explanation` and the classes of `facts` are public.

Nothing is decided here a second time: the kernel is compiled as the call would compile it, and the facts are
read off the IR between the passes, the launch plan, the PTX and the assembler's report.
"""

from tilec.explaining.explanation import Explanation
from tilec.explaining.gathering import explain

__all__ = ["Explanation", "explain"]
