"""Each set of constants in the sources: where it stands, what it approximates, and how it is computed.

A fit's weight is the factor from the polynomial's error to the relative error of the op that uses it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import factorial

import numpy as np
from minimax import (
    Fit,
    Function,
    Precision,
    Real,
    fit_polynomial,
    fit_ratio,
    least_squares,
)
from mpmath import (  # type: ignore[import-untyped]
    atan,
    atanh,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    ln,
    log10,
    mpf,
    nint,
    pi,
    sin,
    sqrt,
    tanh,
    workdps,
)

F32, F64 = np.float32, np.float64
CPU = "src/backend/cpu"
MATH = f"{CPU}/tuned/math"
HALF_LN_2 = ln(2) / 2


@dataclass(frozen=True)
class Constants:
    path: str
    anchor: str
    """Text that occurs once in the file. The values are the next literals after it."""
    precision: Precision | None
    """None stands for hexadecimal words."""
    values: Sequence[float]
    form: str
    error: float | None = None


def square(x: Real) -> Real:
    return x * x


def normal_tail(x: Real) -> Real:
    return erfc(x / sqrt(2)) / 2


def scaled_normal_tail(x: Real) -> Real:
    return normal_tail(x) * exp(x * x / 2)


def exp_remainder(r: Real) -> Real:
    return (expm1(r) - r) / r**2


def split(value: Real, *bits: int) -> list[float]:
    """Pieces that add up to `value`, each rounded to so many significant bits (Cody and Waite's reduction)."""
    pieces = []
    for count in bits:
        unit = mpf(2) ** (floor(ln(abs(value)) / ln(2)) + 1 - count)
        pieces.append(float(nint(value / unit) * unit))
        value -= pieces[-1]
    return pieces


@dataclass(frozen=True)
class Polynomial:
    form: str
    function: Function
    weight: Function
    interval: tuple[Real, Real]
    argument: Function = lambda x: x

    def at(self, path: str, anchor: str, terms: int, precision: Precision = F32) -> Constants:
        fit = fit_polynomial(self.function, self.weight, self.interval, terms, precision, self.argument)
        low, high = map(float, self.interval)
        return Constants(
            path, anchor, precision, fit.coefficients, f"{self.form}, x from {low:.4g} to {high:.4g}", fit.error
        )


def odd_remainder(name: str, function: Function, end: Real, slope: int = 1) -> Polynomial:
    """For an odd function that is computed as `slope * x + x^3 p(x^2)`."""
    return Polynomial(
        f"{name} = {'x' if slope == 1 else f'{slope}x'} + x^3 p(x^2)",
        lambda x: (function(x) - slope * x) / x**3,
        lambda x: x**3 / function(x),
        (0, end),
        square,
    )


# The logarithm's argument is reduced to between sqrt(1/2) and sqrt(2), which is (1 + x) / (1 - x) for these x.
LOG = odd_remainder("2 atanh(x)", lambda x: 2 * atanh(x), (sqrt(2) - 1) / (sqrt(2) + 1), slope=2)


def shader_constants(precision: Precision) -> Iterator[Constants]:
    """The constants of f32.wgsl or f64.wgsl. The ends of erf and of the normal tail are those files' limits."""
    is_single = precision is F32
    path, bits = ("shaders/scalar/f32.wgsl", 24) if is_single else ("shaders/scalar/f64.wgsl", 53)
    ln_2 = split(ln(2), 16 if is_single else 40, bits)
    yield Constants(path, "const FLOAT_LN_2_HEAD", precision, ln_2, "ln 2 in two pieces")
    yield Constants(path, "const FLOAT_QUARTER_PI_TAIL", precision, split(pi / 4, bits, bits)[1:], "the rest of pi/4")
    half_pi = split(pi / 2, *[12 if is_single else 33] * 3, bits)
    yield Constants(path, "const FLOAT_HALF_PI_PIECES", precision, half_pi, "pi/2 in four pieces")

    # expm1 shares the polynomial of exp, and needs more of it.
    exp_form = Polynomial("expm1(x) = x + x^2 p(x)", exp_remainder, lambda x: x * x / expm1(x), (-HALF_LN_2, HALF_LN_2))
    cos_form = Polynomial(
        "cos(x) = 1 - x^2 / 2 + x^4 p(x^2)",
        lambda x: (cos(x) - 1 + x * x / 2) / x**4,
        lambda x: x**4 / cos(x),
        (0, pi / 4),
        square,
    )
    erf_form = Polynomial(
        "erf(x) = -expm1(x p(x) - x)",
        lambda x: ln(erfc(x)) / x + 1,
        lambda x: x * erfc(x) / erf(x),
        (0, mpf(4 if is_single else 6)),
    )
    for name, form, single_terms, double_terms in [
        ("exp", exp_form, 5, 11),
        ("log", LOG, 4, 8),
        ("sin", odd_remainder("sin(x)", sin, pi / 4), 3, 6),
        ("cos", cos_form, 3, 6),
        ("atan", odd_remainder("atan(x)", atan, mpf(0.5)), 5, 13),
        ("erf", erf_form, 9, 23),
    ]:
        yield form.at(path, f"fn {name}_polynomial(", single_terms if is_single else double_terms, precision)

    end, degree = (14.75, 5) if is_single else (38.875, 10)
    fit = fit_ratio(scaled_normal_tail, mpf(end), degree, precision)
    ratio = f"the normal tail = e^(-x^2 / 2) p(x) / q(x), x from 0 to {end}"
    yield Constants(path, "fn normal_tail_ratio(", precision, fit.coefficients, ratio, fit.error)


# gelu_tanh(x) is x times the logistic function of `GELU_LINEAR * x + GELU_CUBIC * x^3`.
GELU_LINEAR = sqrt(8 / pi)
GELU_CUBIC = GELU_LINEAR * mpf("0.044715")


def shared_shader_constants() -> Iterator[Constants]:
    """The constants of float.wgsl, which serve both precisions."""
    path = "shaders/scalar/float.wgsl"
    named = [float(value) for value in (ln(2), 1 / ln(2), 1 / ln(10), pi / 4)]
    yield Constants(path, "const FLOAT_LN_2:", F64, named, "ln 2, log2(e), log10(e) and pi/4")
    yield Constants(
        path, "let tail = float_pinned(fma(n, ", F64, split(log10(2), 13, 53)[::-1], "log10(2) in two pieces"
    )
    yield Constants(path, "let n = floor(fma(size, ", F64, [float(2 / pi)], "2/pi")
    yield Constants(path, "fn gelu_tanh_float(", F64, [float(GELU_CUBIC), float(GELU_LINEAR)], "the cubic of gelu_tanh")
    with workdps(400):
        words = [int(2 / pi * 2 ** (32 * index)) % 2**32 for index in range(1, 38)]
    yield Constants(path, "fn two_over_pi_word(", None, words, "the first 1184 bits of 2/pi")
    high, low = divmod(int(pi / 4 * 2**64), 2**32)
    yield Constants(path, "let crossed", None, [low, high, high], "the first 64 bits of pi/4")


def series_constants() -> Iterator[Constants]:
    """The Taylor series of elementary.rs, as the divisors of their terms. The error is the first term left out."""
    path = f"{CPU}/elementary.rs"
    odd = [2 * k + 1 for k in range(10)]
    for anchor, form, divisors, last_power, end in [
        ("power * series(", "exp(x)", [factorial(k) for k in range(10)], 9, HALF_LN_2),
        ("ratio * series(ratio * ratio", "atanh(x) / x", odd[:8], 14, LOG.interval[1]),
        ("angle * series(", "sin(x) / x", [factorial(k) for k in odd[:8]], 14, pi / 2),
        ("ratio * series(-ratio * ratio", "atan(x) / x", odd, 18, sqrt(2) - 1),
    ]:
        error = float(end**last_power / divisors[-1])
        yield Constants(path, anchor, F64, divisors[:-1], f"the series of {form}, |x| up to {float(end):.4g}", error)


def vector_constants() -> Iterator[Constants]:
    """The constants of the CPU's SIMD functions, but for their tables."""
    path = f"{MATH}/mod.rs"
    exp_form = Polynomial("exp(x) = 1 + x + x^2 p(x)", exp_remainder, lambda x: x * x / exp(x), (-HALF_LN_2, HALF_LN_2))
    yield exp_form.at(path, "fn exp_reduced<", 5)
    step = HALF_LN_2 / 32
    exp_step = Polynomial("exp(x) = 1 + x p(x)", lambda x: expm1(x) / x, lambda x: x / exp(x), (-step, step))
    yield exp_step.at(path, "(power * r).mul_add(", 2)
    yield odd_remainder("tanh(x)", tanh, mpf(0.625)).at(path, "let series = polynomial(square", 5)
    small_erf = Polynomial("erf(x) = x + x p(x^2)", lambda x: erf(x) / x - 1, lambda x: x / erf(x), (0, 1), square)
    yield small_erf.at(path, "size * size,", 7)
    large_erf = Polynomial(
        "erf(x) = 1 - exp(p(x - 1))", lambda x: ln(erfc(x)), lambda x: erfc(x) / erf(x), (1, 4), lambda x: x - 1
    )
    yield large_erf.at(path, "let log_erfc", 6)
    tail = Polynomial(
        "the normal tail = e^(-x^2 / 2) p((x - 3) / (x + 3)) / (x + 3)",
        lambda x: scaled_normal_tail(x) * (x + 3),
        lambda x: 1 / (scaled_normal_tail(x) * (x + 3)),
        (0, mpf(14.5)),
        lambda x: (x - 3) / (x + 3),
    )
    yield tail.at(path, "mul_add(inverse, V::splat(-1.0))", 9)
    cubic = split(GELU_LINEAR, 24, 24) + split(GELU_CUBIC, 24, 24)
    yield Constants(path, "fn gelu_tanh<", F32, cubic, "the cubic of gelu_tanh, each coefficient in two pieces")
    yield Constants(path, "const LN_2_PIECES", F32, split(ln(2), 9, 24), "ln 2 in two pieces")

    yield LOG.at(f"{MATH}/scalar.rs", "let series", 4)
    yield Constants(f"{MATH}/scalar.rs", "const PI_PIECES", F64, split(pi, 33, 53), "pi in two pieces")
    exp2 = Polynomial("2^x = 1 + x p(x)", lambda x: (2**x - 1) / x, lambda x: x / 2**x, (0, 1))
    yield exp2.at(f"{CPU}/tuned/attention/mod.rs", "polynomial(fraction", 5)


def pieces(name: str, function: Function, width: float, terms: int, slope_left_out: int = 0) -> Constants:
    """32 polynomials, of which number k is in the distance from `k * width`. Each power has a row of 32 values.

    These are least-squares fits on Chebyshev nodes. A piece's error is mostly the rounding of its constant term, which
    a minimax fit would spread over the whole piece, and which a least-squares fit confines to the middle.
    """
    function = cache(function)

    def piece(index: int) -> Fit:
        centre, half = index * mpf(width), mpf(width) / 2
        # A function that is 0 at 0 keeps its relative accuracy only if the first piece has no constant term.
        power = int(index == 0 and function(0) == 0)
        slope = slope_left_out if index == 0 else 0
        fit = fit_polynomial(
            lambda x: (function(x) - slope * x) / x**power,
            lambda x: x**power / function(x),
            (max(centre - half, 0), centre + half),
            terms - power,
            F32,
            lambda x: x - centre,
            least_squares,
            points_per_term=8,
        )
        return Fit(fit.coefficients + [0.0] * power, fit.error)

    fits = [piece(index) for index in range(32)]
    values = [width, *(fit.coefficients[row] for row in range(terms) for fit in fits)]
    form = f"32 polynomials of {terms} terms, x from 0 to {31.5 * width:.4g}"
    return Constants(f"{MATH}/tables.rs", f"static {name}:", F32, values, form, max(fit.error for fit in fits))


def table_constants() -> Iterator[Constants]:
    powers = [split(2 ** (mpf(k) / 32), 24)[0] for k in range(32)]
    yield Constants(f"{MATH}/tables.rs", "static POWERS_OF_TWO:", F32, powers, "2^(k / 32)")
    yield pieces("NORMAL_TAIL", normal_tail, 0.25, 8)
    yield pieces("ERF", erf, 17 / 128, 6, slope_left_out=1)
    yield pieces("TANH", tanh, 5 / 16, 7)


def all_constants() -> Iterator[Constants]:
    yield from shader_constants(F32)
    yield from shader_constants(F64)
    yield from shared_shader_constants()
    yield from series_constants()
    yield from vector_constants()
    yield from table_constants()
