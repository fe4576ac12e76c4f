"""wgtensor's CUDA and Vulkan beside PyTorch and ONNX Runtime's WebGPU plugin."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import sleep

from .. import programs
from ..cases import Case
from ..gpu import cases, files, measure, profiles, tables
from ..gpu.findings import Findings, Result
from ..gpu.libraries import Clock, Libraries
from ..options import Options

CASES = cases.in_order(cases.LARGE)
# No case is started with less of the budget left than this, since it could not finish.
LEAST_SECONDS = 2


def run_case(case: Case, sizes: cases.Sizes, libraries: Libraries) -> Result:
    root = libraries.root
    with TemporaryDirectory(dir=root) as folder:
        job = in_f32 = files.write(case, sizes, root, Path(folder))
        if case.name in cases.COLD_STARTS:
            return measure.cold_start(job, libraries, root)
        if case.model and case.dtype != "float32":
            in_f32 = files.write(files.in_f32(case), sizes, root, Path(folder, "f32"))
        return measure.steady(job, in_f32, libraries)


def run_cases(libraries: Libraries, command: Path) -> None:
    """Runs the cases in order, as their models become ready, until the budget ends."""
    clock, findings, options = (
        libraries.clock,
        libraries.findings,
        libraries.clock.options,
    )
    memories = [card.memory for card in findings.cards if card.memory]
    large = cases.for_card(min(memories, default=None))
    sizes = cases.SMALL if findings.is_small else large
    waiting = options.picked(cases.in_order(sizes))
    with files.Makers(
        waiting, sizes, libraries.root, libraries.environment()
    ) as makers:
        libraries.start_peers()
        while waiting and clock.left() > LEAST_SECONDS:
            case = next((x for x in waiting if not makers.is_making(x)), None)
            if not case:
                sleep(0.1)
                continue
            waiting.remove(case)
            if not makers.is_made(case):
                makers.note_absence(case, findings)
                continue
            print(f"{clock.elapsed():4.0f} s  {case.title}", file=sys.stderr)
            result = run_case(case, sizes, libraries)
            if progress := tables.progress(result):
                print(f"        ms: {progress}", file=sys.stderr)
            if progress or result.disagreements:
                findings.results[case.name] = result
                findings.pending.remove(case.name)
            tables.write(findings, options, is_final=False)
    if waiting:
        findings.omissions.append(f"The budget of {options.budget:.0f} s ended")
    profiles.write(command, sizes, libraries)


def run(options: Options) -> int:
    """Runs the part, and returns the exit status."""
    # A build does not count against the budget.
    worker = options.worker or programs.ours("peers")
    command = options.wgtensor or programs.ours("wgtensor")
    findings = Findings(pending=[case.name for case in options.picked(CASES)])
    try:
        with (
            TemporaryDirectory(prefix="peers-", ignore_cleanup_errors=True) as root,
            Libraries(Clock(options), findings, Path(root)) as libraries,
        ):
            libraries.start_ours(worker)
            tables.write(findings, options, is_final=False)
            if findings.cards:
                run_cases(libraries, command.absolute())
    finally:
        tables.write(findings, options, is_final=True)
        right = ", ".join(tables.right_models(findings)) or "no model"
        print(f"Right against ONNX Runtime: {right}")
        print(tables.summary(findings), flush=True)
    # A run that measured nothing has verified nothing, so it fails too.
    has_failed = findings.disagreements or findings.our_failures or not findings.results
    return 1 if has_failed else 0
