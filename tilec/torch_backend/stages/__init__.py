"""The kinds of stage that a kernel is made of. Each writes its own `grid`."""
