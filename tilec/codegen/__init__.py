"""The sm dialect as PTX, and the kernel's body as a launch plan."""
