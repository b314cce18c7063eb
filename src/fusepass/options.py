"""The four options, from `options=`, from `make_backend` and from the environment, in that order of precedence."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fusepass._torch import compiler
from fusepass._torch.precision import check_precision
from fusepass.patterns import PATTERNS

PREFIX = "fusepass."
_SWITCH_WORDS = {"1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class Options:
    """The options that one graph is compiled with."""

    disable: tuple[str, ...] = ()
    precision: str | None = None  # None follows torch's setting
    force: bool = False
    interpret: bool = False
    fallback_random: bool = False  # inductor's


def _pattern_names(label: str, value: Any) -> tuple[str, ...]:
    """The patterns in a list, or in a string with commas."""
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    names = value if isinstance(value, Iterable) else [value]
    return tuple(sorted({_pattern_name(label, name) for name in names}))


def _pattern_name(label: str, name: Any) -> str:
    """The name as it was registered. Letter case counts only between patterns that differ in nothing else."""
    alike = [known for known in PATTERNS if isinstance(name, str) and known.lower() == name.lower()]
    if not alike:
        raise ValueError(f"{label}: unknown pattern {name!r}; the patterns are {', '.join(PATTERNS)}")
    return name if name in alike else alike[0]


def _precision(label: str, value: Any) -> str:
    return check_precision(label, value.lower() if isinstance(value, str) else value)


def _switch(label: str, value: Any) -> bool:
    word = str(value).lower() if isinstance(value, str | int) else None
    if word not in _SWITCH_WORDS:
        raise ValueError(f"{label} must be True or False (or 1 or 0), not {value!r}")
    return _SWITCH_WORDS[word]


# Each takes the option's name as the user spelled it, for its error, and a value in any letter case.
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "disable": _pattern_names,
    "precision": _precision,
    "force": _switch,
    "interpret": _switch,
}


def parse(given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Checks options whose keys start with `prefix`, and drops those that are None."""
    parsed = {}
    for key, value in given.items():
        name = key.removeprefix(prefix)
        if name not in _PARSERS:
            raise ValueError(f"unknown option {key!r}; the options are {', '.join(prefix + n for n in _PARSERS)}")
        if value is not None:
            parsed[name] = _PARSERS[name](key, value)
    return parsed


def resolve(keywords: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Our options and inductor's, from `make_backend`'s parsed `keywords` and those `given` to torch.compile."""
    chosen = {}
    for name, parser in _PARSERS.items():
        variable = f"FUSEPASS_{name.upper()}"
        if os.environ.get(variable):
            chosen[name] = parser(variable, os.environ[variable])
    ours = {key: value for key, value in given.items() if key.startswith(PREFIX)}
    theirs = {key: value for key, value in given.items() if key not in ours}
    chosen["fallback_random"] = compiler.fallback_random(theirs)
    return Options(**{**chosen, **keywords, **parse(ours, PREFIX)}), theirs
