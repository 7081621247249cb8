"""Results as Markdown."""

from collections import defaultdict

from benchmarks.results import Race, Results
from benchmarks.rows import DIRECTIONS, Direction


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [
        f"`{results.command}` on {results.device} ({versions}).",
        "Speeds are in TFLOP/s. A ratio is jaxflash's speed over that of the row's best peer.",
        *(_table(results, direction) for direction in DIRECTIONS if results.races_in(direction)),
        _absences(results),
        "\n".join(f"- **FAILED**: {failure}" for failure in results.failures()),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def progress_line(results: Results, race: Race) -> str:
    speeds = [
        f"{name} {_speed(race, name)}"
        for name, outcome in race.outcomes.items()
        if outcome.status != "skipped"
    ]
    ratios = " ".join(_number(results.ratio(race, backend)) for backend in results.backends)
    return f"{race.row:<17} {race.direction:<8} {ratios:>4}  {', '.join(speeds)}"


def _table(results: Results, direction: Direction) -> str:
    races, backends = results.races_in(direction), results.backends
    peers = [name for name in results.peers if any(race.outcomes[name].status != "skipped" for race in races)]
    names = backends + peers
    header = [direction.capitalize(), *names, "best peer", *(f"{backend} ratio" for backend in backends)]
    lines = [header, ["---"] + ["---:"] * (len(header) - 1)]
    for race in races:
        speeds = [_speed(race, name) for name in names]
        ratios = [_number(results.ratio(race, backend)) for backend in backends]
        lines.append([race.row, *speeds, results.best_peer(race) or "-", *ratios])
    blanks = [""] * (len(names) + 1)
    lowest = [_number(min(results.ratios(direction, backend), default=None)) for backend in backends]
    lines.append(["**geometric mean**", *blanks, *(_mean(results, direction, each) for each in backends)])
    lines.append(["**lowest**", *blanks, *lowest])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _mean(results: Results, direction: Direction, backend: str) -> str:
    mean = f"**{_number(results.geometric_mean(direction, backend))}**"
    counted, total = len(results.ratios(direction, backend)), len(results.races_in(direction))
    return mean if counted == total else f"{mean} ({counted} of {total} rows)"


def _speed(race: Race, name: str) -> str:
    outcome = race.outcomes[name]
    if not outcome.seconds:
        return "ERROR" if outcome.failed else "-"
    return f"{race.flops / outcome.seconds / 1e12:.0f}" + " (wrong)" * outcome.failed


def _number(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def _absences(results: Results) -> str:
    rows: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name in results.peers:
        for race in results.races:
            if race.outcomes[name].status != "wrong" and (reason := race.outcomes[name].reason):
                rows[name, reason].add(race.row)
    lines = [
        f"- {name}, on {', '.join(sorted(names)) if len(names) < 4 else f'{len(names)} rows'}: {reason}"
        for (name, reason), names in rows.items()
    ]
    return "\n".join(["Peers without a figure:", "", *lines]) if lines else ""
