"""From a call's arguments to launches on a GPU or on the simulator. Nothing here imports the compiler.

From the bottom up: `driver`; `frameworks` looks at the arrays; `binding` fits them to a signature and names
the variant; `launch` works out the launches and makes them. `call` keeps all of that for the next call, which
`known_calls` finds and `fast_call` makes quick. `gpu`, `sim` and `ref` are the backends, and `xla` stands
between them and JAX.
"""
