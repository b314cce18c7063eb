"""The cases of all fusions together.

As a script it runs the scenarios whose names start as given, and prints the kernels that they launched.
"""

import importlib
import sys
from unittest import mock

import pytest

from fusepass.kernels.runtime import launch_plan
from fusepass.patterns import FUSIONS
from helpers.memory import separate_workspaces

_CASES = [importlib.import_module(f"helpers.cases.{name}") for name in FUSIONS]
SCENARIOS = [scenario for cases in _CASES for scenario in cases.SCENARIOS]
SWEEPS = {name: sweep for cases in _CASES for name, sweep in cases.SWEEPS.items()}
DESCRIPTIONS = {kernel: describe for cases in _CASES for kernel, describe in cases.DESCRIPTIONS.items()}
every_scenario = pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)


def main(prefix):
    names, launch = set(), launch_plan.launch_through_triton

    def noting(kernel, *args, **options):
        names.add(kernel.__name__)
        return launch(kernel, *args, **options)

    with mock.patch.object(launch_plan, "launch_through_triton", noting), separate_workspaces():
        for scenario in (scenario for scenario in SCENARIOS if scenario.name.startswith(prefix)):
            with scenario.running() as function:
                assert all(x.isfinite().all() for x in scenario.step(function, scenario.tensors()))
    print("launched:", *sorted(names))


if __name__ == "__main__":
    main(sys.argv[1])
