"""From a call's arguments to launches on a GPU or on the simulator.

In the order of a call: `frameworks` looks at the arrays, `arguments` binds them to a signature, `variants`
says which binary they need, `schedule` works out its launches, and `gpu` or `sim` makes them. `call` keeps
all of that for the next call, which `known_calls` finds and `shortcut`, `varying` and `launching` make quick.
`xla` stands between JAX and the backends. Nothing here imports the compiler.
"""
