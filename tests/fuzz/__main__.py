"""Runs many programs, and prints each one that fails, ready to be kept in `test_fuzz_findings.py`.

A quarter are spellings and the rest mutants, and one in twenty goes through inductor. With --rules, a program that a
legality rule declined runs again without that rule, until each rule has one that then fails.
"""

import argparse
import faulthandler
import sys
from collections import Counter
from dataclasses import replace
from unittest import mock

from helpers.offline import also_lowering
from helpers.support import DEVICE

from fusepass.kernels.trimul import config
from fuzz.oracle import check
from fuzz.rules import RULES, refusing, without
from fuzz.spellings import SPELLINGS
from fuzz.strategy import drawn, programs

SHARES = {(False, False): 24, (False, True): 1, (True, False): 71, (True, True): 4}  # by `edited` and `inductor`


def attempt(program):
    """What became of it, and the error if it failed."""
    try:
        report = check(program)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {str(error).strip()[:400]}"
    return "torch's own fault" if report is None else "fused" if report.fused else "left alone", None


def fails_without(name, program):
    if name.startswith("check_overwrite") and "inductor" not in program.modes:  # those rules are for its faults
        program = replace(program, modes=f"{program.modes} inductor".strip())
    with without(name):
        error = attempt(program)[1]
    if error:
        print(f"# without the rule {name!r}: {error}\n{program}", flush=True)
    return bool(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patterns", nargs="+", choices=SPELLINGS, default=list(SPELLINGS))
    parser.add_argument("--rules", action="store_true")
    cli, counts, declined, uncaught = parser.parse_args(), Counter(), Counter(), set(RULES)
    faulthandler.enable()
    if DEVICE == "cpu":  # the interpreter's time goes by the number of programs
        mock.patch.object(config, "_tokens", lambda *args: 256).start()
    for pattern in cli.patterns:
        for kind, share in SHARES.items():
            for program in drawn(programs(pattern, *kind), cli.seed, cli.programs * share // 100 // len(cli.patterns)):
                with refusing() as names:
                    outcome, error = attempt(program)
                counts[pattern, program.edit or "spelling", outcome] += 1
                if error or outcome == "torch's own fault":
                    print(f"# {outcome}: {error}\n{program}", flush=True)
                declined.update(names)
                if cli.rules and not error:
                    uncaught -= {name for name in sorted(names & uncaught) if fails_without(name, program)}
    for axis in range(3):
        print(dict(sum((Counter({key[axis]: count}) for key, count in counts.items()), Counter())))
    if cli.rules:
        print("Rules that no program needed, and how many each declined:", {n: declined[n] for n in sorted(uncaught)})
    return any(outcome == "failed" for _, _, outcome in counts)


if __name__ == "__main__":
    with also_lowering(90):
        sys.exit(main())
