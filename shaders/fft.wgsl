// The discrete Fourier transform of lines of any length. `fft_load` makes dense complex lines, each `fft_pass` is one
// step of Stockham's algorithm on them, and `fft_store` writes the result. An inverse transform is a forward one between
// two conjugations.
//
// A length with a large prime factor uses Bluestein's algorithm, which CHIRPS selects. With c(j) = exp(-iπ j² / len),
// result k is c(k) times the convolution of x(j) c(j) with the conjugate of c. That convolution is a product of two
// transforms of a longer, padded length. The conjugate of c is transformed as one more line, after the data's.
//
// The prelude gives T, the input `x` and the output `out`. `fft_pass` needs RADIX. `fft_load` and `fft_store` need
// INVERSE, CHIRPS, and REAL, which says that the signal is real and its spectrum holds only the first half.

struct Params {
    first_group: u32,
    // The number of invocations that have work.
    count: u32,
    len: u32,
    // The length of the dense lines, which is `len` unless CHIRPS.
    padded: u32,
    lines: u32,
    // For `fft_pass`, the length of the transforms that the earlier passes have finished. For `fft_store`, the number
    // of results in a line.
    span: u32,
    // The strides of `x` along a line, and from a real part to its imaginary part.
    x_stride: u32,
    part_stride: u32,
    // The view is the lines of `x`.
    walks: array<Walk, 1>,
}

const GROUP = 128u;

alias Complex = vec2<T>;

fn times(a: Complex, b: Complex) -> Complex {
    return Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

fn conjugate(a: Complex) -> Complex {
    return Complex(a.x, -a.y);
}

// exp(-2πi k / n), for k below n. The nearest quarter turn is taken out in integers, so the angle loses no digits.
fn root_of_unity(k: u32, n: u32) -> Complex {
    let turns = (4u * k + n / 2u) / n;
    let rest = 2.0 * FLOAT_QUARTER_PI * div_float(T(bitcast<i32>(4u * k - turns * n)), T(n));
    return Complex(sin_of_turns(turns + 1u, rest), sin_of_turns(turns + 2u, rest));
}

// c(j), for j below `len`. The square does not fit a word, so it is reduced by doubling and adding.
fn chirp(j: u32) -> Complex {
    let period = 2u * params.len;
    var square = 0u;
    for (var bit = 32u - countLeadingZeros(j); bit > 0u; bit--) {
        square = (2u * square + ((j >> (bit - 1u)) & 1u) * j) % period;
    }
    return root_of_unity(square, period);
}

fn load_complex(at: u32) -> Complex {
    return Complex(load_x(2u * at), load_x(2u * at + 1u));
}

fn store_complex(at: u32, value: Complex) {
    store_out(2u * at, value.x);
    store_out(2u * at + 1u, value.y);
}

// Element j of a line of the input. A real signal's spectrum is symmetric, and real at 0 and at half of its length.
fn sample(line: u32, j: u32) -> Complex {
    let mirrors = REAL & INVERSE & (2u * j > params.len);
    let at = locate(0u, line).x + select(j, params.len - j, mirrors) * params.x_stride;
    if REAL & (!INVERSE | (j == 0u) | (2u * j == params.len)) {
        return Complex(load_x(at), 0.0);
    }
    let value = Complex(load_x(at), load_x(at + params.part_stride));
    return select(value, conjugate(value), INVERSE != mirrors);
}

@compute @workgroup_size(GROUP)
fn fft_load(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at >= params.count {
        return;
    }
    let line = at / params.padded;
    let j = at - line * params.padded;
    let distance_from_0 = min(j, params.padded - j);
    var value = Complex(0.0, 0.0);
    if (line < params.lines) & (j < params.len) {
        value = sample(line, j);
        if CHIRPS {
            value = times(value, chirp(j));
        }
    } else if CHIRPS & (line == params.lines) & (distance_from_0 < params.len) {
        // This also holds the factor of the inverse transform that ends the convolution.
        value = conjugate(chirp(distance_from_0)) * div_float(1.0, T(params.padded));
    }
    store_complex(at, value);
}

// An invocation joins one element of each of RADIX transforms of `span` into RADIX elements of a longer one.
@compute @workgroup_size(GROUP)
fn fft_pass(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at >= params.count {
        return;
    }
    let butterflies = params.padded / RADIX;
    let line = at / butterflies;
    let j = at - line * butterflies;
    let k = j % params.span;
    var terms: array<Complex, RADIX>;
    var roots: array<Complex, RADIX>;
    for (var q = 0u; q < RADIX; q++) {
        let term = load_complex(line * params.padded + j + q * butterflies);
        terms[q] = times(term, root_of_unity(q * k, params.span * RADIX));
        roots[q] = root_of_unity(q, RADIX);
    }
    for (var p = 0u; p < RADIX; p++) {
        var sum = terms[0];
        for (var q = 1u; q < RADIX; q++) {
            sum += times(terms[q], roots[p * q % RADIX]);
        }
        store_complex(line * params.padded + (j - k) * RADIX + k + p * params.span, sum);
    }
}

// Multiplies each line by the last. The result is conjugated, so that the forward transform after it is an inverse one.
@compute @workgroup_size(GROUP)
fn fft_filter(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at < params.count {
        let response = load_complex(params.lines * params.padded + at % params.padded);
        store_complex(at, conjugate(times(load_complex(at), response)));
    }
}

@compute @workgroup_size(GROUP)
fn fft_store(@builtin(global_invocation_id) id: vec3<u32>) {
    let at = params.first_group * GROUP + id.x;
    if at >= params.count {
        return;
    }
    let line = at / params.span;
    let k = at - line * params.span;
    var value = load_complex(line * params.padded + k);
    if CHIRPS {
        value = times(conjugate(value), chirp(k));
    }
    if INVERSE {
        value = conjugate(value) * div_float(1.0, T(params.len));
    }
    if REAL & INVERSE {
        store_out(at, value.x);
    } else if REAL & ((k == 0u) | (2u * k == params.len)) {
        // These are real. Rounding must not give them an imaginary part, whose sign would decide their phase.
        store_complex(at, Complex(value.x, 0.0));
    } else {
        store_complex(at, value);
    }
}
