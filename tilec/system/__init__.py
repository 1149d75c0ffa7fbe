"""What tilec needs of the operating system: whole files, forks, Ctrl-C and a deep stack."""
