"""The command line. It exits with 1 if a measurement fails."""

import argparse
import json
import os
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from . import certificates, chart, comparisons, network, report, rounds
from .contender import Setting
from .processes import ALL_CORES, LOAD_CORE
from .workloads import CONTENDERS, GROUPS, WORKLOADS, expand

# `scripts/bench` builds or installs these programs.
PROVIDED = ("meshpact", "scenarios", "envoy")
# The user supplies these. Each is also the name of a contender, which is skipped without its program.
OPTIONAL = ("ztunnel", "consul")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def not_negative(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must be at least 0")
    return int(text)


def writable(text: str) -> Path:
    if not os.access(Path(text).parent, os.W_OK) or Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"cannot write {text}; paths start from the top of the checkout")
    return Path(text)


def existing_directory(text: str) -> Path:
    if not Path(text).is_dir() or not os.access(text, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text} is not a directory that can be written to")
    return Path(text)


def executable(text: str) -> Path | None:
    """An empty variable counts as one that is not set."""
    if not text:
        return None
    if not (path := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"cannot run {text}; paths start from the top of the checkout")
    return Path(path)


def arguments() -> argparse.Namespace:
    names, epilog = [it.name for it in CONTENDERS], "docs/performance.md explains each workload."
    parser = argparse.ArgumentParser(prog="scripts/bench", epilog=epilog)
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *GROUPS], default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=positive, default=8, help="default: 8")
    parser.add_argument("--seconds", type=positive, default=2, help="of one measurement; default: 2")
    for flag, kind, default, meaning in (
        ("--fault-seconds", positive, 30, "how long the fault lasts in bad-instance"),
        ("--noise-seconds", positive, 5, "how long noisy-peer measures with and without noise"),
        ("--service-ms", not_negative, 5, "how long the application takes to answer in noisy-peer"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning}; default: {default}")
    parser.add_argument(
        "--equal-priorities",
        action="store_true",
        help="in noisy-peer, do not make the gateway the bottleneck",
    )
    parser.add_argument("--json", type=writable, metavar="FILE", help="write every sample there")
    parser.add_argument("--chart", type=writable, metavar="FILE", help="write a chart there, as SVG")
    parser.add_argument(
        "--profiles", type=existing_directory, metavar="DIR", help="keep the callgrind files of counts there"
    )
    for name in OPTIONAL:
        parser.add_argument(
            f"--{name}",
            type=executable,
            default=os.environ.get(name.upper()),
            metavar="PROGRAM",
            help=f"the {name} to measure, which is skipped if there is none; default: ${name.upper()}",
        )
    for name in PROVIDED:
        parser.add_argument(f"--{name}", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    given.workloads, given.contenders = expand(given.workloads), list(dict.fromkeys(given.contenders))
    if len(ALL_CORES) < 2:
        parser.error("the load and the proxies need a core each")
    return given


def skip(name: str, chosen: list[str], reason: str) -> None:
    if name in chosen:
        chosen.remove(name)
        print(f"Skipping {name}: {reason}.", file=sys.stderr)


def prepare(given: argparse.Namespace) -> None:
    """Enters a network namespace if it can, and removes from `given` whatever cannot run."""
    for name in OPTIONAL:
        if not getattr(given, name):
            skip(name, given.contenders, f"neither {name.upper()} nor --{name} gives the program's path")
    if not network.enter_namespace():
        reason = "it needs a network namespace, which only root may make"
        skip("ztunnel", given.contenders, reason)
        skip("endpoints", given.workloads, reason)
    elif "ztunnel" in given.contenders:
        network.configure_ipv6()


def main() -> int:
    given = arguments()
    # Without the programs, the arguments are only checked.
    if given.meshpact is None:
        return 0
    # Unwinding ends the children too.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, LOAD_CORE)
    prepare(given)

    with tempfile.TemporaryDirectory(prefix="meshpact-bench-") as directory:
        # A program that is not given fails only the measurements that need it.
        programs = {
            name: (getattr(given, name) or Path(directory, name)).resolve() for name in PROVIDED + OPTIONAL
        }
        setting = Setting(
            programs,
            Path(directory),
            given.seconds,
            given.fault_seconds,
            given.noise_seconds,
            given.service_ms,
            given.equal_priorities,
            given.profiles,
        )
        certificates.write_all(setting.directory)
        samples, failures = rounds.measure(setting, given.workloads, given.contenders, given.rounds)

    compared = list(comparisons.compare(samples))
    print(report.all_figures(samples, given.contenders))
    if compared:
        print("", report.side_by_side(compared), sep="\n")
    for workloads, method in GROUPS.values():
        if workloads.keys() & given.workloads:
            print("", report.paragraph(method(setting)), sep="\n")
    if given.json:
        given.json.write_text(json.dumps(samples, indent=1) + "\n")
    if given.chart:
        given.chart.write_text(chart.draw(compared))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
