//! Forces each candidate of attention's shaders, checks that it is taken, and compares its results with those of the
//! CPU's own kernel.

use std::sync::Arc;

use ndarray::s;

use super::candidates::{Subject, exact_values};
use super::test_device::TestDevice;
use crate::kernel::Shader;
use crate::op::tuning::Tuning;
use crate::op::{self, CooperativeMatrices, UndefinedRows};
use crate::{Attention, DType, Device, Result, Tensor};

/// Tuning changes, the queries that they apply to, and the text that identifies their shader.
pub(super) type Candidate = (&'static str, usize, &'static [&'static str]);

/// With `groups=4` a few rows fill the device, and with `groups=512` the keys are divided.
pub(super) const TEAMS: [Candidate; 9] = [
    (
        "groups=4,attention-group=64,attention-shuffles=off,attention-block=1x8,attention-keys=8",
        35,
        &["fn sum_of_shared", "STAGED = true"],
    ),
    (
        "groups=4,attention-group=64,attention-shuffles=on,attention-block=2x4,attention-keys=16",
        35,
        &["subgroupShuffleXor", "KEYS = 16u"],
    ),
    (
        "groups=4,attention-group=64,attention-shuffles=on,attention-block=2x8,attention-keys=4",
        35,
        &["const ROWS = 2u", "KEYS = 4u"],
    ),
    ("groups=4,attention-shuffles=on,attention-block=4x4,attention-group=256", 135, &["GROUP = 256u", "SPACING = 2u"]),
    ("groups=4,attention-group=64,attention-block=1x32,attention-keys=4", 35, &["TEAM = 1u", "STAGED = true"]),
    ("groups=512,part=128,attention-shuffles=off", 1, &["fn sum_of_shared", "STAGED = false"]),
    (
        "groups=512,part=128,attention-shuffles=on,decode-group=64",
        3,
        &["subgroupShuffleXor", "STAGED = false", "GROUP = 64u"],
    ),
    ("groups=512,part=128,attention-shuffles=on,decode-group=256", 1, &["STAGED = false", "GROUP = 256u"]),
    ("groups=16,attention-shuffles=on,attention-group=256,decode-group=256", 13, &["STAGED = false", "GROUP = 256u"]),
];
pub(super) const MATRICES: [Candidate; 2] = [
    ("groups=4,f16=on,attention-matrices=4", 35, &["fn attention_matrices", "SUBGROUPS = 4u"]),
    ("groups=512,part=128,f16=on,attention-matrices=8", 35, &["fn attention_matrices", "SUBGROUPS = 8u"]),
];

/// A variant of each candidate, for the tests that translate and compile every kind of shader.
pub(super) fn shaders() -> Vec<Arc<Shader>> {
    let of_candidate = |(changes, queries, _): Candidate| {
        let (device, seen) = TestDevice::idle()
            .limits(|limits| {
                (limits.tuning, limits.workgroup_bytes) = (Tuning::PLAIN.with(changes).unwrap(), 16 << 10);
                if changes.contains("matrices") {
                    (limits.matrices, limits.workgroup_bytes) = (Some(CooperativeMatrices::of_halves(16)), 48 << 10);
                }
            })
            .open_recording();
        let [q, k] = [queries, 600].map(|len| Tensor::zeros([1, 1, len, 64], DType::F16, &device).unwrap());
        let q = q.broadcast_to([1, 4, queries, 64]).unwrap().contiguous().unwrap();
        let k = k.contiguous().unwrap();
        drop(q.attention(&k, &k, Attention::default().causal(true)).unwrap());
        std::mem::take(&mut *seen.lock().unwrap())
    };
    TEAMS.into_iter().chain(MATRICES).flat_map(of_candidate).collect()
}

fn tolerance(dtype: DType) -> f64 {
    if dtype == DType::F16 { 2e-3 } else { 1e-5 }
}

/// Queries that are ordered by position, four heads that share two key heads, and keys that are part of a cache.
fn operands([queries, keys, size, value_size]: [usize; 4], dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    Ok([
        exact_values(&[1, queries, 4, size], 1, 0.25, dtype, device)?.transpose(1, 2)?,
        exact_values(&[1, 2, keys + 3, size], 2, 0.25, dtype, device)?.narrow(2, 1, keys)?,
        exact_values(&[1, 2, keys, value_size], 3, 0.25, dtype, device)?,
    ])
}

pub(super) fn check(subject: &Subject, (changes, queries, marks): Candidate) {
    let dtype = if changes.contains("matrices") { DType::F16 } else { DType::F32 };
    // Keys, head size and value size.
    let many_keys = if changes.contains("groups=512") { 260 } else { 70 };
    for &[keys, size, value_size] in subject.cases_to_run(&[[many_keys, 28, 20], [41, 64, 64], [2, 5, 3], [0, 8, 8]]) {
        let sizes = [queries, keys, size, value_size];
        subject.check(&format!("{changes}: {sizes:?}"), tolerance(dtype), |device| {
            let [q, k, v] = operands(sizes, dtype, device)?;
            let keep = exact_values(&[4, 1, keys], 4, 1.0, DType::F32, device)?.gt(0)?;
            q.attention(&k, &v, Attention::default().causal(true).mask(&keep))
        });
    }
    subject.assert_compiled(marks);
}

/// Scores that keep rising, masks of the lowest number, and NaN and infinity among the scores and the values.
fn check_extremes(subject: &Subject, changes: &str, queries: usize, dtype: DType) {
    let keys = 72;
    let added = |row: usize, key: usize| match (row % 7, key) {
        (0, _) => 0.5 * key as f32,
        (1, _) | (2, ..40) => f32::MIN,
        (3, _) | (4, 30..) => f32::NEG_INFINITY,
        (5, 50) => f32::NAN,
        (6, 3) => f32::INFINITY,
        _ => 0.0,
    };
    for undefined_rows in [UndefinedRows::ZerosIfHidden, UndefinedRows::Nan, UndefinedRows::ZeroWeights] {
        subject.check(&format!("{changes}: {undefined_rows:?}"), tolerance(dtype), |device| {
            let [q, k, mut v] = operands([queries, keys, 8, 8], dtype, device)?;
            v.assign(s![.., .., 70, 1], &Tensor::full([1], f64::NAN, dtype, device)?)?;
            v.assign(s![.., 1, 71, 6], &Tensor::full([1], f64::INFINITY, dtype, device)?)?;
            let mask = (0..4 * queries * keys).map(|at| added(at / keys, at % keys)).collect();
            let mask = Tensor::from_vec(mask, [4, queries, keys], device)?;
            // Only ONNX's forms scale the queries.
            let query_scale = if undefined_rows == UndefinedRows::ZerosIfHidden { 1.0 } else { 0.5 };
            let family = op::Attention { query_scale, undefined_rows, ..op::Attention::new(false, 2.0) };
            q.attend(&k, &v, &[&mask], family)
        });
    }
}

fn checked(changes: &str, matrices: Option<CooperativeMatrices>) -> Subject {
    let device = TestDevice::checked().limits(|limits| {
        (limits.tuning, limits.matrices) = (Tuning::PLAIN.with(changes).unwrap(), matrices);
    });
    Subject::new(device, false)
}

#[test]
fn each_arrangement_of_teams_is_taken_and_passes_checked_mode() {
    TEAMS.into_iter().for_each(|candidate| check(&checked(candidate.0, None), candidate));
}

#[test]
fn matrices_of_each_side_are_taken_and_pass_checked_mode() {
    // With a `subgroup` of 64, the interpreter makes twice as many subgroups as planned.
    let devices =
        [CooperativeMatrices::of_halves(16), CooperativeMatrices { subgroup: 64, ..CooperativeMatrices::of_halves(8) }];
    for (candidate, matrices) in [(MATRICES[0], devices[0]), (MATRICES[1], devices[0]), (MATRICES[0], devices[1])] {
        check(&checked(candidate.0, Some(matrices)), candidate);
    }
}

#[test]
fn a_subgroup_takes_two_tiles_of_short_rows_and_one_of_long_rows() {
    let subject = checked(MATRICES[0].0, Some(CooperativeMatrices::of_halves(16)));
    for (sizes, marks) in
        [([131, 37, 32, 24], ["ROW_TILES = 2u", "PASSES = 1u"]), ([9, 37, 128, 100], ["ROW_TILES = 1u", "PASSES = 4u"])]
    {
        subject.check(&format!("{sizes:?}"), tolerance(DType::F16), |device| {
            let [q, k, v] = operands(sizes, DType::F16, device)?;
            q.attention(&k, &v, Attention::default())
        });
        subject.assert_compiled(&marks);
    }
}

#[test]
fn extreme_scores_and_values_give_what_the_cpu_gives() {
    for (changes, queries, _) in [TEAMS[0], TEAMS[6]] {
        check_extremes(&checked(changes, None), changes, queries, DType::F32);
    }
    let (changes, queries, marks) = MATRICES[0];
    let subject = checked(changes, Some(CooperativeMatrices::of_halves(16)));
    check_extremes(&subject, changes, queries, DType::F16);
    subject.assert_compiled(marks);
}

#[test]
fn the_heads_are_joined_without_a_copy() {
    let device = TestDevice::checked().open();
    let [q, k, v] = operands([5, 7, 8, 8], DType::F32, &device).unwrap();
    let before = device.stats().launches;
    let result = q.attention(&k, &v, Attention::default()).unwrap();
    drop(result.transpose(1, 2).unwrap().reshape([1, 5, 32]).unwrap().eval().unwrap());
    assert_eq!(device.stats().launches - before, 1);
}

#[test]
fn a_head_that_is_too_long_for_registers_is_taken_in_parts() {
    for (changes, queries, _) in [TEAMS[0], TEAMS[6]] {
        let subject = checked(changes, None);
        subject.check(changes, 1e-5, |device| {
            let [q, k, v] = operands([queries.min(9), 9, 301, 270], DType::F32, device)?;
            q.attention(&k, &v, Attention::default())
        });
        subject.assert_compiled(&["RESIDENT = false"]);
    }
}
