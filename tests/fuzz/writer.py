"""Makes choices through hypothesis, and collects a program's inputs and lines."""

from helpers.layouts import LAYOUTS
from hypothesis import strategies


class Dice:
    """A failing program shrinks towards the first option of every choice."""

    def __init__(self, draw):
        self._draw = draw

    def one(self, *options):
        """By coin flips: hypothesis mixes the constants of all loaded modules into integers, and a seed would drift."""
        flips = [self._draw(strategies.booleans()) for _ in range((len(options) - 1).bit_length() + 2)]
        return options[sum(flip << n for n, flip in enumerate(reversed(flips))) * len(options) >> len(flips)]

    def sometimes(self, one_in=2):
        return self.one(*[False] * (one_in - 1), True)

    def shuffled(self, items):
        left = list(items)
        return [left.pop(self.one(*range(len(left)))) for _ in items]


class Writer(Dice):
    def __init__(self, draw):
        super().__init__(draw)
        self.numbers, self.inputs, self.lines = {}, [], []

    def sizes(self, **distinct):
        """With all sizes equal, a wrong axis is still a valid program."""
        self.numbers |= dict.fromkeys(distinct, 4) if self.sometimes() else distinct

    def tensor(self, name, shape, words="", written=False):
        """Gives its name."""
        layout = self.one(*LAYOUTS[1 : -1 if written else None]) if self.sometimes(4) else ""
        words = " ".join(filter(None, [words, layout]))
        self.inputs.append(f"{name}: {shape}" + f" | {words}" * bool(words))
        return name

    def line(self, *options):
        """Writes one of them. A semicolon starts a new line."""
        self.lines += filter(None, self.one(*options).split("; "))

    def times(self, a, b):
        return self.one(f"({a}) * ({b})", f"({b}) * ({a})", f"torch.mul({a}, {b})", f"({a}).mul({b})")

    def plus(self, a, b):
        return self.one(f"({a}) + ({b})", f"({b}) + ({a})", f"torch.add({a}, {b})", f"({a}).add({b})")
