"""`python -m tilec` is the `tilec` command."""

from tilec.cli import main

main(prog_name="tilec")
