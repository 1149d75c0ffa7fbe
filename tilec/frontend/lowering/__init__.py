"""Checks a kernel and builds its IR, in one walk over the syntax tree.

Evaluating an expression gives one of the `values`. Constants, types, tuples and functions are worked out on
the spot, which is all that inlining and compile-time `if` need; the rest becomes operations.
"""
