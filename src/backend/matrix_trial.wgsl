// Multiplies cooperative matrices as the library's tiles do, so that the host can check a driver's results.
//
// One workgroup runs. In each round it stages SUBGROUPS left matrices and one right matrix in workgroup memory, and
// each subgroup adds the product of its own left matrix to its sums. The sums leave through workgroup memory too.
// The prelude gives the constants and the types. A `Pack` has PACK elements, and is a vec4 or a scalar.

const AREA = SIDE * SIDE;
const PACKS = SUBGROUPS * AREA / PACK;

// By rows.
@group(0) @binding(1) var<storage> left: array<FactorPack>;
// By columns.
@group(0) @binding(2) var<storage> right: array<Factor>;
// By rows.
@group(0) @binding(3) var<storage, read_write> results: array<SumPack>;

var<workgroup> left_tile: array<FactorPack, PACKS>;
var<workgroup> right_tile: array<Factor, AREA>;
var<workgroup> result_tile: array<SumPack, PACKS>;

@compute @workgroup_size(GROUP)
fn try_matrices(@builtin(local_invocation_index) local: u32, @builtin(subgroup_id) subgroup: u32) {
    var sums = Sums();
    for (var round = 0u; round < arrayLength(&right) / AREA; round++) {
        for (var at = local; at < PACKS; at += GROUP) {
            left_tile[at] = left[round * PACKS + at];
        }
        for (var at = local; at < AREA; at += GROUP) {
            right_tile[at] = right[round * AREA + at];
        }
        workgroupBarrier();
        if subgroup < SUBGROUPS {
            let a = coopLoadT<Left>(&left_tile[subgroup * AREA / PACK], SIDE / PACK);
            let b = coopLoad<Right>(&right_tile[0], SIDE);
            sums = coopMultiplyAdd(a, b, sums);
        }
        workgroupBarrier();
    }
    if subgroup < SUBGROUPS {
        coopStoreT(sums, &result_tile[subgroup * AREA / PACK], SIDE / PACK);
    }
    workgroupBarrier();
    for (var at = local; at < PACKS; at += GROUP) {
        results[at] = result_tile[at];
    }
}
