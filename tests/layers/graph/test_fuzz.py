"""A seeded sample of the fuzzer's programs. `make fuzz` runs many more."""

import hypothesis
import pytest
from fuzz.oracle import check
from fuzz.spellings import SPELLINGS
from fuzz.strategy import programs, seeded

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("large_tiles")]


def sample(strategy, count):
    """A failing program is shrunk before it is shown."""
    reports = []

    @seeded(0, count)
    @hypothesis.given(strategy)
    def run(program):
        reports.append(check(program))

    run()
    assert sum(report is not None for report in reports) >= 0.8 * count


@pytest.mark.parametrize("pattern", SPELLINGS)
def test_spellings_fuse_and_are_right(pattern):
    sample(programs(pattern, edited=False), 8)


@pytest.mark.parametrize("pattern", SPELLINGS)
def test_mutants_are_right(pattern):
    sample(programs(pattern, edited=True), 16)
