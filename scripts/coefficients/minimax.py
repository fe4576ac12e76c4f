"""Weighted minimax fits by Remez's exchange algorithm, with coefficients that a float holds exactly.

All arithmetic is in 60 decimal digits, in software, so every machine computes the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal, getcontext
from itertools import groupby
from typing import Any

import mpmath  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

getcontext().prec = mpmath.mp.dps = 60

Real = Any
"""A number of mpmath, which has no type annotations."""
Function = Callable[[Real], Real]
Precision = type[np.float32] | type[np.float64]
Decimals = NDArray[np.object_]


@dataclass(frozen=True)
class Fit:
    coefficients: list[float]
    """In the order of Horner's rule, highest power first."""
    error: float
    """The greatest weighted error of the rounded coefficients, evaluated exactly."""


def chebyshev_nodes(low: Real, high: Real, count: int) -> list[Real]:
    """Points that crowd towards both ends, as the extrema of a fit's error do. An even count omits the middle."""
    return [low + (high - low) * mpmath.sinpi(mpmath.mpf(2 * k + 1) / (4 * count)) ** 2 for k in range(count)]


def sample(function: Function, points: list[Real]) -> Decimals:
    """mpmath supplies the special functions, but the standard library's decimals multiply ten times faster."""
    return np.array([Decimal(str(function(point))) for point in points])


def solve(matrix: Decimals, right: Decimals) -> Decimals:
    """Gauss-Jordan elimination with partial pivoting. NumPy's own solver takes only machine floats."""
    rows = np.column_stack([matrix, right])
    for column in range(len(rows)):
        pivot = column + int(np.argmax(abs(rows[column:, column])))
        rows[[column, pivot]] = rows[[pivot, column]]
        normalised = rows[column] / rows[column, column]
        rows = rows - np.outer(rows[:, column], normalised)
        rows[column] = normalised
    return rows[:, -1]


def alternating_extrema(errors: Decimals, least: Decimal, count: int) -> list[int]:
    """The positions of `count` extrema of alternating sign and at least this size, among them the greatest."""
    sizes = abs(errors)
    runs = groupby(np.flatnonzero(sizes >= least).tolist(), key=lambda at: errors[at] > 0)
    extrema = [max(run, key=lambda at: sizes[at]) for _, run in runs]
    while len(extrema) > count:
        extrema.pop(0 if sizes[extrema[0]] < sizes[extrema[-1]] else -1)
    return extrema


def remez(basis: Decimals, target: Decimals) -> Decimals:
    """The coefficients that minimise the greatest of `abs(basis @ coefficients - target)`.

    1. Pick one more reference point than there are coefficients.
    2. Solve for the coefficients whose errors at those points have one size and alternating signs.
    3. Move the reference to the extrema of the error, and repeat until it stays where it is.
    """
    # An odd first power changes sign at 0. Negating those rows restores the alternation that the method relies on.
    signs = np.array([1 if first > 0 else -1 for first in basis[:, 0]], dtype=object)
    basis, target = basis * signs[:, None], target * signs
    count = basis.shape[1] + 1
    reference = [(2 * k + 1) * len(target) // (2 * count) for k in range(count)]
    alternation = np.array([Decimal((-1) ** k) for k in range(count)])
    for _ in range(100):
        coefficients = solve(np.column_stack([basis[reference], alternation]), target[reference])[:-1]
        errors = basis @ coefficients - target
        previous, reference = reference, alternating_extrema(errors, min(abs(errors[reference])), count)
        if reference == previous:
            return coefficients
    raise ArithmeticError("the exchange did not converge")


def least_squares(basis: Decimals, target: Decimals) -> Decimals:
    """The coefficients that minimise the sum of the squares of `basis @ coefficients - target`."""
    return solve(basis.T @ basis, basis.T @ target)


Solver = Callable[[Decimals, Decimals], Decimals]


def round_in_turn(basis: Decimals, target: Decimals, precision: Precision, solver: Solver) -> Fit:
    """Rounds the first column's coefficient, fits the others again so that they make up for it, and so on."""
    rounded = []
    for column in range(basis.shape[1]):
        rounded.append(float(precision(solver(basis[:, column:], target)[0])))
        target = target - basis[:, column] * Decimal(rounded[-1])
    return Fit(rounded[::-1], float(max(abs(target))))


def fit_polynomial(
    function: Function,
    weight: Function,
    interval: tuple[Real, Real],
    terms: int,
    precision: Precision,
    argument: Function = lambda x: x,
    solver: Solver = remez,
    points_per_term: int = 64,
) -> Fit:
    """The polynomial p that minimises `weight(x) * (p(argument(x)) - function(x))` over the interval."""
    points = chebyshev_nodes(*interval, points_per_term * terms)
    weights, arguments = abs(sample(weight, points)), sample(argument, points)
    basis = np.column_stack([weights * arguments**power for power in range(terms)])
    return round_in_turn(basis, weights * sample(function, points), precision, solver)


def fit_ratio(function: Function, end: Real, degree: int, precision: Precision) -> Fit:
    """The ratio p / q with the least relative error from 0 to `end`, where q has this degree and p one less.

    It is exact at 0, where q is 1. The coefficients are p's and then q's. The relative error is
    (p - function * q) / (function * q), which is linear once the q in the divisor is taken from the previous round.
    """
    points = [end * node**2 for node in chebyshev_nodes(0, 1, 64 * degree)]
    arguments, values = sample(lambda x: x, points), sample(function, points)
    at_zero = Decimal(str(function(0)))
    powers = np.column_stack([arguments**power for power in range(1, degree + 1)])
    # The columns take turns, q's first, so that rounding goes from the lowest power up.
    basis = np.column_stack(
        [(powers[:, k // 2] if k % 2 else -values * powers[:, k // 2]) for k in range(2 * degree - 1)]
    )
    divisor = values * (1 + arguments) ** degree
    for solver in [least_squares] * 4 + [remez] * 4:
        coefficients = solver(basis / divisor[:, None], (values - at_zero) / divisor)
        divisor = values * (1 + powers @ coefficients[::2])
    fit = round_in_turn(basis / divisor[:, None], (values - at_zero) / divisor, precision, remez)
    return Fit([*fit.coefficients[1::2], float(at_zero), *fit.coefficients[::2], 1.0], fit.error)
