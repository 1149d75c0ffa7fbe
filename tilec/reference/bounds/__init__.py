"""`ref` in f64 with true functions, on intervals: what every right build of a program may give.

Each float is an interval about its exact value, which each operation widens by what the manual's "Accuracy"
allows it. An integer or a truth value is an interval only where a rounding can change it.
"""
