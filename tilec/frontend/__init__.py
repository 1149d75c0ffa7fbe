"""From the text of a .tile file to the tile dialect.

`source`, `lexer` and `parser` make the syntax `tree`; `files` resolves imports; `declarations` reads the
kernels' parameters. `lowering` checks a kernel and builds its IR, with the built-in functions of `library`.
"""

from tilec.frontend.program import Program, load_file, load_source

__all__ = ["Program", "load_file", "load_source"]
