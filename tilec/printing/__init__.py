"""From the tile dialect back to source, for a person to read, keep and edit.

`structure` turns operations into statements, with terms from `expressions` and `accesses`; `variables` picks
the terms that get a variable; and `writing` names them. The source compiles to the same answers.
"""

from tilec.printing.kernels import print_kernels

__all__ = ["print_kernels"]
