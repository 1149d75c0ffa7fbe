"""The limits on a program. Each keeps a hostile or generated source from hanging the compiler."""

SOURCE_BYTES = 1 << 20
IR_BYTES = 64 << 20
NESTING = 50  # of brackets, blocks, imports and inlined calls
CHAIN = 200  # operators in a row
OPERATIONS = 100_000  # after inlining
CONSTANT_BITS = 128
RANK = 8
# No GPU holds a tile near this size. Smaller ones that do not fit are refused once the target is known.
TILE_ELEMENTS = 1 << 24

TOO_MANY_OPERATIONS = f"more than {OPERATIONS:,} operations after inlining, which is the limit"
TOO_MANY_OPERATIONS_HINT = "write repeated code as a `for` loop over `range`, which is not unrolled"
TOO_DEEP = f"nested more than {NESTING} deep, which is the limit"
