"""What a run found, and its JSON form."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from benchmarks.row import Direction

Board = (
    str  # A table of the scoreboard: a direction, "decode", or a group and a direction, as "flex forward".
)


@dataclasses.dataclass
class Outcome:
    """One contender on one direction of one row. A "wrong" or "unchecked" one is still timed."""

    status: Literal["ok", "unchecked", "wrong", "error", "skipped"]
    reason: str | None = None
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # Shares of the allowed error.
    seconds: float | None = None
    rounds: list[float] = dataclasses.field(default_factory=list)
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)
    rms_error: float | None = None  # Of an fp8 row's output, against fp32 on the dequantised inputs.

    @property
    def failed(self) -> bool:
        return self.status in ("wrong", "error")


@dataclasses.dataclass
class Race:
    """Every contender on one direction of one row.

    A variant's race also times jaxflash on the row's baseline, under the name that `on_baseline` gives.
    Decode has `kv_bytes`, and is scored by them. A group that is `apart` has tables and means of its own.
    """

    row: str
    direction: Direction
    flops: int
    outcomes: dict[str, Outcome]
    baseline: str | None = None
    kv_bytes: int | None = None
    apart: str | None = None

    @property
    def board(self) -> Board | None:
        """None for a variant."""
        if self.baseline:
            return None
        if self.apart:
            return f"{self.apart} {self.direction}"
        return "decode" if self.kv_bytes else self.direction


def on_baseline(backend: str) -> str:
    return f"{backend}-plain"


def total_seconds(races: Sequence[Race], name: str) -> float | None:
    """None unless the contender has a time in every race."""
    times = [race.outcomes[name].seconds if name in race.outcomes else None for race in races]
    return sum(filter(None, times)) if times and all(times) else None


def speed_over(races: Sequence[Race], backend: str, rivals: Sequence[str]) -> float | None:
    """The backend's speed in all the races together, over that of the fastest rival that ran them all."""
    ours = None if any(race.outcomes[backend].failed for race in races) else total_seconds(races, backend)
    theirs = min(filter(None, (total_seconds(races, name) for name in rivals)), default=None)
    return theirs / ours if theirs and ours else None


@dataclasses.dataclass
class Results:
    device: str
    versions: dict[str, str]
    command: str
    backends: list[str]
    peers: list[str]
    races: list[Race] = dataclasses.field(default_factory=list)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        for race in fields["races"]:
            race["outcomes"] = {name: Outcome(**outcome) for name, outcome in race["outcomes"].items()}
        return cls(**fields | {"races": [Race(**race) for race in fields["races"]]})

    def races_in(self, board: Board) -> list[Race]:
        return [race for race in self.races if race.board == board]

    def best_peer(self, race: Race) -> str | None:
        """The fastest, even if its results are wrong: a fault in a peer's build must not lower the bar."""
        times = {name: seconds for name in self.peers if (seconds := race.outcomes[name].seconds)}
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, race: Race, backend: str) -> float | None:
        """The backend's speed over the best peer's. Above 1, jaxflash leads."""
        return speed_over([race], backend, self.peers)

    def error_ratio(self, race: Race, backend: str) -> float | None:
        """The backend's RMS error over the best peer's. Below 1, jaxflash is the more exact."""
        best = self.best_peer(race)
        ours, theirs = race.outcomes[backend].rms_error, race.outcomes[best].rms_error if best else None
        return ours / theirs if ours is not None and theirs else None

    def ratios(self, board: Board, backend: str) -> list[float]:
        return [ratio for race in self.races_in(board) if (ratio := self.ratio(race, backend))]

    def geometric_mean(self, board: Board, backend: str) -> float | None:
        ratios = self.ratios(board, backend)
        return statistics.geometric_mean(ratios) if ratios else None

    def failures(self) -> list[str]:
        """One line for each time that jaxflash raised or gave a wrong result."""
        return [
            f"{backend} on {race.row}, {race.direction}: {race.outcomes[backend].reason}"
            for race in self.races
            for backend in self.backends
            if race.outcomes[backend].failed
        ]
