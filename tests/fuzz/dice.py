"""The generator's only source of choices, so that either Hypothesis or a seed can drive it."""

import random


class Dice:
    """Hypothesis shrinks towards 0, so the plainest option of each choice comes first."""

    def __init__(self, below):
        self.below = below

    @staticmethod
    def seeded(seed):
        generator = random.Random(seed)
        return Dice(lambda count: int(generator.random() * count))

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def chance(self, percent):
        return self.below(100) >= 100 - percent

    def pick(self, options):
        return options[self.below(len(options))]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.below(len(left))) for _ in range(len(left))]
