"""Running a program under Valgrind's callgrind, and reading the profiles that it writes."""

import re
from pathlib import Path
from typing import NamedTuple

from .processes import BenchError, Command, Process, run

# These are the entry points of mimalloc, which serves Rust code, and of the C library's allocator, which
# serves aws-lc. Growing a block counts as an allocation.
MIMALLOC_ENTRY = re.compile(r"mi_\w*alloc\w*")
LIBC_ENTRY = re.compile(r"(malloc|calloc|realloc|posix_memalign|aligned_alloc)(@.*)?")


class Counts(NamedTuple):
    instructions: int
    rust_allocations: int
    c_allocations: int


def profiled(command: Command, directory: Path) -> Command:
    """Returns `command` as it runs under callgrind, which keeps its files in `directory`."""
    flags = "--tool=callgrind --quiet --instr-atstart=no --compress-strings=no --separate-recs=1".split()
    files = [f"--callgrind-out-file={directory}/callgrind.%p", f"--vgdb-prefix={directory}/vgdb"]
    return ["valgrind", *flags, *files, *command]


def control(process: Process, directory: Path, *order: str) -> None:
    run(["vgdb", f"--vgdb-prefix={directory}/vgdb", f"--pid={process.child.pid}", *order], 60)


def start_counting(process: Process, directory: Path) -> None:
    control(process, directory, "instrumentation", "on")


def dump(process: Process, directory: Path) -> Path:
    """Returns the profile of the time since `start_counting`. It can be called once for each process."""
    control(process, directory, "dump")
    return directory / f"callgrind.{process.child.pid}.1"


def read(profile: Path) -> Counts:
    """Leaves out an allocator's calls to its own entry points, which would count one allocation twice."""
    instructions = rust_allocations = c_allocations = 0
    caller = callee = ""
    for line in profile.read_text(errors="replace").splitlines():
        if line.startswith("totals:"):
            instructions = int(line.split()[1])
        elif line.startswith("fn="):
            caller = line.removeprefix("fn=")
        elif line.startswith("cfn="):
            callee = line.removeprefix("cfn=")
        elif line.startswith("calls="):
            calls = int(line.removeprefix("calls=").split()[0])
            if MIMALLOC_ENTRY.fullmatch(callee) and not caller.startswith(("mi_", "_mi_")):
                rust_allocations += calls
            elif LIBC_ENTRY.fullmatch(callee) and not LIBC_ENTRY.fullmatch(caller):
                c_allocations += calls
    if not instructions:
        raise BenchError(f"{profile.name} holds no instructions")
    return Counts(instructions, rust_allocations, c_allocations)
