"""Runs pairs, and sorts each run by how far apart the two CPUs were.

On a virtual machine that changes from one second to the next, and nobody can choose it. So the next run is always one
that the present distance still lacks, and a run counts only if the distance was the same before and after it.
"""
import contextlib
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import runs
from pairs import Pair

FAR_FROM_US = 0.3  # a cache line's round trip; cores that share a cache stay below it
DISTANCES = ("near", "far")
OURS = "cqpoll"
FINALISTS = 2

Earlier = dict[tuple[str, str, str], Any]  # the results of an earlier call, by work, peer and distance


def distance_of(floor_us: float) -> str:
    return DISTANCES[floor_us >= FAR_FROM_US]


class Samples:
    """One pair's figures at one distance. Each way to run the peer gets one run, and the best go on."""

    def __init__(self, pair: Pair, rounds: int, earlier: Any) -> None:
        self.pair = pair
        self.rounds = (rounds + 2) // 3 if pair.is_slow else rounds
        self.runs = {OURS: pair.ours} | (pair.theirs if isinstance(pair.theirs, dict) else {"": pair.theirs})
        self.values: dict[str, list[float]] = {name: [] for name in self.runs}
        self.floors: list[float] = []
        self.finalists: list[str] = []
        if earlier:
            self.values |= earlier["runs"]
            self.floors = [earlier["floor_us"]]
            self.finalists = sorted(set(self.runs) - {OURS}, key=lambda name: -len(self.values[name]))[:FINALISTS]

    def ranked(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: statistics.median(self.values[name]), reverse=not self.pair.is_time)

    def next_run(self) -> str | None:
        peers = [name for name in self.runs if name != OURS]
        if untried := [name for name in peers if not self.values[name]]:
            return untried[0]
        self.finalists = self.finalists or self.ranked(peers)[:FINALISTS]
        name = min([OURS, *self.finalists], key=lambda each: len(self.values[each]))
        return name if len(self.values[name]) < self.rounds else None

    def best_of_peer(self) -> str | None:
        return self.ranked(self.finalists)[0] if self.values[OURS] else None


def wanted_runs(samples: list[Samples]) -> Iterator[tuple[Samples, str]]:
    return ((each, name) for each in samples if (name := each.next_run()) is not None)


def take_samples(samples: dict[str, list[Samples]], patience_s: float) -> None:
    """Gives up on a distance once nothing else has been left to do for `patience_s`."""
    last_run = time.monotonic()
    while time.monotonic() < last_run + patience_s and any(any(wanted_runs(each)) for each in samples.values()):
        before = runs.floor_us()
        wanted = next(wanted_runs(samples[distance_of(before)]), None)
        if wanted is None:
            time.sleep(0.03)  # an idle CPU is the likeliest to be moved
            continue
        each, name = wanted
        if not each.floors:
            print(f"{distance_of(before)}: {each.pair.work} beside {each.pair.peer}", file=sys.stderr)
        value = each.runs[name]()[each.pair.figure]
        after = runs.floor_us()
        last_run = time.monotonic()
        if distance_of(after) == distance_of(before) and max(before, after) < 1.6 * min(before, after):
            each.values[name].append(value)
            each.floors.append(before)


def measure(pairs: list[Pair], rounds: int, patience_s: float, earlier: Earlier) -> dict[Pair, dict[str, Samples]]:
    """Ctrl-C ends it early, with the runs so far."""
    samples = {distance: [Samples(pair, rounds, earlier.get((pair.work, pair.peer, distance))) for pair in pairs]
               for distance in DISTANCES}
    with contextlib.suppress(KeyboardInterrupt):
        take_samples(samples, patience_s)
    return {pair: {distance: samples[distance][index] for distance in DISTANCES} for index, pair in enumerate(pairs)}
