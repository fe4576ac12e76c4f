// Shows how a driver fills its subgroups. One workgroup of GROUP invocations runs, and each writes one record.
// The prelude gives GROUP.

struct Record {
    // The number that the library's shaders with subgroups give this invocation.
    number: u32,
    width: u32,
    // How many shuffles returned another value than the number of the invocation that they read from.
    wrong_shuffles: u32,
}

@group(0) @binding(1) var<storage, read_write> records: array<Record>;

@compute @workgroup_size(GROUP)
fn measure_subgroups(
    @builtin(local_invocation_index) local: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
    @builtin(subgroup_size) width: u32,
) {
    let number = subgroup * width + lane;
    var wrong_shuffles = 0u;
    for (var reach = 1u; reach < min(width, GROUP); reach <<= 1u) {
        wrong_shuffles += u32(subgroupShuffleXor(number, reach) != (number ^ reach));
    }
    records[local] = Record(number, width, wrong_shuffles);
}
