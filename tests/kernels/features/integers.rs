//! Tests WGSL's operators and built-in functions on integers and bools, including its defined results for overflow,
//! division by zero and oversized shifts.

use test_support::{Outcome, Target};

use super::table::{Expected::Near, Table, cases};

pub fn integer_operators_wrap_and_never_trap(target: Target) -> Outcome {
    Table::componentwise(cases![r;
        "a + b" => r.a.wrapping_add(r.b),
        "a - b" => r.a.wrapping_sub(r.b),
        "a * b" => r.a.wrapping_mul(r.b),
        "a / b" => r.a.checked_div(r.b).unwrap_or(r.a),
        "a % b" => r.a.checked_rem(r.b).unwrap_or(0),
        "a / 7u + a % 10u" => r.a / 7 + r.a % 10,
        "i + j" => r.i.wrapping_add(r.j),
        "i - j" => r.i.wrapping_sub(r.j),
        "i * j" => r.i.wrapping_mul(r.j),
        "i / j" => r.i.checked_div(r.j).unwrap_or(r.i),
        "i % j" => r.i.checked_rem(r.j).unwrap_or(0),
        "i / 4 + i % 8" => r.i / 4 + r.i % 8,
        "-i" => r.i.wrapping_neg(),
        "~a" => !r.a,
        "(a & b) + (a | m) + (a ^ n)" => (r.a & r.b).wrapping_add(r.a | r.m).wrapping_add(r.a ^ r.n),
        "a << b" => r.a.wrapping_shl(r.b),
        "a >> b" => r.a.wrapping_shr(r.b),
        "i << m" => r.i.wrapping_shl(r.m),
        "i >> m" => r.i.wrapping_shr(r.m),
        "a == b" => r.a == r.b,
        "a != b" => r.a != r.b,
        "a < b" => r.a < r.b,
        "a >= b" => r.a >= r.b,
        "i <= j" => r.i <= r.j,
        "i > j" => r.i > r.j,
        "(a < b) & !(m < n)" => r.a < r.b && r.m >= r.n,
        "(a < b) | (m < n)" => r.a < r.b || r.m < r.n,
        "(a < b) != $b(m)" => (r.a < r.b) != (r.m != 0),
        "abs(i)" => r.i.wrapping_abs(),
        "abs(a)" => r.a,
        "sign(i)" => r.i.signum(),
        "min(a, b) ^ max(a, m)" => r.a.min(r.b) ^ r.a.max(r.m),
        "min(i, j) ^ max(i, $i(m))" => r.i.min(r.j) ^ r.i.max(r.m as i32),
        "clamp(a, m, m + n)" => r.a.clamp(r.m, r.m + r.n),
        "clamp(i, -$i(m), $i(n))" => r.i.clamp(-(r.m as i32), r.n as i32),
        "select(a, b, m < n)" => if r.m < r.n { r.b } else { r.a },
        "$f(a >> $u(8))" => f64::from(r.a >> 8),
        "$f(i)" => Near(r.i.into()),
        "$f(a)" => Near(r.a.into()),
        "$f(m < n)" => f64::from(r.m < r.n),
        "$i(x)" => r.x as i32,
        "$u(x)" => r.x as u32,
        "$i(floor(x) * 1e10)" => ((r.x.floor() * 1e10) as i32).min(0x7fff_ff80),
        "$u(floor(x) * 1e10)" => ((r.x.floor() * 1e10) as u32).min(0xffff_ff00),
        "$b(x)" => r.x != 0.0,
        "bitcast<$i>(p)" => (r.p as f32).to_bits(),
        "bitcast<$f>((a & $u(0x807fffff)) | $u(0x3f800000))" => f64::from(f32::from_bits(r.a & 0x807f_ffff | 0x3f80_0000)),
    ])
    .check(target)
}

/// The mask of `count` bits from `offset`, cut off at the word's end.
fn field(offset: u32, count: u32) -> u32 {
    (offset..(offset + count).min(32)).map(|bit| 1 << bit).sum()
}

/// Extracts that bit field from `word`, and sign-extends it.
fn signed_field(word: u32, offset: u32, count: u32) -> i32 {
    let mask = field(offset, count);
    if mask == 0 { 0 } else { ((word << mask.leading_zeros()) as i32) >> (32 - mask.count_ones()) }
}

pub fn bit_built_ins_have_their_values(target: Target) -> Outcome {
    Table::componentwise(cases![r;
        "countOneBits(a)" => r.a.count_ones(),
        "countOneBits(i)" => r.i.count_ones(),
        "countLeadingZeros(a)" => r.a.leading_zeros(),
        "countLeadingZeros(i)" => r.i.leading_zeros(),
        "countTrailingZeros(a)" => r.a.trailing_zeros(),
        "countTrailingZeros(i)" => r.i.trailing_zeros(),
        "reverseBits(a)" => r.a.reverse_bits(),
        "reverseBits(i)" => r.i.reverse_bits(),
        "firstLeadingBit(a)" => r.a.checked_ilog2().unwrap_or(!0),
        "firstLeadingBit(i)" => r.i.max(!r.i).checked_ilog2().unwrap_or(!0),
        "firstTrailingBit(a)" => if r.a == 0 { !0 } else { r.a.trailing_zeros() },
        "firstTrailingBit(i)" => if r.a == 0 { !0 } else { r.a.trailing_zeros() },
        "extractBits(a, 4u, 9u)" => r.a >> 4 & 0x1ff,
        "extractBits(i, 4u, 9u)" => r.i << 19 >> 23,
        "insertBits(i, j, 8u, 8u)" => r.i & !0xff00 | (r.j & 0xff) << 8,
    ])
    .check(target)
}

/// Packs `N` fields of `32 / N` bits into a word, with the first in the lowest bits.
fn pack<const N: usize>(fields: [i32; N]) -> u32 {
    let bits = 32 / N as u32;
    (0..).zip(fields).map(|(k, value)| (value as u32 & field(0, bits)) << (k * bits)).sum()
}

/// The reference for the `pack*unorm` and `pack*snorm` functions: clamp to `least..=1`, scale, round and pack.
fn normalised<const N: usize>(values: [f64; N], least: f64, scale: f64) -> u32 {
    pack(values.map(|value| (0.5 + scale * value.clamp(least, 1.0)).floor() as i32))
}

pub fn packing_built_ins_have_their_values(target: Target) -> Outcome {
    Table::new(cases![r;
        "extractBits(a, m, n)" => (r.a & field(r.m, r.n)).wrapping_shr(r.m),
        "extractBits(i, m, n)" => signed_field(r.a, r.m, r.n),
        "insertBits(a, b, m, n)" => r.a & !field(r.m, r.n) | r.b.wrapping_shl(r.m) & field(r.m, r.n),
        "dot(vec3(a, b, m), vec3(b, n, a))" => r.a.wrapping_mul(r.b.wrapping_add(r.m)).wrapping_add(r.b.wrapping_mul(r.n)),
        "dot(vec2(i, j), vec2(j, -3))" => r.i.wrapping_sub(3).wrapping_mul(r.j),
        "all(vec3(a, m, n) > vec3(9u))" => r.a.min(r.m).min(r.n) > 9,
        "any(vec3(a, m, n) < vec3(9u))" => r.a.min(r.m).min(r.n) < 9,
        "dot4U8Packed(a, b)" => (0..4).map(|k| (r.a >> (8 * k) & 255) * (r.b >> (8 * k) & 255)).sum::<u32>(),
        "dot4I8Packed(a, b)" => (0..4).map(|k| signed_field(r.a, 8 * k, 8) * signed_field(r.b, 8 * k, 8)).sum::<i32>(),
        "pack4xI8(vec4(i, j, -1, i32(m)))" => pack([r.i, r.j, -1, r.m as i32]),
        "pack4xU8(vec4(a, b, m, n))" => pack([r.a, r.b, r.m, r.n].map(|word| word as i32)),
        "pack4xI8Clamp(vec4(i, j, -1, i32(m)))" => pack([r.i, r.j, -1, r.m as i32].map(|value| value.clamp(-128, 127))),
        "pack4xU8Clamp(vec4(a, b, m, n))" => pack([r.a, r.b, r.m, r.n].map(|word| word.min(255) as i32)),
        "unpack4xI8(a)[m % 4u]" => signed_field(r.a, r.m % 4 * 8, 8),
        "unpack4xU8(a)[m % 4u]" => r.a >> (r.m % 4 * 8) & 255,
        "pack4x8unorm(vec4(x, y, p, t) + 0x1p-6)" => normalised([r.x, r.y, r.p, r.t].map(off_ties), 0.0, 255.0),
        "pack4x8snorm(vec4(x, y, p, t) + 0x1p-6)" => normalised([r.x, r.y, r.p, r.t].map(off_ties), -1.0, 127.0),
        "pack2x16unorm(vec2(x, t) + 0x1p-6)" => normalised([r.x, r.t].map(off_ties), 0.0, 65535.0),
        "pack2x16snorm(vec2(x, t) + 0x1p-6)" => normalised([r.x, r.t].map(off_ties), -1.0, 32767.0),
        "pack2x16float(vec2(x, t))" => pack([r.x, r.t].map(|value| half::f16::from_f64(value).to_bits().into())),
        "unpack4x8unorm(a)[m % 4u]" => Near(f64::from(r.a >> (r.m % 4 * 8) & 255) / 255.0),
        "unpack4x8snorm(a)[m % 4u]" => Near((f64::from(signed_field(r.a, r.m % 4 * 8, 8)) / 127.0).max(-1.0)),
        "unpack2x16unorm(a)[m % 2u]" => Near(f64::from(r.a >> (r.m % 2 * 16) & 65535) / 65535.0),
        "unpack2x16snorm(a)[m % 2u]" => Near((f64::from(signed_field(r.a, r.m % 2 * 16, 16)) / 32767.0).max(-1.0)),
        "unpack2x16float((a & 0xbfffbfffu) | 0x4000400u)[m % 2u]" =>
            half::f16::from_bits((r.a >> (r.m % 2 * 16)) as u16 & 0xbfff | 0x400).to_f64(),
        "quantizeToF16(p + 0x1p-16)" => r.p,
    ])
    .check(target)
}

/// Adds the cases' `0x1p-6`, which keeps a value away from rounding ties. WGSL rounds a tie up, but a driver may round
/// it to even.
fn off_ties(value: f64) -> f64 {
    value + 1.0 / 64.0
}
