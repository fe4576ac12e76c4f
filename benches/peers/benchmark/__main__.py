"""Runs the parts that the command line names."""

import fnmatch
import signal
import sys

from .options import GPU, parse
from .parts import cpu, gpu, memory, scaling, sharing, sweep, wgpu
from .report import Report
from .workers import Failure

PARTS = {
    "cpu": (cpu.run, cpu.CASES),
    "memory": (memory.run, memory.CASES),
    "wgpu": (wgpu.run, wgpu.CASES),
    "scaling": (scaling.run, scaling.CASES),
    "sweep": (sweep.run, sweep.CASES),
    "sharing": (sharing.run, sharing.CASES),
}


def main() -> int:
    options = parse()
    is_gpu = GPU in options.parts
    lists = [gpu.CASES] if is_gpu else [PARTS[part][1] for part in options.parts]
    names = dict.fromkeys(case.name for cases in lists for case in cases)
    for pattern in options.cases:
        if not fnmatch.filter(names, pattern):
            print(f"no case matches {pattern}; there are", *names, file=sys.stderr)
            return 2
    options.output.mkdir(parents=True, exist_ok=True)
    if is_gpu:
        return gpu.run(options)
    report = Report(options)
    try:
        for run, cases in (PARTS[part] for part in options.parts):
            if options.picked(cases):
                run(options, report)
    finally:
        report.finish()
    return 1 if report.disagreements else 0


if __name__ == "__main__":
    # A worker that is paused by SIGSTOP cannot notice that this process has gone.
    # Exiting through an exception lets the `with` blocks kill the workers.
    for ending in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(f"error: {failure}")
