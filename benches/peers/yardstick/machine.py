"""What machine this is, and how much of it went to other work during the run."""

import os
import platform
from pathlib import Path
from time import monotonic


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if "model name" in line)
    return next(names, platform.machine())


def others_seconds() -> float:
    """CPU time so far, of a virtual machine's host and of every process but ours."""
    ticks = Path("/proc/stat").read_text().split()[1:9]
    user, nice, system, _, _, _, _, stolen = map(int, ticks)
    ours = sum(os.times()[:4])
    return (user + nice + system + stolen) / os.sysconf("SC_CLK_TCK") - ours


class Disturbance:
    def __init__(self) -> None:
        self.start, self.before = monotonic(), others_seconds()

    def share(self) -> float:
        """Of all the cores' time. A worker counts as ours only once it has ended."""
        available = (monotonic() - self.start) * (os.cpu_count() or 1)
        return max(0, (others_seconds() - self.before) / available)
