"""Passes that decide what a multiprocessor does: instructions, layouts, roles, memory and barriers."""
