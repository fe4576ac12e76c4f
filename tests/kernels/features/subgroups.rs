//! Tests subgroup (warp) operations, without assuming a subgroup size or how the device assigns invocations to
//! subgroups.
//!
//! The kernel reports each invocation's subgroup and lane. The expected values are then computed in Rust from that
//! report.

use test_support::{Outcome, Target, fail};
use wgtensor::{DType, Kernel, Tensor};

/// The workgroup size. No subgroup size divides it, so the last subgroup of each workgroup is partly empty.
const THREADS: u32 = 77;
const GROUPS: u32 = 2;

/// An invocation's place, as the kernel reported it.
#[derive(Clone, Copy, Debug)]
struct Invocation {
    /// The global invocation id, from which `value` is computed.
    id: u32,
    subgroup: u32,
    lane: u32,
    size: u32,
}

/// An invocation, and the invocations of its subgroup that are active with it (itself included), in lane order.
struct ActiveLanes(Invocation, Vec<Invocation>);

impl Invocation {
    fn value(self) -> u32 {
        self.id.wrapping_mul(0x9e37_79b9) | 1
    }
}

impl ActiveLanes {
    /// Folds the values of the active lanes for which `counts(their lane, this lane)` holds.
    fn fold(&self, counts: fn(u32, u32) -> bool, first: u32, op: fn(u32, u32) -> u32) -> Option<u32> {
        Some(self.1.iter().filter(|other| counts(other.lane, self.0.lane)).map(|other| other.value()).fold(first, op))
    }

    fn reduce(&self, first: u32, op: fn(u32, u32) -> u32) -> Option<u32> {
        self.fold(|_, _| true, first, op)
    }

    /// The value in `lane`, or `None` if that lane is inactive, in which case WGSL allows any result.
    fn at(&self, lane: u32) -> Option<u32> {
        self.1.iter().find(|other| other.lane == lane).map(|other| other.value())
    }

    fn ballot(&self, votes: fn(u32) -> bool) -> Option<u32> {
        Some(self.1.iter().filter(|other| other.lane < 32 && votes(other.id)).map(|other| 1 << other.lane).sum())
    }
}

/// A WGSL expression of `value` and `id`, and its expected result. `None` accepts any result.
type Operation = (&'static str, fn(&ActiveLanes) -> Option<u32>);
/// For one call of `probe` in the kernel, tells whether the invocation with this id reaches it.
type Site = fn(u32) -> bool;

const OPERATIONS: &[Operation] = &[
    ("subgroupAdd(value)", |t| t.reduce(0, u32::wrapping_add)),
    ("subgroupExclusiveAdd(value)", |t| t.fold(|other, own| other < own, 0, u32::wrapping_add)),
    ("subgroupBallot(id % 3u == 0u).x", |t| t.ballot(|id| id % 3 == 0)),
    ("subgroupBroadcastFirst(value)", |t| Some(t.1[0].value())),
    ("subgroupInclusiveAdd(value)", |t| t.fold(|other, own| other <= own, 0, u32::wrapping_add)),
    ("subgroupMul(value)", |t| t.reduce(1, u32::wrapping_mul)),
    ("subgroupInclusiveMul(value)", |t| t.fold(|other, own| other <= own, 1, u32::wrapping_mul)),
    ("subgroupExclusiveMul(value)", |t| t.fold(|other, own| other < own, 1, u32::wrapping_mul)),
    ("subgroupMin(value)", |t| t.reduce(!0, u32::min)),
    ("subgroupMax(value)", |t| t.reduce(0, u32::max)),
    ("subgroupMin(i32(value))", |t| t.reduce(i32::MAX as u32, |a, b| (a as i32).min(b as i32) as u32)),
    ("subgroupAnd(value)", |t| t.reduce(!0, |a, b| a & b)),
    ("subgroupOr(value >> 20u)", |t| t.reduce(0, |a, b| a | b >> 20)),
    ("subgroupXor(value)", |t| t.reduce(0, |a, b| a ^ b)),
    ("subgroupAdd(vec3(1, 2, i32(value))).z", |t| t.reduce(0, u32::wrapping_add)),
    ("subgroupAdd(f32(value >> 24u))", |t| t.reduce(0, |a, b| a + (b >> 24))),
    ("subgroupMax(vec2(f32(value >> 24u), 0.0)).x", |t| t.reduce(0, |a, b| a.max(b >> 24))),
    ("subgroupAll(id % 50u != 7u)", |t| Some(t.1.iter().all(|other| other.id % 50 != 7).into())),
    ("subgroupAny(id % 50u == 7u)", |t| Some(t.1.iter().any(|other| other.id % 50 == 7).into())),
    ("subgroupBallot().x", |t| t.ballot(|_| true)),
    ("subgroupBroadcast(value, 2u)", |t| t.at(2)),
    ("subgroupShuffle(value, id % 4u)", |t| t.at(t.0.id % 4)),
    ("subgroupShuffle(vec2(0.0, f32(value >> 24u)), 1u).y", |t| t.at(1).map(|value| value >> 24)),
    ("subgroupShuffleXor(value, 3u)", |t| t.at(t.0.lane ^ 3)),
    ("subgroupShuffleUp(value, 2u)", |t| t.at(t.0.lane.wrapping_sub(2))),
    ("subgroupShuffleDown(value, 1u)", |t| t.at(t.0.lane + 1)),
    ("quadBroadcast(value, 1u)", |t| t.at(t.0.lane & !3 | 1)),
    ("quadSwapX(value)", |t| t.at(t.0.lane ^ 1)),
    ("quadSwapY(value)", |t| t.at(t.0.lane ^ 2)),
    ("quadSwapDiagonal(value)", |t| t.at(t.0.lane ^ 3)),
];

pub fn subgroup_operations_have_their_values(target: Target) -> Outcome {
    let body =
        "for (var site = 0u; site < 2u; site++) { subgroupBarrier(); if site == 0u || id % 5u != 0u { probe(site); } }";
    check(target, OPERATIONS, "", body, &[|_| true, |id| id % 5 != 0])
}

pub fn subgroup_operations_see_only_the_active_lanes_in_divergent_code(target: Target) -> Outcome {
    let items = "fn leave_early() -> u32 { if id % 4u == 1u { return 1u; } probe(11u); return 2u; }";
    let body = "
        if id % 3u == 0u { probe(0u); } else { if id % 2u == 0u { probe(1u); } probe(2u); }
        for (var k = 0u; k < 2u; k++) {
            if id % 7u == k { break; }
            if id % 2u == k { continue; }
            probe(3u + k);
        }
        var k = 0u;
        loop {
            if id % 3u == 1u { continue; }
            continuing { probe(5u + k); k++; break if k > id % 2u; }
        }
        switch id % 4u {
            case 1u: { if id % 3u == 0u { break; } probe(7u); }
            case 2u: { probe(8u); }
            default: {}
        }
        probe(9u);
        for (var k = 0u; k < 3u; k++) { if id % 11u == k { return; } }
        if leave_early() > 0u { probe(10u); }";
    let sites: &[Site] = &[
        |id| id % 3 == 0,
        |id| id % 3 != 0 && id % 2 == 0,
        |id| id % 3 != 0,
        |id| id % 7 > 0 && id % 2 == 1,
        |id| id % 7 > 1 && id % 2 == 0,
        |_| true,
        |id| id % 2 == 1,
        |id| id % 4 == 1 && id % 3 != 0,
        |id| id % 4 == 2,
        |_| true,
        |id| id % 11 > 2,
        |id| id % 11 > 2 && id % 4 != 1,
    ];
    check(target, &OPERATIONS[..4], items, body, sites)
}

/// Runs `body`, in which `probe(site)` performs all the `operations` and stores their results. `sites[site]` says which
/// invocations are active there.
fn check(target: Target, operations: &[Operation], items: &str, body: &str, sites: &[Site]) -> Outcome {
    let (count, total) = (operations.len(), (THREADS * GROUPS) as usize);
    let store =
        |(k, (wgsl, _)): (usize, &Operation)| format!("out[(site * {total}u + id) * {count}u + {k}u] = u32({wgsl});\n");
    let source = format!(
        "enable subgroups;
        @group(0) @binding(0) var<storage, read_write> places: array<vec4u>;
        @group(0) @binding(1) var<storage, read_write> out: array<u32>;
        var<private> id: u32;
        fn probe(site: u32) {{ let value = (id * 0x9e3779b9u) | 1u;\n{} }}
        {items}
        @compute @workgroup_size({THREADS}) fn main(
            @builtin(global_invocation_id) global: vec3u, @builtin(subgroup_id) subgroup: u32,
            @builtin(subgroup_invocation_id) lane: u32, @builtin(subgroup_size) size: u32, @builtin(num_subgroups) count: u32,
        ) {{
            id = global.x;
            places[id] = vec4(subgroup, lane, size, count);
            {body}
        }}",
        operations.iter().enumerate().map(store).collect::<String>()
    );
    let device = crate::open(target)?;
    let mut places = Tensor::zeros([total, 4], DType::U32, &device)?;
    let mut out = Tensor::zeros([sites.len(), total, count], DType::U32, &device)?;
    let launch = Kernel::from_wgsl(&source, "main")?.launch(&device).update("places", &mut places);
    let outcome = launch.update("out", &mut out).run([GROUPS, 1, 1]);
    // Some shuffles read inactive lanes. Checked mode reports those, but still runs the kernel to its end.
    if target == Target::CpuChecked && operations.iter().any(|(wgsl, _)| wgsl.contains("Shuffle")) {
        let report = outcome.unwrap_err().to_string();
        assert!(report.lines().all(|line| line.contains("a shuffle from an inactive lane")), "{report}");
    } else {
        outcome?;
    }
    let (places, out) = (places.to_vec::<u32>()?, out.to_vec::<u32>()?);

    // The `num_subgroups` of Mesa 22's lavapipe leaves out a subgroup that is not full.
    let rounds_down = device.info().name.contains("llvmpipe") && device.info().driver.contains("Mesa 22.");
    let invocation = |(id, place): (u32, &[u32])| {
        let it = Invocation { id, subgroup: place[0], lane: place[1], size: place[2] };
        assert!(it.size.is_power_of_two() && it.lane < it.size, "{it:?}");
        let count = THREADS.div_ceil(it.size);
        assert!(it.subgroup < count && (place[3] == count || rounds_down && place[3] == count - 1), "{place:?}");
        it
    };
    let invocations: Vec<Invocation> = (0..).zip(places.chunks(4)).map(invocation).collect();
    let mut faults = Vec::new();
    for (site, (reaches, out)) in sites.iter().zip(out.chunks(total * count)).enumerate() {
        let active_lanes = |own: Invocation| {
            let is_with = |other: &Invocation| (other.id / THREADS, other.subgroup) == (own.id / THREADS, own.subgroup);
            let mut members: Vec<_> =
                invocations.iter().copied().filter(|other| is_with(other) && reaches(other.id)).collect();
            members.sort_by_key(|other| other.lane);
            ActiveLanes(own, members)
        };
        for (k, (wgsl, expected)) in operations.iter().enumerate() {
            faults.extend(invocations.iter().find_map(|&own| {
                let (found, right) =
                    (out[own.id as usize * count + k], if reaches(own.id) { expected(&active_lanes(own))? } else { 0 });
                (found != right).then(|| format!("`{wgsl}` at site {site} is {found:#x}, not {right:#x}, in {own:?}"))
            }));
        }
    }
    if faults.is_empty() { Ok(()) } else { fail(faults.join("\n")) }
}
