"""Computes the polynomial coefficients, tables and split constants of the scalar functions, and writes them in place.

It prints each set's form, its interval, and the greatest relative error of the approximation in exact arithmetic.
It needs numpy and mpmath. `constants.py` lists the sets. Run `cargo fmt` after it has changed a Rust file.
"""

import argparse
import re
import sys
import textwrap
from itertools import islice
from pathlib import Path

import numpy as np
from constants import Constants, all_constants

ROOT = Path(__file__).resolve().parents[2]
FLOAT = re.compile(r"(?<![\w.])-?\d[\d_]*(?:\.\d[\d_]*(?:e-?\d+)?|e-?\d+)")
WORD = re.compile(r"0x[0-9a-f]{8}")
TABLE = re.compile(r"^    Table\(\[[^]]*\]\)[,;]", re.MULTILINE)


def parse(literal: str, constants: Constants) -> float:
    return float(constants.precision(float(literal))) if constants.precision else int(literal, 16)


def spell(value: float, constants: Constants) -> str:
    """The shortest literal that reads back as the value."""
    if not constants.precision:
        return f"{int(value):#010x}"
    if value == 0 or abs(value) >= 1e-3:
        return np.format_float_positional(constants.precision(value), trim="0")
    return np.format_float_scientific(constants.precision(value), trim="-", exp_digits=1)


def substitute(text: str, constants: Constants) -> str:
    """Replaces each literal of the set whose value differs, and leaves the spelling of the others."""
    if text.count(constants.anchor) != 1:
        sys.exit(f"{constants.path}: `{constants.anchor}` must occur once; update the anchor in constants.py")
    start = text.index(constants.anchor) + len(constants.anchor)
    literals = islice((FLOAT if constants.precision else WORD).finditer(text, start), len(constants.values))
    for literal, value in reversed(list(zip(literals, constants.values, strict=True))):
        if parse(literal[0], constants) != value:
            text = text[: literal.start()] + spell(value, constants) + text[literal.end() :]
    return text


def wrap_tables(text: str) -> str:
    """rustfmt skips the tables, since it would give each number a line."""
    wrapper = textwrap.TextWrapper(120, " " * 4, " " * 8, break_on_hyphens=False)
    return TABLE.sub(lambda table: wrapper.fill(" ".join(table[0].split())), text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if a source has other numbers")
    check = parser.parse_args().check
    stale = 0
    for constants in all_constants():
        path = ROOT / constants.path
        before = path.read_text(encoding="utf-8")
        after = substitute(before, constants)
        error = "" if constants.error is None else f"; error {constants.error:.2e}"
        status = "same" if after == before else "DIFFERS" if check else "updated"
        print(f"{status:7} {constants.path}, after `{constants.anchor}`: {constants.form}{error}")
        stale += after != before
        if after != before and not check:
            path.write_text(wrap_tables(after), encoding="utf-8", newline="\n")
    if check and stale:
        sys.exit(f"{stale} sets of constants differ from what this script computes; run it without --check")


if __name__ == "__main__":
    main()
