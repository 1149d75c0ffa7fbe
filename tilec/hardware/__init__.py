"""What each GPU can do, and how fast: targets, cards and their limits, as data."""
