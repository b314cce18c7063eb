"""The hypothesis strategy, and seeded settings for it."""

from dataclasses import replace

import hypothesis
from helpers.layouts import LAYOUTS
from hypothesis import strategies

from fuzz.edits import EDITS, SDPA_EDITS, Editor
from fuzz.oracle import eager_accepts
from fuzz.program import Program
from fuzz.spellings import SPELLINGS
from fuzz.writer import Writer


@strategies.composite
def programs(draw, pattern, edited, inductor=False):
    """Only those that eager runs."""
    w = Writer(draw)
    SPELLINGS[pattern](w)
    dtype = w.one("float32", "float32", "bfloat16", "float16")
    modes = {"dynamic": w.sometimes(6), "autocast": dtype == "float32" and w.sometimes(6), "inductor": inductor}
    modes["sdpa"] = pattern == "attention" and "16" in dtype and w.sometimes()
    modes["large"] = pattern == "sdpa" and w.sometimes()
    program = Program(
        pattern,
        " ".join(f"{letter}={size}" for letter, size in w.numbers.items()),
        "; ".join(w.inputs),
        "\n".join(w.lines),
        dtype,
        gradients=w.one(*LAYOUTS) if w.sometimes() else "",
        modes=" ".join(mode for mode, on in modes.items() if on),
    )
    hypothesis.assume(eager_accepts(program))
    if not edited:
        return program
    edit = w.one(*EDITS, *SDPA_EDITS * 3 * (pattern == "sdpa"))
    program = replace(program, body=program.body.replace("empty_like", "zeros_like"))  # rows may now stay unwritten
    unchanged = Editor(program, w).done()
    for _ in range(4):
        if (mutant := edit(Editor(program, w))) != unchanged and eager_accepts(mutant):
            return replace(mutant, edit=edit.__name__)
    return hypothesis.reject()


def seeded(seed, count, **more):
    """A decorator for a function that has `given`."""
    how = {"database": None, "deadline": None, "suppress_health_check": list(hypothesis.HealthCheck), **more}
    return lambda test: hypothesis.seed(seed)(hypothesis.settings(max_examples=count, **how)(test))


def drawn(strategy, seed, count):
    """So many different programs. Hypothesis follows each with near copies, which are thinned out."""
    found = {}

    while len(found) < 3 * count:

        @seeded(f"{seed} {len(found)}", 3 * count + 10, phases=[hypothesis.Phase.generate])
        @hypothesis.given(strategy)
        def collect(program):
            found[program] = None

        collect()
    return list(found)[::-3][:count]
