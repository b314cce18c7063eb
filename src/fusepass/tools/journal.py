"""What happened in all the processes of one command. Each appends its events to one file, a line for each."""

import json
import os
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, fields
from typing import Any

from fusepass.report import Report, Site, record

_FORGET = "forget"


@dataclass(frozen=True)
class Events:
    """A journal's contents. Ranks do the same work, so an event counts as often as in the process that has it most."""

    counts: Counter[tuple[Any, ...]]
    processes: int  # that had any

    def of(self, kind: str) -> list[tuple[Any, ...]]:
        """The values of each event of this kind."""
        return [event[1:] for event in self.counts.elements() if event[0] == kind]

    def report(self) -> Report:
        return Report(**{field.name: [Site(*site) for site in self.of(field.name)] for field in fields(Report)})


class Journal:
    """Opens the file at `path`, or else a new one."""

    def __init__(self, path: str | None = None) -> None:
        if path is None:
            descriptor, path = tempfile.mkstemp(prefix="fusepass-", suffix=".jsonl")
            os.close(descriptor)
        self.path = path

    def add(self, kind: str, *values: str | None) -> None:
        with suppress(OSError):  # a worker may outlive the command, and a full disk must not end it
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "wb", buffering=0) as file:
                file.write(json.dumps([os.getpid(), kind, *values]).encode() + b"\n")

    def forget(self) -> None:
        """Takes back this process's events so far."""
        self.add(_FORGET)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Adds each site as it is reported, since a worker may end without notice."""
        with record() as report:
            for field in fields(Report):
                setattr(report, field.name, _Forwarded(self, field.name))
            yield

    def close(self) -> Events:
        """Reads the file, and removes it."""
        by_process: defaultdict[int, Counter[tuple[Any, ...]]] = defaultdict(Counter)
        with suppress(OSError), open(self.path, "rb") as file:
            os.remove(self.path)
            for line in file:
                with suppress(ValueError):  # a line that was cut short
                    process, *event = json.loads(line)
                    if event == [_FORGET]:
                        by_process.pop(process, None)
                    else:
                        by_process[process][tuple(event)] += 1
        counts: Counter[tuple[Any, ...]] = Counter()
        for own in by_process.values():
            counts |= own
        return Events(counts, len(by_process))


class _Forwarded(list[Site]):
    """One of a report's lists, which keeps its sites in the journal."""

    def __init__(self, journal: Journal, decision: str) -> None:
        self._journal, self._decision = journal, decision

    def append(self, site: Site) -> None:
        self._journal.add(self._decision, *astuple(site))
