//! Tests the cases of `wgtensor check`: they pass on every target, cover every op, and can fail.

use std::collections::BTreeSet;
use std::fs;

use test_support::{Outcome, Suite, Target, fail, is_full_run, tests, tests_on};
use wgtensor::check::input::{given, random};
use wgtensor::check::unary::UNARY;
use wgtensor::check::{Case, Expected, Finding, Status, cases, division, reference_device, stated};
use wgtensor::{DType, Device, Result, Tensor};

use crate::kit::Contract;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; the_stated_results_hold);
    // By default `tests/cli` runs them on Vulkan and on the loose CPU, through the command.
    let targets = if is_full_run() { &Target::ALL[..] } else { &[Target::Cpu, Target::CpuUntuned] };
    tests_on!(suite, targets; every_case_holds);
    tests!(suite;
        every_public_op_has_a_case,
        no_two_cases_share_a_name,
        an_error_just_past_the_tolerance_is_a_mismatch,
        a_wrong_nan_integer_shape_or_stated_value_is_a_mismatch,
    );
    tests_on!(suite, [Target::VulkanPortable]; a_right_result_that_fell_back_does_not_count_as_passed);
}

fn the_stated_results_hold(target: Target) -> Outcome {
    assert_all_pass(&stated::cases(), target)?;
    assert_all_pass(&division::cases(), target)
}

fn every_case_holds(target: Target) -> Outcome {
    assert_all_pass(&cases(), target)
}

fn assert_all_pass(cases: &[Case], target: Target) -> Outcome {
    let (device, reference) = (target.open()?, reference_device()?);
    let may_lack_f64 = target.may_lack_f64(&device);
    let mut failures = Vec::new();
    for case in cases {
        let finding = Expected::of(case, &reference).map_or_else(Finding::of_error, |it| it.judge(&device));
        let is_excused = finding.status == Status::FellBack && may_lack_f64 && case.name().contains("F64");
        if finding.status != Status::Passed && !is_excused {
            failures.push(format!("{}: {finding:?}", case.name()));
        }
    }
    if failures.is_empty() { Ok(()) } else { fail(failures.join("\n")) }
}

fn every_public_op_has_a_case() -> Outcome {
    let no_ops = "shape dtype device rank len is_empty to_vec to_vec_async to_scalar to_ndarray";
    let mut ops = public_methods(&test_support::repository("src/tensor"))?;
    ops.retain(|name| !no_ops.split(' ').any(|other| other == name) && !name.contains("wgpu"));
    let documented: BTreeSet<String> = Contract::ops().chain(UNARY.iter().map(|op| op.0)).map(String::from).collect();
    assert_eq!(ops, documented, "the methods of `Tensor`, and the ops that have a contract");
    let cases = cases();
    ops.retain(|op| cases.iter().all(|case| case.op != op));
    assert!(ops.is_empty(), "`check` leaves out {ops:?}");
    Ok(())
}

/// The names of the public methods in each `impl Tensor` under `path`, whether written out or listed in a macro.
fn public_methods(path: &std::path::Path) -> Outcome<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    if path.is_dir() {
        for entry in fs::read_dir(path)? {
            names.extend(public_methods(&entry?.path())?);
        }
        return Ok(names);
    }
    let is_in_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    for block in fs::read_to_string(path)?.split("\nimpl Tensor {").skip(1) {
        for line in block.lines().take_while(|line| *line != "}").map(str::trim) {
            let written = line.strip_prefix("pub fn ").and_then(|rest| rest.split(['(', '<']).next());
            let listed = line.strip_suffix(';').filter(|name| name.chars().all(is_in_name));
            names.extend(
                written.or(listed).filter(|name| !["break", "continue", "return"].contains(name)).map(String::from),
            );
        }
    }
    Ok(names)
}

fn no_two_cases_share_a_name() -> Outcome {
    let mut seen = BTreeSet::new();
    let repeated: Vec<String> = cases().iter().map(Case::name).filter(|name| !seen.insert(name.clone())).collect();
    assert!(repeated.is_empty(), "{repeated:?}");
    Ok(())
}

/// Checks `case` on the CPU, with `corrupt` applied to the result under test but not to the reference's.
fn check_corrupted(case: Case, corrupt: impl Fn(Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Outcome<Finding> {
    let call = case.call;
    let case =
        Case::new(case.op, case.inputs, move |x| if x.device == Device::cpu() { corrupt(call(x)?) } else { call(x) });
    Ok(Expected::of(&case, &reference_device()?)?.judge(&Device::cpu()))
}

fn an_error_just_past_the_tolerance_is_a_mismatch() -> Outcome {
    let off_by = |epsilons: f64| {
        let exp = Case::new("exp", [given(&[0.0])], |x| x[0].exp());
        check_corrupted(exp, move |one| one.add(epsilons * f64::from(f32::EPSILON)))
    };
    let tolerance = Contract::of("exp").tolerance;
    assert_eq!(off_by(tolerance)?.status, Status::Passed);
    let wrong = off_by(tolerance + 1.0)?;
    assert_eq!(wrong.status, Status::Mismatch);
    assert_eq!(wrong.worst.map(|worst| worst.share()), Some((tolerance + 1.0) / tolerance));
    Ok(())
}

fn a_wrong_nan_integer_shape_or_stated_value_is_a_mismatch() -> Outcome {
    let neg = |dtype| Case::new("neg", [random([3, 5]).of(dtype).within(4e17, 5e17)], |x| x[0].neg());
    let log = || Case::new("log", [given(&[-1.0, 2.0])], |x| x[0].log());
    let stated = log().gives_within(DType::F32, [f64::NAN, 0.7], 1e-3);
    let findings = [
        (check_corrupted(log(), |y| y.is_nan()?.where_cond(0, &y))?, "[0], is 0.0 and should be NaN"),
        (check_corrupted(log(), |y| y.mul(f64::NAN))?, "[1], is NaN and should be 0.693"),
        (check_corrupted(neg(DType::I64), |y| y.add(1))?, "15 of 15 elements are wrong"),
        (check_corrupted(neg(DType::F32), |y| y.reshape([5, 3]))?, "F32 [5, 3], not F32 [3, 5]"),
        (Expected::of(&stated, &reference_device()?)?.judge(&Device::cpu()), "should be 0.7"),
    ];
    for (finding, words) in findings {
        assert_eq!(finding.status, Status::Mismatch, "{words}");
        assert!(finding.problem.as_ref().is_some_and(|problem| problem.contains(words)), "{finding:?}");
    }
    assert_eq!(check_corrupted(log(), |y| y.sum(7))?.status, Status::Error);
    Ok(())
}

fn a_right_result_that_fell_back_does_not_count_as_passed(target: Target) -> Outcome {
    let exp = Case::new("exp", [random([5]).of(DType::F64)], |x| x[0].exp());
    assert_eq!(Expected::of(&exp, &reference_device()?)?.judge(&target.open()?).status, Status::FellBack);
    Ok(())
}
