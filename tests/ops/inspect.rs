//! Tests the ways to inspect a tensor: printing it in NumPy's format, and comparing it with `testing::check_close`.

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::testing::check_close;
use wgtensor::{DType, ErrorKind, Tensor};

use crate::kit::{ones, refuses, vector};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        a_tensor_prints_as_numpy_prints_it,
        a_large_tensor_prints_only_its_corners,
        check_close_takes_what_is_within_both_tolerances,
        check_close_names_the_worst_element,
    );
}

fn a_tensor_prints_as_numpy_prints_it(target: Target) -> Outcome {
    let device = &target.open()?;
    let counted = |dtype| Tensor::arange(0, 12, 1, dtype, device);
    let floats = |values: &[f32]| vector(values, device);
    let cases = [
        (vector(&[1_i32, -20, 300], device)?, "[  1 -20 300]"),
        (vector(&[i64::MIN], device)?, "[-9223372036854775808]"),
        (vector(&[true, false], device)?, "[ True False]"),
        (floats(&[1.0, 2.0])?, "[1. 2.]"),
        (floats(&[0.5, -1.25, 10.0])?, "[ 0.5  -1.25 10.  ]"),
        (floats(&[0.1])?.cast(DType::F16)?, "[0.1]"),
        (floats(&[f32::NAN, f32::NEG_INFINITY, 1.0])?, "[ nan -inf   1.]"),
        (floats(&[1e-6, 1.5])?, "[1.0e-06 1.5e+00]"),
        (floats(&[2.5])?.squeeze(0)?, "2.5"),
        (floats(&[])?, "[]"),
        (counted(DType::U8)?.reshape([6, 2])?.transpose(0, 1)?, "[[ 0  2  4  6  8 10]\n [ 1  3  5  7  9 11]]"),
        (counted(DType::U32)?.reshape([2, 2, 3])?, "[[[ 0  1  2]\n  [ 3  4  5]]\n\n [[ 6  7  8]\n  [ 9 10 11]]]"),
    ];
    let printed = cases.each_ref().map(|(tensor, _)| tensor.to_string());
    assert_eq!(printed, cases.map(|(_, text)| text));
    Ok(())
}

fn a_large_tensor_prints_only_its_corners(target: Target) -> Outcome {
    let x = Tensor::arange(0, 2000, 1, DType::I32, &target.open()?)?;
    assert_eq!(x.to_string(), "[   0    1    2 ... 1997 1998 1999]");
    let rows = "[[   0    1]\n [   2    3]\n [   4    5]\n ...\n [1994 1995]\n [1996 1997]\n [1998 1999]]";
    assert_eq!(x.reshape([1000, 2])?.to_string(), rows);
    Ok(())
}

fn check_close_takes_what_is_within_both_tolerances(target: Target) -> Outcome {
    let (device, other) = (target.open()?, Target::Cpu.open()?);
    let is_close = |actual: f32, expected: f32, rtol, atol| -> Outcome<bool> {
        let result = check_close(&vector(&[actual], &device)?, &vector(&[expected], &other)?, rtol, atol);
        assert!(result.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Mismatch));
        Ok(result.is_ok())
    };
    assert!(is_close(11.0, 8.0, 0.25, 1.0)? && !is_close(11.5, 8.0, 0.25, 1.0)?);
    assert!(is_close(-0.0, 0.0, 0.0, 0.0)? && is_close(f32::INFINITY, f32::INFINITY, 0.0, 0.0)?);
    assert!(is_close(f32::NAN, f32::NAN, 0.0, 0.0)?);
    assert!(!is_close(f32::NAN, 1.0, 1.0, 1.0)? && !is_close(1.0, f32::NAN, 1.0, 1.0)?);
    assert!(!is_close(1.0, f32::INFINITY, 1.0, 1.0)? && !is_close(f32::NEG_INFINITY, f32::INFINITY, 1.0, 1.0)?);
    // An f64 cannot tell these two apart.
    let (even, odd) = (vector(&[1_i64 << 60], &device)?, vector(&[(1_i64 << 60) + 1], &device)?);
    refuses(check_close(&even, &odd, 0.0, 0.0), ErrorKind::Mismatch, "check_close", &[]);
    Ok(())
}

fn check_close_names_the_worst_element(target: Target) -> Outcome {
    let device = target.open()?;
    let actual = Tensor::from_slice(&[1.0_f32, 1.5, 1.0, 1.0, 1.0, 7.25], [2, 3], &device)?;
    let against = |expected: Tensor| check_close(&actual, &expected, 1e-3, 0.0);
    refuses(against(ones(&[2, 3], &device)?), ErrorKind::Mismatch, "check_close", &["[1, 2]", "7.25"]);
    let message = against(actual.reshape([3, 2])?).expect_err("the shapes differ").to_string();
    assert!(message.contains("[2, 3]") && message.contains("[3, 2]"), "{message}");
    Ok(())
}
