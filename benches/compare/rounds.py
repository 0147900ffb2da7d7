"""Running workloads in rounds, within which the contenders take turns in a random order."""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence

from .contender import Setting
from .processes import FAILURES
from .workloads import WORKLOADS

# These are one contender's values by the number of the round. A round in which it has failed is missing.
Series = dict[int, float]
# These are keyed by "workload/figure" and then by contender.
Samples = dict[str, dict[str, Series]]


def measure(
    setting: Setting, workloads: Sequence[str], names: Sequence[str], rounds: int
) -> tuple[Samples, int]:
    """Also returns how many measurements have failed."""
    samples: Samples = defaultdict(lambda: defaultdict(dict))
    failures = 0
    for number in range(1, rounds + 1):
        for workload in workloads:
            function, able = WORKLOADS[workload]
            chosen = [it for it in able if it.name in names]
            for kind in random.sample(chosen, len(chosen)):
                label = f"round {number}, {workload}, {kind.name}:"
                try:
                    with kind(setting) as contender:
                        figures = function(contender)
                except FAILURES as error:
                    failures += 1
                    print(label, "FAILED:", error, file=sys.stderr)
                    continue
                print(label, *(f"{name}={value:.6g}" for name, value in figures.items()), file=sys.stderr)
                for name, value in figures.items():
                    samples[f"{workload}/{name}"][kind.name][number] = value
    return samples, failures
