"""What tilec needs of the operating system: whole files, forks and Ctrl-C."""
