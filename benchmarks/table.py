"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Sequence

from benchmarks.contenders import NO_PEERS, OTHER_KIND
from benchmarks.results import Board, Race, Results, on_baseline, speed_over, total_seconds
from benchmarks.row import DIRECTIONS


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    parts = [
        f"`{results.command}` on {results.device} ({versions}).",
        *_scoreboard(results),
        *_decode(results),
        *_options(results),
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
    return f"{race.row:<21} {race.direction:<8} {ratios:>4}  {', '.join(speeds)}"


def _scoreboard(results: Results) -> list[str]:
    groups = dict.fromkeys(race.apart for race in results.races if race.apart)
    boards = [*DIRECTIONS, *(f"{group} {direction}" for group in groups for direction in DIRECTIONS)]
    tables = [_table(results, board) for board in boards if results.races_in(board)]
    legend = "Speeds are in TFLOP/s. A ratio is jaxflash's speed over that of the row's best peer."
    if "fp8" in groups:
        legend += " An error ratio is jaxflash's RMS error against fp32 over that peer's."
    if any(race.apart and race.kv_bytes for race in results.races):
        legend += " Decode on a latent cache is in GB/s of its live or chosen keys."
    return [legend, *tables] if tables else []


def _table(results: Results, board: Board) -> str:
    races, backends = results.races_in(board), results.backends
    peers = [name for name in results.peers if any(race.outcomes[name].status != "skipped" for race in races)]
    names = backends + peers
    details = [_details(results, race, names) for race in races]
    header = [
        board.capitalize(),
        *names,
        *details[0],
        "best peer",
        *(f"{backend} ratio" for backend in backends),
    ]
    lines = []
    for race, detail in zip(races, details, strict=True):
        speeds = [_speed(race, name) for name in names]
        ratios = [_number(results.ratio(race, backend)) for backend in backends]
        lines.append([race.row, *speeds, *detail.values(), results.best_peer(race) or "-", *ratios])
    return _grid(header, lines + _summary(results, board, len(header)))


def _details(results: Results, race: Race, names: Sequence[str]) -> dict[str, str]:
    """The cells that only some groups have, by their headings."""
    if race.apart == "fp8":
        return {f"{name} error ratio": _number(results.error_ratio(race, name)) for name in results.backends}
    return {f"{name} µs": _time([race], name) for name in names} if race.apart not in (None, "flex") else {}


def _decode(results: Results) -> list[str]:
    backends = results.backends
    header = ["Decode", *backends, "peer", "best peer", *(f"{backend} ratio" for backend in backends)]
    lines = []
    for race in results.races_in("decode"):
        best = results.best_peer(race)
        peer = [_speed(race, best), best] if best else ["-", "-"]
        ratios = [_number(results.ratio(race, backend)) for backend in backends]
        lines.append([race.row, *(_speed(race, name) for name in backends), *peer, *ratios])
    legend = (
        "Decode speeds are in GB/s of live keys and values. A ratio is jaxflash's speed over that of "
        "FlashAttention-3 at its best split count, which ends the peer's name."
    )
    return [legend, _grid(header, lines + _summary(results, "decode", len(header)))] if lines else []


def _summary(results: Results, board: Board, columns: int) -> list[list[str]]:
    backends = results.backends
    blanks = [""] * (columns - 1 - len(backends))
    means = [_mean(results, board, backend) for backend in backends]
    lowest = [_number(min(results.ratios(board, backend), default=None)) for backend in backends]
    return [["**geometric mean**", *blanks, *means], ["**lowest**", *blanks, *lowest]]


def _options(results: Results) -> list[str]:
    by_row: dict[str, list[Race]] = defaultdict(list)
    for race in results.races:
        if race.baseline:
            by_row[race.row].append(race)
    lines = []
    for row, races in by_row.items():
        spans = [*([race for race in races if race.direction == way] for way in DIRECTIONS), races]
        spans[-1] = races if all(spans) else []
        for name in results.backends + results.peers:
            if any(race.outcomes[name].status != "skipped" for race in races):
                rivals = ([on_baseline(name)], results.peers) if name in results.backends else ([], [])
                ratios = [_ratios(spans, name, each) for each in rivals]
                lines.append([row, name, *(_time(span, name) for span in spans), *ratios])
    header = ["Option", "contender", *DIRECTIONS, "both", "over plain", "over best peer"]
    legend = (
        "Times are in µs. A ratio is jaxflash's speed, forward / backward / both, over its own on the plain "
        "row or over that of the fastest peer, in the same rounds."
    )
    return [legend, _grid(header, lines)] if lines else []


def _time(races: Sequence[Race], name: str) -> str:
    statuses = {race.outcomes[name].status for race in races}
    if not (seconds := total_seconds(races, name)):
        return "ERROR" if "error" in statuses else "-"
    return f"{seconds * 1e6:.0f}" + "".join(f" ({each})" for each in sorted(statuses - {"ok"}))


def _ratios(spans: Sequence[Sequence[Race]], name: str, rivals: Sequence[str]) -> str:
    ratios = [speed_over(span, name, rivals) for span in spans]
    return " / ".join(map(_number, ratios)) if any(ratios) else ""


def _grid(header: list[str], lines: list[list[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *lines))


def _mean(results: Results, board: Board, backend: str) -> str:
    mean = f"**{_number(results.geometric_mean(board, backend))}**"
    counted, total = len(results.ratios(board, backend)), len(results.races_in(board))
    return mean if counted == total else f"{mean} ({counted} of {total} rows)"


def _speed(race: Race, name: str) -> str:
    outcome = race.outcomes[name]
    if not outcome.seconds:
        return "ERROR" if outcome.failed else "-"
    work = race.kv_bytes / 1e9 if race.kv_bytes else race.flops / 1e12
    return f"{work / outcome.seconds:.0f}" + " (wrong)" * outcome.failed


def _number(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"


def _absences(results: Results) -> str:
    rows: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for name in results.peers:
        for race in results.races:
            outcome = race.outcomes[name]
            if outcome.status != "wrong" and outcome.reason not in (None, NO_PEERS, OTHER_KIND):
                rows[name, outcome.reason].add(race.row)
    lines = [
        f"- {name}, on {', '.join(sorted(names)) if len(names) < 4 else f'{len(names)} rows'}: {reason}"
        for (name, reason), names in rows.items()
    ]
    return "\n".join(["Peers without a checked figure:", "", *lines]) if lines else ""
