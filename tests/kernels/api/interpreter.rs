//! Tests kernels that reach the CPU interpreter's special cases, and where checked mode draws the line between a data
//! race and correct code.
//!
//! The interpreter runs many invocations at once as SIMD lanes. So the risks are divergent loops, variables too large
//! for registers, the computation of ids, and atomics. The same kernels run on the other backends for comparison.

use test_support::{Outcome, Target};
use wgtensor::{DType, Device, ErrorKind, Kernel};

use super::{assert_fails, run, shader_with};

/// Enough workgroups to fill two of the interpreter's batches of lanes and part of a third.
const GROUPS: u32 = 37;

/// Asserts that `source` writes `expected(i)` to `y[i]` for each invocation `i`.
fn assert_each(source: &str, target: Target, expected: impl Fn(u32) -> u32) -> Outcome {
    for (i, found) in (0..).zip(run(source, GROUPS, &crate::open(target)?)?) {
        assert_eq!(found, expected(i), "at {i}");
    }
    Ok(())
}

pub fn loops_that_end_at_different_times_keep_each_invocations_values(target: Target) -> Outcome {
    let items = "
        var<private> visits = 0u;
        fn walk(start: u32) -> u32 {
            var n = start;
            var seen = vec3u();
            for (var step = 0u; step < 150u; step++) {
                if n == 1u { return step + seen.y; }
                visits++;
                seen[n % 3u] += start;
                if n % 2u == 0u { n /= 2u; continue; }
                if n > 20000u { break; }
                n = 3u * n + 1u;
            }
            return n + seen.x;
        }";
    let body = "var total = 0u;
        for (var k = 0u; k < i % 11u; k++) { if i % 7u != 0u { total += walk(i + k); } }
        y[i] = 3u * total + visits;";
    assert_each(&shader_with(items, body), target, |i| {
        let mut visits = 0;
        let walk = |start: u32| {
            let (mut n, mut seen) = (start, [0; 3]);
            for step in 0..150 {
                if n == 1 {
                    return step + seen[1];
                }
                visits += 1;
                seen[n as usize % 3] += start;
                n = match n {
                    _ if n % 2 == 0 => n / 2,
                    20_001.. => break,
                    _ => 3 * n + 1,
                };
            }
            n + seen[0]
        };
        let total: u32 = (i..i + i % 11).filter(|_| i % 7 != 0).map(walk).sum();
        3 * total + visits
    })
}

pub fn large_variables_are_private_to_each_invocation(target: Target) -> Outcome {
    let items = "
        struct Stack { top: u32, items: array<vec2u, 40> }
        var<private> counts: array<u32, 50>;
        fn push(stack: ptr<function, Stack>, item: u32) { (*stack).items[(*stack).top].y += item; (*stack).top++; }";
    let body = "
        for (var round = 0u; round < 2u; round++) {
            var stack: Stack;
            for (var k = 0u; k < i % 40u; k++) { push(&stack, i + k); counts[(i * k) % 50u] += 1u; }
            let copy = stack;
            y[i] += copy.items[i % 13u].y + stack.top + 1000u * counts[0];
        }";
    assert_each(&shader_with(items, body), target, |i| {
        let item = if i % 13 < i % 40 { i + i % 13 } else { 0 };
        2 * (item + i % 40) + 3000 * (0..i % 40).filter(|k| i * k % 50 == 0).count() as u32
    })
}

pub fn ids_are_right_for_every_shape_of_workgroup(target: Target) -> Outcome {
    let device = crate::open(target)?;
    let with_all = ", @builtin(workgroup_id) group: vec3u, @builtin(local_invocation_id) local: vec3u,
        @builtin(local_invocation_index) index: u32";
    let all = "group.x + 1000u * (group.y + 3u * group.z) + 10000u * (local.x + local.y * local.z) + 1000000u * index";
    for (size, arguments, value) in [
        ([1, 1, 1], with_all, all),
        ([3, 2, 2], with_all, all),
        ([5, 4, 3], with_all, all),
        ([1, 8, 1], with_all, all),
        ([7, 5, 2], "", "1u"),
    ] {
        let ([x, y, z], grid) = (size, [150_u32, 3, 2]);
        let source = format!(
            "@group(0) @binding(0) var<storage, read_write> ids: array<u32>;
            @compute @workgroup_size({x}, {y}, {z})
            fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) count: vec3u{arguments}) {{
                ids[id.x + count.x * {x}u * (id.y + count.y * {y}u * id.z)] += {value};
            }}"
        );
        let shape = [2, 1, 0].map(|axis| (grid[axis] * size[axis]) as usize);
        let outputs = Kernel::from_wgsl(&source, "main")?.launch(&device).output("ids", shape, DType::U32).run(grid)?;
        for (at, found) in (0..).zip(outputs[0].to_vec::<u32>()?) {
            let id = [at % (150 * x), at / (150 * x) % (3 * y), at / (450 * x * y)];
            let (group, local) = ([0, 1, 2].map(|k| id[k] / size[k]), [0, 1, 2].map(|k| id[k] % size[k]));
            let all = group[0]
                + 1000 * (group[1] + 3 * group[2])
                + 10_000 * (local[0] + local[1] * local[2])
                + 1_000_000 * (local[0] + x * (local[1] + y * local[2]));
            assert_eq!(found, if arguments.is_empty() { 1 } else { all }, "at {id:?} with {size:?}");
        }
    }
    Ok(())
}

pub fn atomic_counters_miss_nothing(target: Target) -> Outcome {
    let items = "@group(0) @binding(1) var<storage, read_write> bins: array<atomic<i32>>;
        @group(0) @binding(2) var<storage, read_write> next: atomic<u32>;";
    let body = "atomicAdd(&bins[i % 3u], 2); atomicSub(&bins[3], 1); if i % 4u == 0u { y[atomicAdd(&next, 1u)] = i; }";
    let (kernel, device) = (Kernel::from_wgsl(&shader_with(items, body), "main")?, crate::open(target)?);
    let mut bins = wgtensor::Tensor::full([4], 5, DType::I32, &device)?;
    let launch = kernel.launch(&device).update("bins", &mut bins).output("y", [48_000], DType::U32);
    let outputs = launch.output("next", [], DType::U32).run([3000, 1, 1])?;
    let mut queue = outputs[0].to_vec::<u32>()?;
    queue.sort_unstable();
    assert!(queue.into_iter().eq((0..192_000).step_by(4)) && outputs[1].to_scalar::<u32>()? == 48_000);
    assert_eq!(bins.to_vec::<i32>()?, [128_005, 128_005, 128_005, -191_995]);
    Ok(())
}

pub fn checked_mode_allows_what_wgsl_allows() -> Outcome {
    let device = Target::CpuChecked.open()?;
    let body = "if i == 1u { for (var k = 0u; k < 70000u; k++) { y[i] += 1u + fresh[k % 4u]; } }";
    assert_eq!(run(&shader_with("var<workgroup> fresh: array<u32, 4>;", body), 1, &device)?[..3], [0, 70_000, 0]);

    let exchange = |partner: u32| {
        let body = format!("tile[i] = i; subgroupBarrier(); y[i] = tile[i ^ {partner}u];");
        run(&shader_with("var<workgroup> tile: array<u32, 64>;", &body), 1, &device)
    };
    assert_eq!(exchange(1)?[..2], [1, 0]);
    assert_fails(exchange(32), ErrorKind::Kernel, &["a data race", "`tile`", "line 3"]);
    Ok(())
}

pub fn checked_mode_tells_neighbouring_f16s_apart() -> Outcome {
    let device = Target::CpuChecked.open()?;
    let write_at = |index: &str| {
        let items = "enable f16; @group(0) @binding(1) var<storage, read_write> h: array<f16>;";
        let kernel = Kernel::from_wgsl(&shader_with(items, &format!("h[{index}] = f16(i);")), "main")?;
        kernel.launch(&device).output("h", [64], DType::F16).run([1, 1, 1])?[0].cast(DType::U32)?.to_vec::<u32>()
    };
    assert!(write_at("i")?.into_iter().eq(0..64));
    assert_fails(write_at("i / 2u"), ErrorKind::Kernel, &["a data race", "`h`"]);
    assert_fails(write_at("i + 1u"), ErrorKind::Kernel, &["out of bounds", "line 3"]);
    Ok(())
}

pub fn checked_mode_does_not_count_padding_as_items() -> Outcome {
    let device = Target::CpuChecked.open()?;
    for (scalar, dtype, len) in [("f16", DType::F16, 3), ("f16", DType::F16, 0), ("f32", DType::F32, 0)] {
        let write_below = |end: usize| {
            let items = format!("enable f16; @group(0) @binding(1) var<storage, read_write> h: array<{scalar}>;");
            let kernel = Kernel::from_wgsl(&shader_with(&items, &format!("if i < {end}u {{ h[i] = 1; }}")), "main")?;
            kernel.launch(&device).output("h", [len], dtype).run([1, 1, 1])
        };
        write_below(len)?;
        assert_fails(write_below(len + 1), ErrorKind::Kernel, &[&format!("index {len} where there are {len} items")]);
    }
    Ok(())
}

pub fn checked_mode_orders_only_the_subgroup_that_waits() -> Outcome {
    let device = Target::CpuChecked.open()?;
    let check = |body: &str| run(&shader_with("enable subgroups; var<workgroup> t: array<u32, 64>;", body), 1, &device);
    for racy in [
        "t[i] = i; if i < 32u { subgroupBarrier(); } y[i] = t[i ^ 1u];",
        "y[i] = t[0]; if i == 1u { y[i] += t[0]; } subgroupBarrier(); if i == 0u { t[0] = 1u; }",
        "if i < 2u { y[i] = t[0]; } subgroupBarrier(); if i < 3u { y[i] = t[0]; } if i == 2u { t[0] = 1u; }",
    ] {
        assert_fails(check(racy), ErrorKind::Kernel, &["a data race", "`t`"]);
    }
    assert_eq!(check("t[i] = i; if i >= 32u { subgroupBarrier(); y[i] = t[i ^ 1u]; }")?[32], 33);
    check("if i < 32u { y[i] = t[0]; } subgroupBarrier(); if i == 0u { t[0] = 1u; }")?;
    Ok(())
}

pub fn checked_mode_requires_a_barrier_around_updates_of_a_workgroup_atomic() -> Outcome {
    let device = Target::CpuChecked.open()?;
    let check = |body: String| run(&shader_with("var<workgroup> n: atomic<u32>;", &body), 2, &device);
    let update = "atomicAdd(&n, 1u);";
    for other in ["if i % 64u == 63u { y[i] = atomicLoad(&n); }", "if i % 64u == 0u { atomicStore(&n, 0u); }"] {
        for (first, second) in [(update, other), (other, update)] {
            assert_fails(check(format!("{first} {second}")), ErrorKind::Kernel, &["a data race", "`n`"]);
            check(format!("{first} workgroupBarrier(); {second}"))?;
        }
    }
    check("atomicStore(&n, 1u); y[i] = atomicLoad(&n);".into())?;
    let add_by_swapping =
        "loop { let old = atomicLoad(&n); if atomicCompareExchangeWeak(&n, old, old + 2u).exchanged { break; } }";
    assert_eq!(check(format!("{add_by_swapping} workgroupBarrier(); y[i] = atomicLoad(&n);"))?[0], 128);
    Ok(())
}

pub fn an_unchecked_data_race_stays_inside_its_buffer() -> Outcome {
    let body = "for (var k = 0u; k < 20u; k++) { y[y[(i + k) % 4096u] % 4096u] = i; y[i % 4096u] = y[k]; }";
    let y = run(&shader_with("", body), 1000, &Device::builder().threads(4).open("cpu")?)?;
    assert!(y[..4096].iter().all(|&writer| writer < 64_000) && y[4096..].iter().all(|&word| word == 0));
    Ok(())
}
