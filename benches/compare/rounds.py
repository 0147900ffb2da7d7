"""Running workloads in interleaved rounds."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from .contender import Setting
from .processes import FAILURES
from .workloads import WORKLOADS

# By "workload/figure" and then by contender, one value for each round.
Samples = dict[str, dict[str, list[float]]]


def measure(
    setting: Setting, workloads: Sequence[str], names: Sequence[str], rounds: int
) -> tuple[Samples, int]:
    """Also returns how many measurements have failed."""
    samples: Samples = defaultdict(lambda: defaultdict(list))
    failures = 0
    for number in range(rounds):
        for workload in workloads:
            function, able = WORKLOADS[workload]
            chosen = [it for it in able if it.name in names]
            for turn in range(len(chosen)):
                kind = chosen[(number + turn) % len(chosen)]
                label = f"round {number + 1}, {workload}, {kind.name}:"
                try:
                    with kind(setting) as contender:
                        figures = function(contender)
                except FAILURES as error:
                    failures += 1
                    print(label, "FAILED:", error, file=sys.stderr)
                    continue
                print(label, *(f"{name}={value:.6g}" for name, value in figures.items()), file=sys.stderr)
                for name, value in figures.items():
                    samples[f"{workload}/{name}"][kind.name].append(value)
    return samples, failures
