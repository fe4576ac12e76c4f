//! Tests `wgtensor tune`: what is stored, who uses it, and that a wrong candidate never is.
//!
//! Times on a shared machine decide nothing reliably. So these tests break the default kernel of a column, which forces
//! another into the row, and then tell which row a device has by whether its results are right.

use std::fs;
use std::path::Path;

use serde_json::Value;
use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};

use crate::binary::{Printed, RunCommand, assert_says, keys};

/// The column that the tests on the mock tune.
const ROW_THREADS: &str = "cuda-row-threads";

pub fn register(suite: &mut Suite) {
    tests!(suite;
        a_stored_row_is_used_until_it_is_reset_and_the_variables_override_it,
        a_kernel_that_writes_nothing_is_never_stored,
        a_damaged_or_foreign_row_is_ignored_and_the_doctor_says_so,
        what_is_left_out_is_named_and_nothing_is_stored_for_it,
        bad_requests_are_refused_with_the_cause,
    );
}

/// Gives a machine a cache folder of its own, from which it loads stored rows.
fn storing_in(machine: Machine, folder: &Path) -> Machine {
    machine.with("WGTENSOR_CACHE_DIR", folder).with("WGTENSOR_STORED_TUNING", "1")
}

fn mock(folder: &Path) -> Outcome<Machine> {
    Ok(storing_in(Machine::NO_DRIVER.with_cuda()?.with("WGTENSOR_CUBLAS", "0"), folder))
}

fn tune(machine: &Machine, column: &str, more: &[&str]) -> Outcome<Printed> {
    machine.wgtensor([&["tune", "--quick", "--budget", "10min", "--column", column], more].concat())
}

fn doctor(machine: &Machine) -> Outcome<String> {
    Ok(machine.wgtensor(["doctor"])?.exits_with(0)?.stdout)
}

fn a_stored_row_is_used_until_it_is_reset_and_the_variables_override_it() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = storing_in(Machine::SHIM.with("SHIM_MISCOMPILE", "matmul_gemv"), folder.path());
    let check = |machine: &Machine| machine.wgtensor(["check", "-d", "vulkan:0", "-f", "matmul F32 1x257"]);
    check(&machine)?.exits_with(1)?;

    let printed = tune(&machine, "gemv", &[])?.exits_with(1)?;
    assert_says(&printed.stdout, &["a software adapter", "in place of gemv-subgroups", "FAILED", "Stored in"]);
    assert_says(&printed.stderr, &["1/2 vulkan:0: gemv", "gemv=gemv: a wrong result", "gemv=gemv-subgroups: a wrong"]);
    check(&machine)?.exits_with(0)?;
    assert_says(&doctor(&machine)?, &["vulkan:0 has the stored row", "gemv="]);

    check(&machine.clone().with("WGTENSOR_TUNING", "team=1"))?.exits_with(0)?;
    check(&machine.clone().with("WGTENSOR_TUNING", "gemv=gemv"))?.exits_with(1)?;
    let ignoring = machine.clone().with("WGTENSOR_STORED_TUNING", "0");
    check(&ignoring)?.exits_with(1)?;
    assert_says(&doctor(&ignoring)?, &["is ignored: WGTENSOR_STORED_TUNING is off"]);

    let logging = machine.clone().with("RUST_LOG", "wgtensor=debug");
    let portable = logging.wgtensor(["check", "-d", "vulkan:0", "-f", "arange", "--portable"])?.exits_with(0)?;
    assert_says(&portable.stderr, &["is ignored: the device is portable"]);

    // Tuning another column keeps the cell.
    tune(&machine, "team", &[])?.exits_with(0)?;
    check(&machine)?.exits_with(0)?;

    assert_says(&machine.wgtensor(["tune", "--reset"])?.exits_with(0)?.stdout, &["removed the stored row"]);
    check(&machine)?.exits_with(1)?;
    assert_eq!(machine.wgtensor(["tune", "--reset", "--json"])?.exits_with(0)?.json()?["reset"][0]["removed"], false);
    Ok(())
}

/// Such a kernel is the fastest of all, and the buffer that it is given held the right result a moment before.
fn a_kernel_that_writes_nothing_is_never_stored() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = mock(folder.path())?.with("MOCK_MISCOMPILE", "#define THREADS 512u");
    let json = tune(&machine, ROW_THREADS, &["--json"])?.exits_with(1)?.json()?;
    let (report, column) = (&json["reports"][0], &json["reports"][0]["columns"][0]);
    assert_eq!(keys(report), "cells columns device elapsed_ms file");
    assert_eq!(keys(column), "candidates chosen default name notes problems workloads");
    for candidate in column["candidates"].as_array().unwrap() {
        assert_eq!(keys(candidate), "outcome problem times_ms value");
        let is_broken = candidate["value"] == "512";
        assert_eq!([candidate["outcome"] == "failed", candidate["times_ms"][0].is_null()], [is_broken; 2], "{json}");
    }
    assert_ne!(column["chosen"], "512");
    assert!(Path::new(report["file"].as_str().unwrap()).starts_with(folder.path()));
    Ok(())
}

fn a_damaged_or_foreign_row_is_ignored_and_the_doctor_says_so() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = mock(folder.path())?;
    assert_says(&doctor(&machine)?, &["cuda:0 has the default row; `wgtensor tune`"]);
    let json: Value = tune(&machine, ROW_THREADS, &["--json"])?.exits_with(0)?.json()?;
    assert_says(&doctor(&machine)?, &["cuda:0 has the stored row"]);

    let other_driver = doctor(&machine.clone().with("MOCK_DRIVER_VERSION", "12090"))?;
    assert_says(&other_driver, &["is ignored: it was made for Mock GPU", "CUDA 13.0", "`wgtensor tune` replaces it"]);
    assert_says(&doctor(&machine.clone().with("MOCK_DEVICES", "name=Another card"))?, &["has the default row; "]);

    let file = json["reports"][0]["file"].as_str().unwrap();
    let intact = fs::read(file)?;
    let mut flipped = intact.clone();
    flipped[intact.len() - 5] ^= 1;
    for damaged in [&flipped[..], &intact[..intact.len() - 1], b""] {
        fs::write(file, damaged)?;
        assert_says(&doctor(&machine)?, &["CUDA: usable", "is ignored: it is damaged"]);
    }
    Ok(())
}

fn what_is_left_out_is_named_and_nothing_is_stored_for_it() -> Outcome {
    let folder = tempfile::tempdir()?;
    let machine = storing_in(Machine::LAVAPIPE, folder.path()).with("WGTENSOR_TUNING", "gemv=dots");
    let printed = machine.wgtensor(["tune", "--budget", "1ns", "-c", "g*"])?.exits_with(1)?;
    let says =
        ["gemv: dots\n  left out, since WGTENSOR_TUNING sets it", "groups: ", "time ran out", "Nothing was stored"];
    assert_says(&printed.stdout, &says);
    assert!(!printed.stdout.contains("large: "));
    assert_says(&printed.stderr, &["nothing was timed"]);
    assert!(!doctor(&machine)?.contains("stored row"));
    Ok(())
}

fn bad_requests_are_refused_with_the_cause() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("file"), "")?;
    let (usable, unwritable) = (storing_in(Machine::LAVAPIPE, folder.path()), folder.path().join("file"));
    let refusals: [(&Machine, &[&str], i32, &str); 5] = [
        (&Machine::NO_DRIVER, &[], 1, "there is no GPU to tune"),
        (&usable, &["-d", "cpu"], 1, "the CPU has no tuning table"),
        (&usable, &["-c", "huge"], 2, "no column \"huge\"; name one of large, "),
        (&usable, &["--reset", "--dry-run"], 2, "cannot be used with"),
        (&storing_in(Machine::LAVAPIPE, &unwritable), &[], 1, "set WGTENSOR_CACHE_DIR to a folder that you can write"),
    ];
    for (machine, arguments, code, words) in refusals {
        let printed = machine.wgtensor([&["tune"], arguments].concat())?.exits_with(code)?;
        assert_eq!(printed.stdout, "");
        assert_says(&printed.stderr, &[words]);
    }
    Ok(())
}
