//! Tests that a kernel with out-of-bounds indices reads and writes only its own buffers, even without checked mode.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::{DType, Kernel, Tensor};

const UNCHECKED: [Target; 3] = [Target::Cpu, Target::Vulkan, Target::Cuda];
/// A sentinel that fills the memory around the kernel's buffers. It must be neither overwritten nor read.
const SENTINEL: u32 = 0x5ec2_e700;

/// `wild(k)` gives out-of-bounds indices: just past the end, just before the start, and so large that the offset in
/// bytes or words wraps around.
const WILD: &str = "
    fn wild(k: u32) -> u32 {
        return array(k, 0u - k, k * 61u, 0x10000000u + k, 0x40000000u + k, 0x55555555u + k, 0x80000000u + k, k << 20u)[k % 8u];
    }";

pub fn register(suite: &mut Suite) {
    tests_on!(suite, UNCHECKED; out_of_bounds_writes_leave_other_tensors_intact, out_of_bounds_reads_see_nothing_past_their_tensor);
}

fn out_of_bounds_writes_leave_other_tensors_intact(target: Target) -> Outcome {
    let source = "
        struct Item { list: array<u32, 2>, last: u32 }
        struct Tailed { head: array<u32, 4>, tail: array<vec4u> }
        @group(0) @binding(0) var<storage, read_write> words: array<u32>;
        @group(0) @binding(1) var<storage, read_write> items: array<Item>;
        @group(0) @binding(2) var<storage, read_write> tailed: Tailed;
        @group(0) @binding(3) var<storage, read_write> counts: array<atomic<u32>>;
        var<workgroup> cells: array<u32, 8>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            let k = wild(id.x);
            var list: array<u32, 4>;
            list[k] = 1u; cells[k] = 1u;
            words[id.x] = 1u; words[k] = 1u; words[-i32(id.x)] = max(1u, min(1u, list[id.x] + cells[id.x]));
            items[k] = Item(array(1u, 1u), 1u); items[id.x % 20u].list[k] = 1u;
            tailed.head[k] = 1u; tailed.tail[k] = vec4(1u); tailed.tail[id.x % 14u][k] = 1u;
            atomicMax(&counts[k], 1u); atomicStore(&counts[id.x], 1u);
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(&format!("{WILD}{source}"), "main")?);
    let make = |value: u32| Tensor::from_vec(vec![value; 60], [60], &device);
    let (mut neighbours, mut own) = (vec![make(SENTINEL)?], Vec::new());
    for _ in 0..4 {
        own.push(make(0)?);
        neighbours.push(make(SENTINEL)?);
    }
    let named = ["words", "items", "tailed", "counts"].into_iter().zip(&mut own);
    named.fold(kernel.launch(&device), |launch, (name, tensor)| launch.update(name, tensor)).run([16, 1, 1])?;
    assert_eq!(own[0].to_vec::<u32>()?, [1; 60]);
    for neighbour in neighbours {
        assert_eq!(neighbour.to_vec::<u32>()?, [SENTINEL; 60]);
    }
    Ok(())
}

fn out_of_bounds_reads_see_nothing_past_their_tensor(target: Target) -> Outcome {
    let source = "
        @group(0) @binding(0) var<storage> words: array<u32>;
        @group(0) @binding(1) var<storage> rows: array<array<u32, 3>>;
        @group(0) @binding(2) var<uniform> table: array<vec4u, 2>;
        @group(0) @binding(3) var<storage, read_write> seen: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
            let k = wild(id.x);
            seen[id.x] = words[id.x] | words[k] | rows[k][id.x % 3u] | rows[id.x % 4u][k] | table[k][k];
        }";
    let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(&format!("{WILD}{source}"), "main")?);
    // A view at the start of its buffer is bound without a copy, so the sentinels lie directly after its last element.
    let whole = Tensor::from_vec((0..1024).map(|k| if k < 12 { 1 } else { SENTINEL }).collect(), [1024], &device)?;
    let start = whole.narrow(0, 0, 12)?;
    let launch = kernel.launch(&device).input("words", &start).input("rows", &start).uniform("table", &[1_u32; 8]);
    let seen = launch.output("seen", [1024], DType::U32).run([16, 1, 1])?[0].to_vec::<u32>()?;
    assert_eq!(seen[..12], [1; 12]);
    assert_eq!(seen.iter().find(|&&word| word > 1), None);
    Ok(())
}
