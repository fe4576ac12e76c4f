//! Tests `wgtensor check`: it passes on a correct driver, and names the failing op on a driver that miscompiles a
//! kernel.

use serde_json::Value;
use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};

use crate::binary::{RunCommand, assert_says};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        every_case_passes_on_vulkan,
        every_case_passes_with_loose_arithmetic,
        a_miscompiled_kernel_is_caught_and_its_op_named,
        a_fallback_is_told_apart_from_a_pass,
        a_gpu_that_does_not_open_fails_the_check,
        with_no_driver_the_cpu_is_checked,
        a_required_gpu_that_is_absent_fails_check_and_bench,
        a_filter_that_matches_nothing_lists_the_cases,
    );
}

/// The list of results in a JSON report of `check` or `bench`.
pub fn results(report: &Value) -> &[Value] {
    report["results"].as_array().expect("a list of results")
}

fn every_case_passes_on_vulkan() -> Outcome {
    let report = Machine::LAVAPIPE.wgtensor(["check", "--device", "vulkan:0", "--json"])?.exits_with(0)?.json()?;
    assert_eq!((&report["passed"], &report["devices"][0]["kind"]), (&true.into(), &"software".into()));
    assert!(results(&report).len() > 200);
    for result in results(&report) {
        assert_eq!((&result["device"], &result["status"]), (&"vulkan:0".into(), &"ok".into()), "{result}");
        assert!(result["error"].as_f64().unwrap() <= result["allowed"].as_f64().unwrap(), "{result}");
    }
    // F32 results are compared with an F64 reference, so an error of exactly zero would mean that nothing was compared.
    assert!(results(&report).iter().any(|result| result["op"] == "matmul" && result["error"] != 0.0));
    Ok(())
}

fn every_case_passes_with_loose_arithmetic() -> Outcome {
    let run = |arguments: &[&str]| Machine::NO_DRIVER.wgtensor(["check", "--json"].iter().chain(arguments));
    let loose = run(&["--loose"])?.exits_with(0)?.json()?;
    assert!(results(&loose).len() > 200 && results(&loose).iter().all(|result| result["status"] == "ok"));
    // The errors differ from those of the same shaders with exact arithmetic, which shows that `--loose` reached the
    // device.
    let exact = run(&["--no-tuned", "-f", "erf F32"])?.exits_with(0)?.json()?;
    assert!(!results(&loose).contains(&results(&exact)[0]));
    Ok(())
}

fn a_miscompiled_kernel_is_caught_and_its_op_named() -> Outcome {
    let machine = Machine::SHIM.with("SHIM_MISCOMPILE", "matmul_gemv");
    let arguments = ["check", "--filter", "matmul F32 1x257", "--filter", "log_softmax"];
    let printed = machine.wgtensor(arguments)?.exits_with(1)?;
    assert_says(&printed.stdout, &["MISMATCH", "vulkan:0: 1 of 2 passed; 1 gave a wrong result", "cpu: 2 of 2 passed"]);
    assert_says(&printed.stdout, &["a software adapter, not a GPU"]);
    assert_says(&printed.stderr, &["1 of 4 checks failed", "matmul F32 1x257 257x65 on vulkan:0", "and should be"]);

    let report = machine.wgtensor(arguments.iter().chain(&["--json"]))?.exits_with(1)?.json()?;
    let wrong: Vec<&Value> = results(&report).iter().filter(|result| result["status"] != "ok").collect();
    assert_eq!((&report["passed"], wrong.len()), (&false.into(), 1));
    assert_eq!([&wrong[0]["op"], &wrong[0]["device"], &wrong[0]["status"]], ["matmul", "vulkan:0", "mismatch"]);
    Ok(())
}

fn a_fallback_is_told_apart_from_a_pass() -> Outcome {
    let arguments = ["check", "-d", "vulkan:0", "--portable", "-f", "sqrt F64 3x257", "-f", "sum U8"];
    let printed = Machine::LAVAPIPE.wgtensor(arguments)?.exits_with(0)?;
    assert_says(&printed.stdout, &["  fallback\n", "1 of 2 passed; 1 fell back to the CPU, which proves nothing"]);
    let strict = Machine::LAVAPIPE.with("WGTENSOR_ALLOW_SOFTWARE", "1").with("WGTENSOR_REQUIRE_GPU", "1");
    assert_says(&strict.wgtensor(arguments)?.exits_with(0)?.stdout, &["  unsupported\n", "1 of 2 passed; 1 need F64"]);
    Ok(())
}

fn a_gpu_that_does_not_open_fails_the_check() -> Outcome {
    let machine = Machine::NO_DRIVER.with_cuda()?.with("MOCK_FAIL", "cuModuleLoadData=222");
    let printed = machine.wgtensor(["check", "-f", "arange", "--json"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["cuda:0: Mock GPU", "did not open"]);
    assert_eq!(printed.json()?["passed"], false);
    assert_eq!(printed.json()?["unopened"][0]["selector"], "cuda:0");
    machine.clone().with("WGTENSOR_DEVICE", "\"\"").wgtensor(["check", "-f", "arange"])?.exits_with(1)?;
    machine.with("WGTENSOR_DEVICE", "cpu").wgtensor(["check", "-f", "arange"])?.exits_with(0)?;
    Ok(())
}

fn with_no_driver_the_cpu_is_checked() -> Outcome {
    let printed = Machine::NO_DRIVER.wgtensor(["check", "-f", " Large  ARGUMENTS"])?.exits_with(0)?;
    assert_says(&printed.stdout, &["WORST ERROR", "cos F32 4, large arguments", "1.0e-6  ok", "cpu: 2 of 2 passed"]);
    assert_eq!(printed.stderr, "");
    Ok(())
}

fn a_required_gpu_that_is_absent_fails_check_and_bench() -> Outcome {
    for machine in [Machine::NO_DRIVER, Machine::LAVAPIPE] {
        let machine = machine.with("WGTENSOR_REQUIRE_GPU", "1");
        for arguments in [&["check"][..], &["bench"], &["check", "-d", "0"], &["bench", "-d", "auto"]] {
            let printed = machine.wgtensor(arguments)?.exits_with(1)?;
            assert_eq!(printed.stdout, "");
            assert_says(&printed.stderr, &["no GPU was found", "WGTENSOR_REQUIRE_GPU"]);
        }
    }
    Ok(())
}

fn a_filter_that_matches_nothing_lists_the_cases() -> Outcome {
    for (command, case) in [("check", "conv2d F32"), ("bench", "gemv F32 4096x4096")] {
        let printed = Machine::NO_DRIVER.wgtensor([command, "-f", "softmax", "-f", "matmull"])?.exits_with(2)?;
        assert_eq!(printed.stdout, "");
        assert_says(&printed.stderr, &["\"matmull\" matches none", case]);
    }
    Ok(())
}
