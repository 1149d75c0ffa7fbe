"""The plain data between the compiler and the runtime. It imports neither, so a warm start needs no xDSL."""
