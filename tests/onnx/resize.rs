//! Where `Resize` places its samples when `scales` give no whole size or put a sample on a boundary, and how exactly
//! it interpolates integers.

use test_support::graphs::{Graph, Node, node};
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::kit::{Load, assert_refused, vector, x_to_y, y};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        aligned_corners_stay_aligned_when_the_size_is_rounded,
        nearest_takes_the_pixel_that_a_sample_lies_on,
        scales_that_change_no_size_give_a_copy,
        wide_integers_keep_their_digits,
    );
    tests!(suite; nearest_agrees_with_exact_fractions, a_sample_just_short_of_a_pixel_of_a_long_axis_is_not_on_it);
}

fn resize(input: &str, transform: &str) -> Node {
    let inputs = if input == "scales" { ["x", "", "by", ""] } else { ["x", "", "", "by"] };
    node("Resize", &inputs, &["y"]).string("coordinate_transformation_mode", transform)
}

/// A function that resizes 0, 1, 2 and so on, up to a size, by a tensor of scales or of sizes.
fn resizer(node: Node, by: DType, device: &Device) -> Result<impl Fn(usize, Tensor) -> Result<Vec<f32>> + use<>> {
    let model = x_to_y().any_input("by", by).node(node).load(19, device)?;
    Ok(move |size: usize, by: Tensor| {
        y(model.run(&[("x", &Tensor::arange(0, size, 1, DType::F32, by.device())?), ("by", &by)]))
    })
}

fn scaled(node: Node, size: usize, scale: f32, device: &Device) -> Result<Vec<f32>> {
    resizer(node, DType::F32, device)?(size, vector(&[scale], device)?)
}

fn aligned_corners_stay_aligned_when_the_size_is_rounded(target: Target) -> Outcome {
    let device = target.open()?;
    for mode in ["linear", "cubic", "nearest"] {
        let aligned = || resize("scales", "align_corners").string("mode", mode);
        assert_eq!(scaled(aligned(), 5, 0.5, &device)?, [0., 4.], "{mode}");
        assert_eq!(scaled(aligned(), 7, 0.7, &device)?, [0., 2., 4., 6.], "{mode}");
    }
    assert_eq!(
        scaled(resize("scales", "align_corners").string("mode", "linear"), 3, 1.9, &device)?,
        [0., 0.5, 1., 1.5, 2.]
    );
    Ok(())
}

fn nearest_takes_the_pixel_that_a_sample_lies_on(target: Target) -> Outcome {
    let floor = resize("scales", "half_pixel").string("nearest_mode", "floor");
    assert_eq!(scaled(floor, 8, 1.0 / 3.0, &target.open()?)?, [1., 4.]);
    Ok(())
}

fn scales_that_change_no_size_give_a_copy(target: Target) -> Outcome {
    let linear = resize("scales", "half_pixel").string("mode", "linear");
    assert_eq!(scaled(linear, 4, 1.2, &target.open()?)?, [0., 1., 2., 3.]);
    Ok(())
}

/// The answers are those of `onnx.reference` for `Resize`, and of ONNX Runtime for `ReduceLogSumExp`.
fn wide_integers_keep_their_digits(target: Target) -> Outcome {
    let device = target.open()?;
    let aligned = |mode| resize("sizes", "align_corners").string("mode", mode);
    let (sizes, grid) = (vector(&[1_i64, 1, 1, 3], &device)?, vector(&[-1_f32, 0., 0., 0., 1., 0.], &device)?);
    let grid = grid.reshape([1, 1, 3, 2])?;
    let cases = [
        (aligned("linear"), &sizes, &[1, 31, 61][..]),
        (aligned("cubic"), &sizes, &[1, 31, 61]),
        (node("GridSample", &["x", "by"], &["y"]).int("align_corners", 1), &grid, &[1, 31, 61]),
        (node("ReduceLogSumExp", &["x"], &["y"]), &sizes, &[61]),
    ];
    for (node, by, expected) in cases {
        let run = |dtype, base: i64| {
            let x = vector(&[base + 1, base + 61], &device)?.cast(dtype)?.reshape([1, 1, 1, 2])?;
            let graph = Graph::default().any_input("x", dtype).any_input("by", by.dtype()).node(node.clone());
            let outputs = graph.output("y", dtype).load(20, &device)?.run(&[("x", &x), ("by", by)])?;
            outputs["y"].cast(DType::I64)?.to_vec::<i64>()
        };
        for (dtype, base) in [(DType::I32, -1 << 30), (DType::U32, 3 << 30), (DType::I64, 1 << 47)] {
            assert_eq!(run(dtype, base)?, Vec::from_iter(expected.iter().map(|offset| base + offset)), "{dtype}");
        }
        assert_refused(run(DType::I64, -1 << 60), ErrorKind::InvalidArgument, &["2^48"]);
    }
    Ok(())
}

fn nearest_agrees_with_exact_fractions() -> Outcome {
    /// For a position, the two sizes and the scale `p / q`: the sample's place, as a numerator and a denominator.
    type Place = fn(i64, [i64; 2], [i64; 2]) -> [i64; 2];
    type Round = fn([i64; 2]) -> i64;
    let transforms: [(&str, Place); 5] = [
        ("half_pixel", |at, _, [p, q]| [(2 * at + 1) * q - p, 2 * p]),
        ("half_pixel_symmetric", |at, [from, to], [p, q]| [(2 * at + 1 - to) * q + (from - 1) * p, 2 * p]),
        ("tf_half_pixel_for_nn", |at, _, [p, q]| [(2 * at + 1) * q, 2 * p]),
        ("asymmetric", |at, _, [p, q]| [at * q, p]),
        ("align_corners", |at, [from, to], _| [at * (from - 1), (to - 1).max(1)]),
    ];
    let roundings: [(&str, Round); 4] = [
        ("floor", |[n, d]| n.div_euclid(d)),
        ("ceil", |[n, d]| -(-n).div_euclid(d)),
        ("round_prefer_floor", |[n, d]| -(d - 2 * n).div_euclid(2 * d)),
        ("round_prefer_ceil", |[n, d]| (2 * n + d).div_euclid(2 * d)),
    ];
    let device = Device::cpu();
    for (transform, place) in transforms {
        for (rounding, round) in roundings {
            let run = resizer(resize("scales", transform).string("nearest_mode", rounding), DType::F32, &device)?;
            for [p, q] in [[1, 3], [2, 3], [3, 5], [1, 7], [7, 10], [6, 5], [7, 5], [5, 3], [10, 3]] {
                for from in 7..40 {
                    let to = from * p / q;
                    let source = |at| round(place(at, [from, to], [p, q])).clamp(0, from - 1) as f32;
                    let found = run(from as usize, vector(&[p as f32 / q as f32], &device)?)?;
                    assert_eq!(
                        found,
                        Vec::from_iter((0..to).map(source)),
                        "{from} by {p}/{q}, {transform}, {rounding}"
                    );
                }
            }
        }
    }
    Ok(())
}

fn a_sample_just_short_of_a_pixel_of_a_long_axis_is_not_on_it() -> Outcome {
    let (device, from, to) = (Device::cpu(), 44_101_i64, 48_000_i64);
    let run = resizer(resize("sizes", "asymmetric").string("nearest_mode", "floor"), DType::I64, &device)?;
    let found = run(from as usize, vector(&[to], &device)?)?;
    assert_eq!(found.len(), to as usize);
    assert_eq!((0..to).find(|&at| found[at as usize] != (at * from / to) as f32), None);
    Ok(())
}
