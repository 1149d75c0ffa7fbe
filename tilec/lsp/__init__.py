"""The language server. Only `server` needs pygls.

`analysis` runs the frontend on a buffer, and `names` finds what a name refers to. `queries` answers from the
two. `decisions` is the process that compiles a kernel to explain it.
"""
