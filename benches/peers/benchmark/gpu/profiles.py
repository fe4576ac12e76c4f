"""Spends what is left of the budget on `wgtensor run --trace`, to show each op's time."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from ..jobs import Job
from . import files
from .cases import Sizes
from .libraries import Libraries

PROFILED = "minilm", "resnet50", "minilm-batch-f16", "resnet50-batch-f16", "smollm2"


def profile(command: Path, job: Job, selector: str, libraries: Libraries) -> str:
    """Runs `wgtensor run --trace`, and returns its output, which ends with a table by
    op.
    """
    inputs = [f"--input={name}={path}" for name, path in job.inputs.items()]
    outputs = [f"--output-dir={job.folder}", f"--trace={job.folder}/trace.json"]
    flags = [f"--device={selector}", "--no-fallback", "--repeat=1"]
    try:
        done = subprocess.run(
            [command, "run", job.onnx[0].file, *inputs, *outputs, *flags],
            env=libraries.environment(),
            capture_output=True,
            text=True,
            timeout=libraries.clock.reply_timeout(),
            check=False,
        )
    except subprocess.TimeoutExpired:
        problem = "it did not end in time"
        if not libraries.clock.left():
            return problem
    except OSError as error:
        problem = f"cannot start {command}: {error}"
    else:
        if not done.returncode:
            return done.stdout.strip()
        problem = f"it ended with status {done.returncode}. {done.stderr.strip()}"
    libraries.findings.fail(
        f"profile of {job.case.name} on {selector}: {problem}", True
    )
    return problem


def write(command: Path, sizes: Sizes, libraries: Libraries) -> None:
    findings, text = libraries.findings, ""
    file = libraries.clock.options.output / "profiles.md"
    file.unlink(missing_ok=True)
    for result in (findings.results[x] for x in PROFILED if x in findings.results):
        if not libraries.clock.left():
            findings.omissions.append(f"The profiles, from {result.case.name} on")
            return
        with TemporaryDirectory(dir=libraries.root) as folder:
            job = files.write(result.case, sizes, libraries.root, Path(folder))
            for card in (card for card in findings.cards if result.best(card.selector)):
                table = profile(command, job, card.selector, libraries)
                title = f"{job.case.title}, on {card.selector} ({card.name})"
                text += f"## {title}\n\n```text\n{table}\n```\n\n"
                file.write_text(text)
