"""Groups a sweep's launches by configuration: a kernel with its tiles, warps, stages, register limit and arithmetic.

Launches of one configuration still differ, in their widths, biases or taps. A demand is a tuple that orders them by
how much they ask of the chip. Where no one order will do, a kernel has several measures.
"""

import functools
from typing import NamedTuple

import torch

from helpers.offline import Launch, recording
from helpers.scenarios import DESCRIPTIONS, SWEEPS


class Leader(NamedTuple):
    demand: tuple
    launch: Launch


def record(sweep, chip):
    with recording(chip) as launches, torch.no_grad():
        SWEEPS[sweep]()
    return launches


@functools.cache
def _survey(sweep, chip):
    firsts, leaders = {}, {}
    for launch in record(sweep, chip):
        firsts.setdefault(launch.name, launch)
        traits, *demands = DESCRIPTIONS[launch.name](launch)
        traits |= {name: launch.options.get(name) for name in ("num_warps", "num_stages", "maxnreg")}
        name = " ".join([launch.name, *(f"{key}={value}" for key, value in traits.items() if value is not None)])
        for measure, demand in enumerate(demands):
            if (name, measure) not in leaders or demand > leaders[name, measure].demand:
                leaders[name, measure] = Leader(demand, launch)
    return firsts, leaders


def first_launch(pattern, kernel, chip):
    firsts = (_survey(sweep, chip)[0] for sweep in SWEEPS if sweep.startswith(pattern))
    return next(launches[kernel] for launches in firsts if kernel in launches)


def by_every_measure(sweep, chip):
    """The most demanding launches, by their configuration's name and the measure's number."""
    return {key: leader.launch for key, leader in _survey(sweep, chip)[1].items()}


def every_configuration(sweep, chip):
    return {key: launch for key, launch in by_every_measure(sweep, chip).items() if key[1] == 0}


def heaviest_configurations(sweep, chip):
    """Those that no other of the same kernel outdoes."""
    leaders, most = _survey(sweep, chip)[1], {}
    launches = every_configuration(sweep, chip)
    for key, launch in launches.items():
        most[launch.name] = max(most.get(launch.name, ()), leaders[key].demand)
    return {key: launch for key, launch in launches.items() if leaders[key].demand == most[launch.name]}
