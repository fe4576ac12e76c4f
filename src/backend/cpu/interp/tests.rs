//! Compares the interpreter with plain Rust, on each instruction set, using shaders unlike the library's.

use super::{Sharing, Words, compile};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::tests::parse_shader;

/// Several batches of lanes, the last of them partial.
const COUNT: u32 = 64 * 41;

fn input(i: u32) -> u32 {
    i.wrapping_mul(2_654_435_761) >> 7
}

/// Runs `fn f(i: u32) -> u32` of `items` for each `i`. It may read `x`, which holds `input(i)`.
fn check(items: &str, expected: impl Fn(u32) -> u32) {
    let text = format!(
        "@group(0) @binding(1) var<storage> x: array<u32>;
        @group(0) @binding(2) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{ y[id.x] = f(id.x); }}
        {items}"
    );
    let program = compile(&parse_shader(&text), crate::backend::cpu::Mode::Untuned, &|_| None).unwrap();
    for isa in Isa::available() {
        let mut buffers = [vec![0; 4], (0..COUNT).map(input).collect(), vec![0; COUNT as usize]];
        let sharing = [Sharing::ReadOnly, Sharing::ReadOnly, Sharing::Disjoint];
        // SAFETY: the vectors outlive the run, and each invocation writes only its own word.
        let words = [0, 1, 2].map(|k| unsafe { Words::new(buffers[k].as_mut_ptr(), buffers[k].len(), sharing[k]) });
        program.run(isa, &Threads::Current, &words, [COUNT / 64, 1, 1], u64::MAX).unwrap();
        for (i, &actual) in (0..).zip(&buffers[2]) {
            assert_eq!(actual, expected(i), "at {i} with {isa:?}:\n{items}");
        }
    }
}

#[test]
fn lanes_leave_loops_and_functions_at_their_own_times() {
    let shader = "
        fn steps(start: u32) -> u32 {
            var n = start % 97u + 1u;
            for (var count = 0u; count < 60u; count++) {
                if n == 1u { return count; }
                if n % 2u == 0u { n /= 2u; continue; }
                if n > 500u { break; }
                n = 3u * n + 1u;
            }
            return 1000u + n;
        }
        fn f(i: u32) -> u32 {
            var total = 0u;
            var k = 0u;
            loop {
                if (i + k) % 3u != 0u { total += steps(x[i] + k); }
                continuing { k++; break if k > i % 5u; }
            }
            return total;
        }";
    let steps = |start: u32| {
        let mut n = start % 97 + 1;
        for count in 0..60 {
            match n {
                1 => return count,
                _ if n.is_multiple_of(2) => n /= 2,
                501.. => break,
                _ => n = 3 * n + 1,
            }
        }
        1000 + n
    };
    check(shader, |i| (0..=i % 5).filter(|k| (i + k) % 3 != 0).map(|k| steps(input(i) + k)).sum());
}

#[test]
fn a_switch_takes_one_case_and_break_leaves_only_it() {
    let shader = "fn f(i: u32) -> u32 {
        var total = 0u;
        for (var k = 0u; k < 3u; k++) {
            switch (x[i] + k) % 5u {
                case 0u, 3u: { total += 1u; }
                default: { if i % 2u == 0u { break; } total += 10u; }
                case 1u: { continue; }
            }
            total += 100u;
        }
        return total;
    }";
    let term = |i: u32, k: u32| match (input(i) + k) % 5 {
        0 | 3 => 101,
        1 => 0,
        _ => 100 + i % 2 * 10,
    };
    check(shader, |i| (0..3).map(|k| term(i, k)).sum());
}

#[test]
fn variables_keep_their_value_in_inactive_lanes() {
    let shader = "
        struct Pair { first: u32, items: array<vec2<u32>, 3> }
        var<private> calls = 5u;
        fn bump(place: ptr<function, Pair>, at: u32) { calls++; if at == 1u { return; } (*place).items[at].y += 7u; }
        fn f(i: u32) -> u32 {
            var pair = Pair(i, array(vec2(1u), vec2(2u), vec2(3u)));
            let before = pair;
            if i % 4u != 0u { bump(&pair, x[i] % 3u); pair.first = 9u; }
            return pair.first + 10u * pair.items[i % 3u].y + 1000u * before.items[x[i] % 3u].y + 10000u * calls;
        }";
    check(shader, |i| {
        let (called, at) = (i % 4 != 0, input(i) % 3);
        let item = i % 3 + 1 + if called && at != 1 && at == i % 3 { 7 } else { 0 };
        (if called { 9 } else { i }) + 10 * item + 1000 * (at + 1) + 10_000 * (5 + u32::from(called))
    });
}

#[test]
fn index_arithmetic_that_wraps_or_runs_backwards_is_exact() {
    for (base, step) in
        [(0, 1), (7, 4), (u32::MAX - 1500, 1), (1500, u32::MAX), (90_000, u32::MAX - 7), (5, 1 << 22), (3, 1 << 31)]
    {
        for n in [0_u32, 1, 4, 1000, 1024, 2047] {
            // The load hides `n` from constant folding.
            let shader = format!(
                "fn f(i: u32) -> u32 {{
                    let a = {base}u + i * {step}u;
                    let n = {n}u + min(x[0], 0u);
                    let flags = u32(a < n) + 2u * u32(n >= a) + 4u * u32(a == n) + 8u * u32(a != 2000u - i);
                    return a / n + 3u * (a % n) + 5u * (a >> n) + 7u * (a & n) + 11u * min(a, n) + 13u * max(a, i) + 17u * (a << n) + 19u * flags;
                }}"
            );
            check(&shader, |i| {
                let a = i.wrapping_mul(step).wrapping_add(base);
                let flags = u32::from(a < n)
                    + 2 * u32::from(n >= a)
                    + 4 * u32::from(a == n)
                    + 8 * u32::from(a != 2000_u32.wrapping_sub(i));
                let terms = [
                    a.checked_div(n).unwrap_or(a),
                    a.checked_rem(n).unwrap_or(0),
                    a.wrapping_shr(n),
                    a & n,
                    a.min(n),
                    a.max(i),
                    a.wrapping_shl(n),
                    flags,
                ];
                terms
                    .into_iter()
                    .zip([1, 3, 5, 7, 11, 13, 17, 19])
                    .fold(0, |sum: u32, (term, factor)| sum.wrapping_add(term.wrapping_mul(factor)))
            });
        }
    }
}

#[test]
fn fused_ops_give_the_same_bits() {
    let shader = "fn f(i: u32) -> u32 {
        let a = f32(x[i]) * 1e-3 - 16000.0;
        let b = f32(i) * 0.37;
        let n = bitcast<i32>(x[i] << 8u);
        let sums = (a * b + 0.1) - (b - a * 0.3) * (a * a - b);
        let picked = select(a, b, a < 5.0) + select(b, a, a >= b) + select(a, 2.0, b > a);
        return bitcast<u32>(sums) ^ bitcast<u32>(picked) ^ bitcast<u32>(select(n, 7, n <= -9) + select(3, n, n > 0));
    }";
    check(shader, |i| {
        let (a, b, n) = (input(i) as f32 * 1e-3 - 16000.0, i as f32 * 0.37, (input(i) << 8) as i32);
        let sums = (a * b + 0.1) - (b - a * 0.3) * (a * a - b);
        let picked = if a < 5.0 { b } else { a } + a.max(b) + if b > a { 2.0 } else { a };
        sums.to_bits() ^ picked.to_bits() ^ (if n <= -9 { 7 } else { n }).wrapping_add(if n > 0 { n } else { 3 }) as u32
    });
}

#[test]
fn sums_of_squares_give_the_same_bits() {
    let shader = "fn f(i: u32) -> u32 {
        let v = vec3(f32(x[i]) * 1e-3, f32(i) * 3.7, f32(x[i] % 9999u) * 1.1);
        return bitcast<u32>(dot(v, v)) + 3u * bitcast<u32>(dot(v.zy, v.zy)) + 5u * bitcast<u32>(v.y * v.y - v.z * v.z);
    }";
    check(shader, |i| {
        let [x, y, z] = [input(i) as f32 * 1e-3, i as f32 * 3.7, (input(i) % 9999) as f32 * 1.1].map(|it| it * it);
        let terms = [(x + y + z, 1), (z + y, 3), (y - z, 5)];
        terms.into_iter().fold(0, |sum: u32, (term, factor)| sum.wrapping_add(term.to_bits().wrapping_mul(factor)))
    });
}

#[test]
fn workgroup_memory_starts_as_zeros_and_is_shared_across_a_barrier() {
    let shader = "
        var<workgroup> seen: array<u32, 64>;
        var<workgroup> total: atomic<u32>;
        fn f(i: u32) -> u32 {
            seen[i % 64u] += x[i];
            atomicAdd(&total, i);
            workgroupBarrier();
            return seen[63u - i % 64u] + atomicLoad(&total);
        }";
    check(shader, |i| input(i ^ 63) + (i & !63..=i | 63).sum::<u32>());
}

#[test]
fn accesses_outside_a_buffer_touch_nothing_else() {
    let shader = format!(
        "fn f(i: u32) -> u32 {{ y[{COUNT}u + i] = x[i + 2000u]; y[x[i] | 0x10000000u] = x[x[i]]; return arrayLength(&x); }}"
    );
    check(&shader, |_| COUNT);
}
