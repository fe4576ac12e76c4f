"""Starts the benchmark in a Python that has the peer libraries.

Unless `--python` names one, the first run installs them in a virtual environment.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

from benchmark import options


def install() -> Path:
    folder = options.WORK / "python"
    python = folder / "bin/python"
    wanted = options.PACKAGE / "requirements.txt"
    # This copy is written last, so an interrupted installation starts again.
    installed = folder / wanted.name
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing the Python peers in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        pip = [str(python), "-m", "pip", "install", "--requirement", str(wanted)]
        if subprocess.run(pip, stdout=sys.stderr, check=False).returncode:
            sys.exit("pip failed; --python takes an environment of your own")
        installed.write_text(wanted.read_text())
    return python


def main() -> None:
    python = str(options.parse().python or install())
    folders = filter(None, [str(options.PACKAGE), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(folders),
        # A folder such as `onnx` in the current one must not be taken for a package.
        "PYTHONSAFEPATH": "1",
    }
    try:
        os.execvpe(python, [python, "-m", "benchmark", *sys.argv[1:]], environment)
    except OSError as error:
        sys.exit(f"cannot start {python}: {error}")


if __name__ == "__main__":
    main()
