//! Tests WGSL's operators and built-in functions on f32 and f16, and on vectors and matrices of them.

use half::f16;
use test_support::{Outcome, Target};
use wgtensor::DeviceKind;

use super::table::{Case, Expected::Near, Row, Table, cases};

/// The operands have so few significant bits that every case not marked `Near` is exact, even in f16.
const COMPONENTWISE: &[Case] = cases![r;
    "x + y" => r.x + r.y,
    "x - y" => r.x - r.y,
    "x * y" => r.x * r.y,
    "-x * 2.0 + y" => r.y - 2.0 * r.x,
    "x / p" => Near(r.x / r.p),
    "x % 0.5" => r.x % 0.5,
    "x == y" => r.x == r.y,
    "x != y" => r.x != r.y,
    "x < y" => r.x < r.y,
    "x >= y" => r.x >= r.y,
    "$i(x)" => r.x as i32,
    "$u(x)" => r.x as u32,
    "$f(m) - $f($i(n))" => f64::from(r.m) - f64::from(r.n),
    "abs(x)" => r.x.abs(),
    "sign(x)" => if r.x == 0.0 { 0.0 } else { r.x.signum() },
    "min(x, y)" => r.x.min(r.y),
    "max(x, y)" => r.x.max(r.y),
    "clamp(x, -p, p)" => r.x.clamp(-r.p, r.p),
    "saturate(x)" => r.x.clamp(0.0, 1.0),
    "select(x, y, m < n)" => if r.m < r.n { r.y } else { r.x },
    "floor(x)" => r.x.floor(),
    "ceil(x)" => r.x.ceil(),
    "trunc(x)" => r.x.trunc(),
    "round(x)" => r.x.round_ties_even(),
    "fract(x)" => r.x - r.x.floor(),
    "modf(x).whole" => r.x.trunc(),
    "modf(x).fract" => r.x.fract(),
    // These use f32, because naga gives the `frexp` of an f16 a 16-bit exponent, where WGSL specifies an i32.
    "frexp($w(p)).exp" => libm::frexp(r.p).1,
    "frexp($w(-p)).fract" => libm::frexp(-r.p).0,
    "ldexp(x, $i(m % 8u) - 4)" => libm::ldexp(r.x, r.m as i32 % 8 - 4),
    "step(x, y)" => f64::from(r.x <= r.y),
    "fma(x, y, p)" => r.x * r.y + r.p,
    "mix(x, y, t)" => r.x + (r.y - r.x) * r.t,
    "mix(x, y, 0.25)" => r.x + (r.y - r.x) * 0.25,
    "smoothstep(-p, p, x)" => Near(smooth(((r.x + r.p) / (2.0 * r.p)).clamp(0.0, 1.0))),
    "sqrt(p)" => Near(r.p.sqrt()),
    "inverseSqrt(p)" => Near(r.p.sqrt().recip()),
    "exp(x)" => Near(r.x.exp()),
    "exp2(x)" => Near(r.x.exp2()),
    "log(p)" => Near(r.p.ln()),
    "log2(p)" => Near(r.p.log2()),
    "pow(p, x)" => Near(r.p.powf(r.x)),
    "sin(x)" => Near(r.x.sin()),
    "cos(x)" => Near(r.x.cos()),
    "tan(t)" => Near(r.t.tan()),
    "asin(t)" => Near(r.t.asin()),
    "acos(t)" => Near(r.t.acos()),
    "atan(x)" => Near(r.x.atan()),
    "atan2(p, x)" => Near(r.p.atan2(r.x)),
    "atan2(-p, x)" => Near((-r.p).atan2(r.x)),
    "sinh(x)" => Near(r.x.sinh()),
    "cosh(x)" => Near(r.x.cosh()),
    "tanh(x)" => Near(r.x.tanh()),
    "asinh(t)" => Near(r.t.asinh()),
    "acosh(p + 1.0)" => Near((r.p + 1.0).acosh()),
    "atanh(t)" => Near(r.t.atanh()),
    "degrees(x)" => Near(r.x.to_degrees()),
    "radians(x * 32.0)" => Near((r.x * 32.0).to_radians()),
];

fn smooth(t: f64) -> f64 {
    t * t * (3.0 - 2.0 * t)
}

pub fn f32_built_ins_have_their_values(target: Target) -> Outcome {
    Table::componentwise(COMPONENTWISE).check(target)
}

pub fn f16_built_ins_have_their_values(target: Target) -> Outcome {
    Table { float: "f16", ..Table::componentwise(COMPONENTWISE) }.check(target)
}

type Vector = [f64; 3];

/// WGSL helpers that build vectors of small whole numbers, so that a product of three components is exact in f16.
/// `Row::u` and `Row::v` are the same in Rust.
const VECTORS: &str = "
    fn u(x: $f, y: $f) -> vec3<$f> { return vec3(floor(x), floor(y), 2.0); }
    fn v(p: $f, y: $f) -> vec3<$f> { return vec3(ceil(p), -1.0, ceil(y)); }
    const UP = vec3<$f>(0.0, 1.0, 0.0);";

impl Row {
    fn u(self) -> Vector {
        [self.x.floor(), self.y.floor(), 2.0]
    }

    fn v(self) -> Vector {
        [self.p.ceil(), -1.0, self.y.ceil()]
    }

    /// The component that this row's cases select, which is `m % 3u` in WGSL.
    fn k(self) -> usize {
        self.m as usize % 3
    }

    /// The column of `mat2x3(u, v)` that this row's cases select, which is `n % 2u` in WGSL.
    fn column(self) -> Vector {
        [self.u(), self.v()][self.n as usize % 2]
    }
}

fn dot(a: Vector, b: Vector) -> f64 {
    (0..3).map(|k| a[k] * b[k]).sum()
}

fn cross(a: Vector, b: Vector) -> Vector {
    [0, 1, 2].map(|k| a[(k + 1) % 3] * b[(k + 2) % 3] - a[(k + 2) % 3] * b[(k + 1) % 3])
}

/// WGSL's `refract`, for a surface whose normal is `UP`.
fn refract(ray: Vector, ratio: f64) -> Vector {
    let k = 1.0 - ratio * ratio * (1.0 - ray[1] * ray[1]);
    if k < 0.0 { [0.0; 3] } else { [ratio * ray[0], -k.sqrt(), ratio * ray[2]] }
}

const GEOMETRY: &[Case] = cases![r;
    "dot(u(x, y), v(p, y))" => dot(r.u(), r.v()),
    "cross(u(x, y), v(p, y))[m % 3u]" => cross(r.u(), r.v())[r.k()],
    "length(u(x, y))" => Near(dot(r.u(), r.u()).sqrt()),
    "length(x)" => Near(r.x.abs()),
    "distance(vec2(x, y), vec2(p, t))" => Near((r.x - r.p).hypot(r.y - r.t)),
    "distance(x, y)" => Near((r.x - r.y).abs()),
    "normalize(u(x, y))[m % 3u]" => Near(r.u()[r.k()] / dot(r.u(), r.u()).sqrt()),
    "reflect(u(x, y), UP)[m % 3u]" => r.u()[r.k()] * [1.0, -1.0, 1.0][r.k()],
    "refract(vec3(0.5, -0.5, t), UP, ceil(p) / 2.0)[m % 3u]" => Near(refract([0.5, -0.5, r.t], r.p.ceil() / 2.0)[r.k()]),
    "faceForward(v(p, y), u(x, y), UP)[m % 3u]" => r.v()[r.k()] * if r.y < 0.0 { 1.0 } else { -1.0 },
    "(2.0 - u(x, y) * p)[m % 3u]" => 2.0 - r.u()[r.k()] * r.p,
    "vec4(u(x, y).zx, vec2(p, t).yy).wzyx[m % 4u]" => [r.t, r.t, r.x.floor(), 2.0][r.m as usize % 4],
    "select(u(x, y), v(p, y), a < b)[m % 3u]" => if r.a < r.b { r.v()[r.k()] } else { r.u()[r.k()] },
    "mat2x3(u(x, y), v(p, y))[n % 2u][m % 3u]" => r.column()[r.k()],
    "transpose(mat2x3(u(x, y), v(p, y)))[m % 3u][n % 2u]" => r.column()[r.k()],
    "(mat2x3(u(x, y), v(p, y)) * vec2(x, p))[m % 3u]" => r.u()[r.k()] * r.x + r.v()[r.k()] * r.p,
    "(u(x, y) * mat2x3(u(x, y), v(p, y)))[n % 2u]" => dot(r.u(), r.column()),
    "let w = mat2x3(u(x, y), v(p, y)); => (transpose(w) * w)[n % 2u].y" => dot(r.v(), r.column()),
    "let w = mat2x3(u(x, y), v(p, y)); => (w * p + 2.0 * w - w)[n % 2u][m % 3u]" => r.column()[r.k()] * (r.p + 1.0),
    "var w = mat2x3(u(x, y), v(p, y)); w[1][m % 3u] = t; w *= p; => w[n % 2u][m % 3u]" => [r.u()[r.k()], r.t][r.n as usize % 2] * r.p,
    "mat2x3<f32>(mat2x3(u(x, y), v(p, y)))[n % 2u].x" => r.column()[0],
    "determinant(mat2x2(x, y, p, 1.0))" => r.x - r.y * r.p,
    "determinant(mat3x3(u(x, y), v(p, y), UP))" => cross(r.u(), r.v())[1],
    "determinant(mat4x4(vec4(u(x, y), 0.0), vec4(v(p, y), 0.0), vec4(1.0, 2.0, 1.0, -2.0), vec4(UP, 0.0)))" =>
        2.0 * cross(r.u(), r.v())[1],
];

pub fn f32_vectors_and_matrices_have_their_values(target: Target) -> Outcome {
    Table { items: VECTORS, ..Table::new(GEOMETRY) }.check(target)
}

pub fn f16_vectors_and_matrices_have_their_values(target: Target) -> Outcome {
    Table { float: "f16", items: VECTORS, ..Table::new(GEOMETRY) }.check(target)
}

/// Two f16 values packed into a word.
fn bits(low: f64, high: f64) -> u32 {
    u32::from(f16::from_f64(low).to_bits()) | u32::from(f16::from_f64(high).to_bits()) << 16
}

pub fn f16_rounding_conversions_and_bitcasts_are_exact(target: Target) -> Outcome {
    // The table widens each result to f32. WGSL lets a driver cancel that against a conversion to f16, since the result
    // is then more accurate, and NVIDIA's Vulkan driver does. The bits of the conversion are checked on every target.
    if target != Target::Vulkan || target.open()?.info().kind == DeviceKind::Software {
        Table { float: "f16", ..Table::new(cases![r; "f16(f32(p) + 0x1p-16f)" => r.p,]) }.check(target)?;
    }
    let cases: &[Case] = cases![r;
        "p + 0x1p-14" => f16::from_f64(r.p + 1.0 / 16384.0).to_f64(),
        "bitcast<u32>(vec2(f16(f32(p) + 0x1p-16f), x))" => bits(r.p, r.x),
        "f16(4096u + 4u * m + 1u)" => f64::from(4096 + 4 * r.m),
        "bitcast<u32>(vec2(x, t))" => bits(r.x, r.t),
        "bitcast<vec2<i32>>(vec4(x, y, p, t))[m % 2u]" => [bits(r.x, r.y), bits(r.p, r.t)][r.m as usize % 2],
        "bitcast<f32>(vec2(x, p))" => f64::from(f32::from_bits(bits(r.x, r.p))),
        "bitcast<vec2<f16>>(pack2x16float(vec2(f32(x), f32(y))))[m % 2u]" => [r.x, r.y][r.m as usize % 2],
        "bitcast<vec4<f16>>(vec2(0x3c00c000u, 0x44003c00u + (n << 16u)))[m % 4u]" =>
            [-2.0, 1.0, 1.0, 4.0 + f64::from(r.n) / 256.0][r.m as usize % 4],
        "u32(bitcast<vec2<f16>>(0xfc007c00u + (n >> 8u))[m % 2u])" => [65_504, 0][r.m as usize % 2],
        "i32(bitcast<vec2<f16>>(0xfc007c00u + (n >> 8u))[m % 2u])" => [65_504, -65_504][r.m as usize % 2],
        "HALF * STEPS[m % 2u].y + carried" => [1.0, 2.0][r.m as usize % 2] + 0.25,
        "cells[row % 64u].y = x; => cells[row % 64u].x + cells[row % 64u].y" => r.x,
    ];
    let items = "
        const HALF = 0.5h;
        const STEPS = array(vec3(1h, 2h, 3h), vec3(4h));
        var<private> carried = 0.25h;
        var<workgroup> cells: array<vec3<f16>, 64>;";
    Table { float: "f16", items, ..Table::new(cases) }.check(target)
}
