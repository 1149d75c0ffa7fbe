"""Random well-typed programs, run on `ref` and as PTX. See docs/fuzzing.md."""
