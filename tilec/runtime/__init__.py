"""From a call's arguments to launches on a GPU or on the simulator.

In the order of a call: `frameworks` looks at the arrays, `arguments` binds them to a signature, `variants`
says which binary they need, `schedule` works out its launches, and `gpu` or `sim` makes them. `call` keeps
all of that for the next call. Nothing here imports the compiler.
"""
