//! Tests the suite's own reference implementations against PyTorch's results, which `make_answers.py` recorded.
//!
//! The other tests compare the library with those references, so this catches a convention that both got wrong.

use serde_json::Value;
use test_support::{Outcome, Suite, tests};
use wgtensor::DType;

use crate::arrange::{Border, padded};
use crate::channel_norm::{batch_norm, group_norm};
use crate::conv::Geometry;
use crate::kit::{Array, Expected, Num};
use crate::norm::{affine, over_rms, standardised};
use crate::pool::Window;
use crate::resize::{Filter, nearest};
use crate::{attention, conv};

pub fn register(suite: &mut Suite) {
    tests!(suite; the_references_give_pytorchs_answers);
}

fn the_references_give_pytorchs_answers() -> Outcome {
    for line in include_str!("answers.jsonl").lines() {
        let case: Value = serde_json::from_str(line)?;
        let shapes: Vec<Vec<usize>> = serde_json::from_value(case["inputs"].clone())?;
        let inputs: Vec<Array> = shapes.iter().zip(0..).map(|(shape, operand)| ramp(shape, operand)).collect();
        let ours = reference(case["op"].as_str().expect("an op"), &inputs, &case["options"]);
        let theirs: Vec<f64> = serde_json::from_value(case["values"].clone())?;
        assert_eq!(Value::from(ours.shape), case["shape"], "{line}");
        let ours: Vec<f64> = ours.values.iter().map(|want| want.value.float()).collect();
        assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-9), "{ours:?} is not {line}");
    }
    Ok(())
}

/// A deterministic input for operand number `operand`, the same as `ramp` in `make_answers.py`.
fn ramp(shape: &[usize], operand: usize) -> Array {
    let at = |i: usize| Num::Float((((i * i * 7 + i * 37 + operand * 11) % 101) as f64 - 50.0) / 32.0);
    Array { dtype: DType::F64, shape: shape.to_vec(), values: (0..shape.iter().product()).map(at).collect() }
}

/// Runs the suite's reference for the PyTorch function `op`, with that function's keyword arguments as `options`.
fn reference(op: &str, x: &[Array], options: &Value) -> Expected {
    let count = |value: &Value| value.as_u64().unwrap_or(0) as usize;
    let pair = |name: &str| [0, 1].map(|i| count(&options[name][i]));
    let flag = |name: &str| options[name] == true;
    let eps = || options["eps"].as_f64().expect("an epsilon");
    let window = Window {
        size: pair("kernel_size"),
        stride: pair("stride"),
        padding: pair("padding"),
        ceil_mode: flag("ceil_mode"),
        count_padding: flag("count_include_pad"),
    };
    let geometry = Geometry {
        stride: pair("stride"),
        padding: pair("padding"),
        dilation: pair("dilation"),
        groups: count(&options["groups"]),
        output_padding: pair("output_padding"),
    };
    match (op, options["mode"].as_str()) {
        ("interpolate", Some("nearest")) => nearest(&x[0], pair("size")).into(),
        ("interpolate", mode) => {
            let (antialias, align_corners) = (flag("antialias"), flag("align_corners"));
            Filter { cubic: mode == Some("bicubic"), antialias, align_corners }.apply(&x[0], pair("size"))
        }
        ("max_pool2d", _) => window.largest(&x[0]),
        ("avg_pool2d", _) => window.average(&x[0]),
        ("conv2d", _) => conv::reference(&x[0], &x[1], Some(&x[2]), geometry, false),
        ("conv_transpose2d", _) => conv::reference(&x[0], &x[1], Some(&x[2]), geometry, true),
        ("group_norm", _) => group_norm(&x[0], count(&options["num_groups"]), &x[1], &x[2], eps()),
        ("batch_norm", _) => batch_norm(&x[0], [&x[1], &x[2], &x[3], &x[4]], eps()),
        ("layer_norm", _) => affine(&standardised(&x[0], eps()), &x[1], Some(&x[2])),
        ("rms_norm", _) => affine(&over_rms(&x[0], eps()), &x[1], None),
        ("attention", _) => attention::reference([&x[0], &x[1], &x[2]], Some(&x[3]), true, None),
        ("pad", mode) => {
            let [left, right, top, bottom] = [0, 1, 2, 3].map(|i| count(&options["pad"][i]));
            let border = if mode == Some("reflect") { Border::Reflect } else { Border::Edge };
            padded(&x[0], &[(0, 0), (top, bottom), (left, right)], border).into()
        }
        _ => panic!("no reference for {op}"),
    }
}
