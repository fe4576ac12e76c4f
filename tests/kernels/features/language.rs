//! Tests WGSL's statements, composite values, pointers, functions, atomics and overrides.

use test_support::{Outcome, Target};
use wgtensor::{DType, Kernel};

use super::table::{Case, Table, cases};

pub fn control_flow_takes_every_form(target: Target) -> Outcome {
    let items = "
        fn divisor(n: u32) -> u32 { for (var k = 2u; k < n; k++) { if n % k == 0u { return k; } } return n; }
        fn square_past(n: u32) -> u32 { var k = 0u; loop { if k * k > n { return k; } k++; } }
        fn kind(n: u32) -> u32 { switch n { case 0u: { return 5u; } default: { if n < 20u { return 6u; } else { return 7u; } } } }
        fn touch(count: ptr<function, u32>, answer: bool) -> bool { *count += 1u; return answer; }";
    let cases: &[Case] = cases![r;
        "var s = 0u; if m < 9u { s = 1u; } else if m < n { s = 2u; } else { s = 3u; } => s" =>
            if r.m < 9 { 1 } else if r.m < r.n { 2 } else { 3 },
        "var s = 0u; for (var k = 0u; k < m; k++) { s += k; } => s" => (0..r.m).sum::<u32>(),
        "var s = a; var k = 0u; while s > 0u { s >>= 1u; k++; } => k" => 32 - r.a.leading_zeros(),
        "var s = 0u; for (var k = 0u; ; k++) { if k == m { break; } if k % 3u == 0u { continue; } s += k; } => s" =>
            (0..r.m).filter(|k| k % 3 != 0).sum::<u32>(),
        "var s = 0u; var k = 0u; loop { let next = k + 1u; if k < n { continue; } s += k; continuing { k = next; break if k > m; } } => s" =>
            (r.n..=r.m).sum::<u32>(),
        "var s = 0u; for (var k = 0u; k < m; k++) { for (var l = 0u; l < n; l++) { if l > k { break; } s++; } } => s" =>
            (1..=r.m).map(|k| k.min(r.n)).sum::<u32>(),
        "var s = 0u; for (var k = 0u; k < m; k++) { var fresh: u32; fresh += k; s += fresh; } => s" => (0..r.m).sum::<u32>(),
        "var s = 0; switch i { case 0, 7: { s = 1; } case 1, default: { s = 2; } case -1, -2147483648: { s = 3; } } => s" =>
            match r.i { 0 | 7 => 1, -1 | i32::MIN => 3, _ => 2 },
        "var s = 0u; switch m % 3u { default: { if n < 20u { break; } s = 1u; } case 1u: { s = 2u; } } => s" =>
            if r.m % 3 == 1 { 2 } else { u32::from(r.n >= 20) },
        "var s = 0u; for (var k = 0u; k < m; k++) { switch k % 4u { case 0u: { continue; } case 1u: { break; } default: { s += 10u; } } s++; } => s" =>
            (0..r.m).map(|k| [0, 1, 11, 11][k as usize % 4]).sum::<u32>(),
        "divisor(m)" => (2..r.m).find(|k| r.m % k == 0).unwrap_or(r.m),
        "square_past(m * n)" => (r.m * r.n).isqrt() + 1,
        "kind(m)" => if r.m == 0 { 5 } else { 6 + u32::from(r.m >= 20) },
        "var calls = 0u; let both = m < n && touch(&calls, a < b); => 2u * calls + u32(both)" =>
            if r.m < r.n { 2 + u32::from(r.a < r.b) } else { 0 },
        "var calls = 0u; let either = m < n || touch(&calls, a < b); => 2u * calls + u32(either)" =>
            if r.m < r.n { 1 } else { 2 + u32::from(r.a < r.b) },
        "let s = m; var shadowed = 0u; { let s = s + n; shadowed = s; } => shadowed + s" => 2 * r.m + r.n,
    ];
    Table { items, ..Table::new(cases) }.check(target)
}

pub fn values_pointers_and_functions_keep_their_meaning(target: Target) -> Outcome {
    let items = "
        struct Inner { flag: bool, list: array<vec2u, 3> }
        struct Outer { key: u32, inner: Inner }
        alias Grid = array<array<u32, 3>, 4>;
        const PRIMES = array(2u, 3u, 5u, 7u);
        const_assert PRIMES[1] == 3u;
        var<private> counter = 5u;
        var<private> notes: array<Outer, 2>;
        var<workgroup> cells: array<Outer, 64>;
        fn make(key: u32) -> Outer { return Outer(key, Inner(key > 20u, array(vec2(key), vec2(1u, 2u), vec2u()))); }
        fn bump() -> u32 { counter++; return counter; }
        fn add_to(p: ptr<private, u32>, amount: u32) { *p += amount; }
        fn swap(p: ptr<function, u32>, q: ptr<function, u32>) { let old = *p; *p = *q; *q = old; }
        fn set_pair(p: ptr<function, Outer>, k: u32) { (*p).inner.list[k].y = 9u; p.key++; }
        fn total(list: array<u32, 3>) -> u32 { return list[0] + 10u * list[1] + 100u * list[2]; }";
    let cases: &[Case] = cases![r;
        "PRIMES[m % 4u]" => [2, 3, 5, 7][r.m as usize % 4],
        "let list = array(a, b, n); => list[i32(m) % 3]" => [r.a, r.b, r.n][r.m as usize % 3],
        "var list: array<u32, 3>; list[m % 3u] = n; => total(list)" => r.n * 10_u32.pow(r.m % 3),
        "var grid: Grid; grid[m % 4u][n % 3u] = a; => grid[n % 4u][n % 3u]" => if r.m % 4 == r.n % 4 { r.a } else { 0 },
        "var grid: Grid; grid[m % 4u] = array(1u, 2u, n); let copy = grid; grid[m % 4u][2] = 0u; => total(copy[m % 4u])" => 21 + 100 * r.n,
        "make(m).inner.list[n % 3u].y" => [r.m, 2, 0][r.n as usize % 3],
        "make(m).inner.flag" => r.m > 20,
        "var it = Outer(); if a < b { it = make(m); } => it.key + it.inner.list[1].x" => if r.a < r.b { r.m + 1 } else { 0 },
        "var it = make(m); set_pair(&it, n % 3u); => it.key + it.inner.list[1].y" => r.m + if r.n % 3 == 1 { 10 } else { 3 },
        "var s = a; var l = b; if m < n { swap(&s, &l); } => s - l" => if r.m < r.n { r.b.wrapping_sub(r.a) } else { r.a.wrapping_sub(r.b) },
        "var list = array(1u, 2u, 3u); var s = n; swap(&list[m % 3u], &s); => s" => r.m % 3 + 1,
        "var list = array(1u, 2u, 3u); var k = m % 3u; let at = &list[k]; k = 0u; *at = 0u; => total(list)" => [320, 301, 21][r.m as usize % 3],
        "var w = vec3(1u, 2u, 3u); w = w.zxy; w[m % 3u] += n; w.x++; => w[m % 3u]" => [4, 1, 2][r.m as usize % 3] + r.n,
        "var s = m; s += 3u; s *= n; s -= 1u; s /= 2u; s %= 97u; s <<= 3u; s >>= 1u; s |= 1u; s &= 0xffu; s ^= 6u; s--; => s" =>
            (((((r.m + 3) * r.n).wrapping_sub(1) / 2 % 97) << 2 | 1) & 0xff ^ 6) - 1,
        "total(array(counter, bump(), counter + bump()))" => 5 + 60 + 1300,
        "add_to(&notes[m % 2u].key, n); => notes[1].key" => r.n * (r.m % 2),
        "_ = bump(); add_to(&counter, m); => counter" => 8 + r.m,
        "notes[m % 2u].inner.list[n % 3u] = vec2(a, b); => notes[1].inner.list[n % 3u].y" => r.b * (r.m % 2),
        "cells[row % 64u].inner = make(m).inner; => cells[row % 64u].key + cells[row % 64u].inner.list[0].x" => r.m,
    ];
    Table { items, ..Table::new(cases) }.check(target)
}

pub fn atomics_return_what_they_replace(target: Target) -> Outcome {
    let items = "
        var<workgroup> words: array<atomic<u32>, 64>;
        var<workgroup> signed: array<atomic<i32>, 64>;
        var<workgroup> shared_word: u32;
        var<private> own: u32;
        fn put(row: u32, a: u32) { own = row % 64u; atomicStore(&words[own], a); atomicStore(&signed[own], i32(a)); }
        fn word(old: u32) -> u32 { return atomicLoad(&words[own]) + 3u * old; }
        fn int(old: i32) -> i32 { return atomicLoad(&signed[own]) + 3 * old; }
        fn replace(expected: u32, value: u32) -> u32 {
            // The weak form may fail for no reason.
            loop {
                let outcome = atomicCompareExchangeWeak(&words[own], expected, value);
                if outcome.exchanged || outcome.old_value != expected { return outcome.old_value + u32(outcome.exchanged); }
            }
        }";
    // Folds the atomic's new value and the returned old one into one word, as `word` and `int` do in the shader.
    fn both(new: impl Into<i64>, old: u32) -> u32 {
        (new.into() as u32).wrapping_add(old.wrapping_mul(3))
    }
    let cases: &[Case] = cases![r;
        "put(row, a); => word(atomicAdd(&words[own], b))" => both(r.a.wrapping_add(r.b), r.a),
        "put(row, a); => word(atomicSub(&words[own], b))" => both(r.a.wrapping_sub(r.b), r.a),
        "put(row, a); => word(atomicMin(&words[own], b))" => both(r.a.min(r.b), r.a),
        "put(row, a); => word(atomicMax(&words[own], b))" => both(r.a.max(r.b), r.a),
        "put(row, a); => word(atomicAnd(&words[own], b))" => both(r.a & r.b, r.a),
        "put(row, a); => word(atomicOr(&words[own], b))" => both(r.a | r.b, r.a),
        "put(row, a); => word(atomicXor(&words[own], b))" => both(r.a ^ r.b, r.a),
        "put(row, a); => word(atomicExchange(&words[own], b))" => both(r.b, r.a),
        "put(row, a); => int(atomicSub(&signed[own], j))" => both(r.i.wrapping_sub(r.j), r.a),
        "put(row, a); => int(atomicMin(&signed[own], j))" => both(r.i.min(r.j), r.a),
        "put(row, a); => int(atomicMax(&signed[own], j))" => both(r.i.max(r.j), r.a),
        "put(row, a); => word(replace(b, m))" => if r.a == r.b { both(r.m, r.a.wrapping_add(1)) } else { both(r.a, r.a) },
        "if row % 64u == 0u { shared_word = 7u; } => workgroupUniformLoad(&shared_word)" => 7,
    ];
    Table { items, ..Table::new(cases) }.check(target)
}

pub fn overrides_set_values_and_sizes(target: Target) -> Outcome {
    let source = "
        override threads: u32;
        @id(7) override scale = 1.5;
        override negate = false;
        override twice = 2u * threads;
        var<private> start = i32(twice);
        var<workgroup> cells: array<f32, twice>;
        @group(0) @binding(0) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(threads) fn main(@builtin(local_invocation_index) k: u32) {
            cells[2u * k + 1u] = f32(k) * select(scale, -scale, negate);
            workgroupBarrier();
            out[k] = cells[twice - 1u - 2u * k] + f32(start);
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(source, "main")?);
    let launch =
        |threads: usize| kernel.launch(&device).constant("threads", threads).output("out", [threads], DType::F32);
    assert_eq!(launch(3).run([1; 3])?[0].to_vec::<f32>()?, [9.0, 7.5, 6.0]);
    let changed = launch(4).constant("scale", 2).constant("negate", true).run([1; 3])?;
    assert_eq!(changed[0].to_vec::<f32>()?, [2.0, 4.0, 6.0, 8.0]);
    Ok(())
}
