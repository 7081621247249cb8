"""Times jaxflash beside the installed peers on rows of the scoreboard, and what each option costs."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import rows, table
from benchmarks.contenders import BACKENDS, PEERS, Contender
from benchmarks.results import Results
from benchmarks.row import DIRECTIONS, Row


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    try:
        chosen = rows.select(options.patterns)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(row.name for row in chosen))
        return 0
    if options.report:
        if not options.report.is_file():
            parser.error(f"--report needs the results.json of a run, but {options.report} is not a file.")
        results = Results.load(options.report)
        directory = options.out or options.report.parent
    else:
        directory = options.out or Path("build/benchmarks")
        results = _run(chosen, options, shlex.join(["python", "-m", "benchmarks", *argv]), directory)
    _report(results, directory)
    return 1 if results.failures() else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "patterns",
        nargs="*",
        help="row names, shell-style patterns, or groups: dense, varlen, decode (the default is all three), "
        "flex, fp8, selection, latent, latent-fp8, tokens, sparse-decode, wide, float32, options, serving",
    )
    add("--list", action="store_true", help="print the matching rows and stop")
    add(
        "--backends",
        type=partial(_among, BACKENDS),
        default="hopper",
        help="hopper (default), ampere, portable",
    )
    add("--peers", type=partial(_among, PEERS), default=",".join(PEERS), help="default: %(default)s")
    add("--direction", choices=DIRECTIONS, help="time one direction only")
    add("--pause", type=float, default=0.1, help="seconds of rest before each round (default: %(default)s)")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that compile; 0 for none")
    add("--out", type=Path, help="where to write (default: build/benchmarks, or beside the --report file)")
    add("--report", type=Path, metavar="JSON", help="redo the table and chart from a run's results; no GPU")
    return parser


def _among(known: Mapping[str, Contender], text: str) -> list[Contender]:
    names = dict.fromkeys(filter(None, text.split(",")))
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return [known[name] for name in names]


def _run(chosen: Sequence[Row], options: argparse.Namespace, command: str, directory: Path) -> Results:
    started = time.perf_counter()
    import jax
    import torch

    from benchmarks import runner, timing
    from benchmarks.compiling import Compiler

    timing.configure_xla()
    if not torch.cuda.is_available() or jax.default_backend() != "gpu":
        sys.exit(
            "Timing needs an NVIDIA GPU that both JAX and PyTorch can use. --list and --report need none."
        )
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # FlashAttention-4's, on disk.
    directions = [options.direction] if options.direction else DIRECTIONS
    slow = options.backends + [peer for peer in options.peers if peer.caches_on_disk]
    jobs = [job for row in chosen for job in runner.jobs_for(slow, row, directions)]
    compiler = Compiler([job for job in jobs if not job.contender.refusal(*job[1:])], options.jobs)
    backends, peers = ([each.name for each in side] for side in (options.backends, options.peers))
    results = Results(torch.cuda.get_device_name(), runner.versions(), command, backends, peers)
    directory.mkdir(parents=True, exist_ok=True)
    print(f"Compiling {len(chosen)} rows for {results.device}.", flush=True)
    measure = partial(timing.measure, pause=options.pause)
    for race in runner.run(chosen, directions, options.backends + options.peers, compiler, measure):
        results.races.append(race)
        results.save(directory / "results.json")
        print(f"{time.perf_counter() - started:4.0f}s {table.progress_line(results, race)}", flush=True)
    return results


def _report(results: Results, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    text = table.markdown(results)
    (directory / "table.md").write_text(text)
    print(f"\n{text}")
    if not any(race.board in DIRECTIONS for race in results.races):
        return
    try:
        from benchmarks import chart
    except ModuleNotFoundError as error:
        print(f"No chart: {error}. Install matplotlib, then use --report.", file=sys.stderr)
        return
    for backend in results.backends:
        chart.draw(results, backend, directory / f"{backend}.svg")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
