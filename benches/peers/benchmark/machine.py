"""Names the processor, and measures how much other processes disturbed the run."""

import os
import platform
from pathlib import Path
from time import monotonic


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if "model name" in line)
    return next(names, platform.machine())


def others_seconds() -> float:
    """The CPU time used so far by other processes and by a virtual machine's host."""
    ticks = Path("/proc/stat").read_text().split()[1:9]
    user, nice, system, _, _, _, _, stolen = map(int, ticks)
    ours = sum(os.times()[:4])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - ours


class Disturbance:
    def __init__(self) -> None:
        self.start, self.before = monotonic(), others_seconds()

    def share(self) -> float:
        """The fraction of all the cores' time that went to other work.

        Call this after the workers have exited: only then does their time count as
        ours.
        """
        available = (monotonic() - self.start) * (os.cpu_count() or 1)
        return max(0, (others_seconds() - self.before) / available)
