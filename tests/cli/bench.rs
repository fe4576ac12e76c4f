//! Tests `wgtensor bench`: its figures agree with each other, a wrong result gets no time, the HTML page escapes names,
//! and ONNX models can be timed.

use std::fs;
use std::path::Path;

use serde_json::Value;
use test_support::graphs::Graph;
use test_support::machine::Machine;
use test_support::{Outcome, Suite, is_full_run, mock_cuda, tests};
use wgtensor::{DType, Device, Tensor};

use crate::binary::{RunCommand, assert_says, keys};
use crate::check::results;

/// A name that would run a script if the page did not escape it, and its escaped form below.
const MARKUP: &str = "<img src=x onerror='alert(1)'>&amp";
const AS_TEXT: &str = "&lt;img src=x onerror=&#39;alert(1)&#39;&gt;&amp;amp";

pub fn register(suite: &mut Suite) {
    tests!(suite;
        the_json_has_the_documented_keys_and_its_figures_agree,
        every_family_is_verified_and_timed_on_the_cpu,
        a_wrong_result_is_a_failure_and_has_no_time,
        the_precision_flags_reach_the_device_and_widen_the_tolerance,
        what_cannot_fit_the_budget_is_left_out_and_named,
        a_software_adapter_is_labelled_in_the_table_and_on_the_page,
        bad_options_are_refused_before_anything_runs,
        a_model_is_timed_on_each_device_and_its_name_is_escaped,
        a_model_with_a_wrong_output_has_no_time,
        a_models_fallbacks_are_counted_and_warned_about,
        a_model_that_runs_far_past_the_budget_is_cancelled,
        a_model_without_its_inputs_says_what_it_needs,
        a_device_name_is_escaped_on_the_page,
    );
}

fn the_json_has_the_documented_keys_and_its_figures_agree() -> Outcome {
    let arguments = ["bench", "--json", "--budget", "1min", "-f", "128x128x128", "-f", "launch one"];
    let printed = Machine::LAVAPIPE.wgtensor(arguments)?.exits_with(0)?;
    assert_says(&printed.stderr, &["vulkan:0 is a software adapter"]);
    let report = printed.json()?;
    assert_eq!(keys(&report), "date devices precision results version");
    humantime::parse_rfc3339(report["date"].as_str().unwrap())?;
    let devices: Vec<&Value> = results(&report).iter().map(|result| &result["device"]).collect();
    assert_eq!(devices, ["vulkan:0", "cpu", "vulkan:0", "cpu"]);
    for result in results(&report) {
        assert_eq!(keys(result), "case device fallbacks gb_per_s gflops median_ms samples_ms");
        assert_eq!(result["fallbacks"], 0);
        let mut samples: Vec<f64> = serde_json::from_value(result["samples_ms"].clone())?;
        samples.sort_by(f64::total_cmp);
        assert!(samples.len() >= 5 && samples[0] > 0.0, "{result}");
        let median = (samples[(samples.len() - 1) / 2] + samples[samples.len() / 2]) / 2.0;
        let is = |key: &str, expected: f64| result[key].as_f64().is_some_and(|it| (it / expected - 1.0).abs() < 1e-9);
        assert!(is("median_ms", median), "{result}");
        if result["case"] == "matmul F32 128x128x128" {
            // The product does 2 * 128^3 operations and moves 3 * 128^2 * 4 bytes. Both are given in millions, since
            // the time is in milliseconds.
            assert!(is("gflops", 4.194304 / median) && is("gb_per_s", 0.196608 / median), "{result}");
        } else {
            assert!(result["gflops"].is_null() && result["gb_per_s"].is_null(), "{result}");
        }
    }
    Ok(())
}

/// Runs one case of each family, or every case with `WGTENSOR_TEST_FULL=1`.
fn every_family_is_verified_and_timed_on_the_cpu() -> Outcome {
    let names = [
        "128x384",
        "gemv F16",
        "3x3 4x64",
        "conv BF16 depthwise",
        "4x4x512",
        "attention F16 4x8x1x64",
        "softmax 4096",
        "reduce sum rows",
        "fused BF16",
        "download",
        "launch 100",
    ];
    let filters = names.into_iter().flat_map(|name| ["--filter", name]).filter(|_| !is_full_run());
    let arguments = ["bench", "--json", "--budget", "10min"].into_iter().chain(filters);
    let report = Machine::NO_DRIVER.wgtensor(arguments)?.exits_with(0)?.json()?;
    for name in names {
        assert!(results(&report).iter().any(|result| result["case"].as_str().unwrap().contains(name)), "{name}");
    }
    Ok(())
}

fn a_wrong_result_is_a_failure_and_has_no_time() -> Outcome {
    let machine = Machine::SHIM.with("SHIM_MISCOMPILE", "each_element");
    let printed = machine.wgtensor(["bench", "--json", "-f", "launch one"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["launch one and wait on vulkan:0: a wrong result"]);
    let report = printed.json()?;
    assert_eq!(results(&report).iter().map(|result| &result["device"]).collect::<Vec<_>>(), ["cpu"]);
    Ok(())
}

fn the_precision_flags_reach_the_device_and_widen_the_tolerance() -> Outcome {
    // The mock of cuBLAS really rounds its inputs, so these results are outside the tolerances of F32.
    let machine =
        Machine::NO_DRIVER.with_cuda_libraries(&[mock_cuda::driver()?, mock_cuda::nvrtc(12)?, mock_cuda::cublas()?])?;
    let error = |flags: &[&str]| -> Outcome<[f64; 2]> {
        let arguments =
            [&["check", "--json", "-d", "cuda:0", "-f", "matmul F32 132x260", "--threads", "1"], flags].concat();
        let report = machine.wgtensor(arguments)?.exits_with(0)?.json()?;
        Ok(["error", "allowed"].map(|key| results(&report)[0][key].as_f64().unwrap()))
    };
    let [_, allowed_in_f32] = error(&[])?;
    for name in ["tf32", "bf16"] {
        let flag = format!("--{name}");
        assert!(error(&[&flag])?[0] > allowed_in_f32);
        let arguments = ["bench", "--json", "-d", "cuda:0", "-f", "128x128x128", "--budget", "1", &flag];
        assert_eq!(machine.wgtensor(arguments)?.exits_with(0)?.json()?["precision"], name);
    }
    Ok(())
}

fn what_cannot_fit_the_budget_is_left_out_and_named() -> Outcome {
    let arguments = ["bench", "--budget", "0.001", "-f", "4096x4096x4096"];
    let alone = Machine::NO_DRIVER.wgtensor(arguments)?.exits_with(1)?;
    assert_says(&alone.stderr, &["nothing was timed"]);
    let printed = Machine::NO_DRIVER.wgtensor(arguments.iter().chain(&["-f", "launch one"]))?.exits_with(0)?;
    assert_says(&printed.stdout, &["left out", "launch one and wait"]);
    assert_says(&printed.stderr, &["matmul F32 4096x4096x4096 on cpu: left out", "--budget"]);
    Ok(())
}

/// Runs `bench --html`, and returns its stdout and the page.
fn with_page(machine: &Machine, arguments: &[&str]) -> Outcome<(String, String)> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("page.html");
    let printed =
        machine.wgtensor([&["bench", "--html", path.to_str().unwrap()], arguments].concat())?.exits_with(0)?;
    Ok((printed.stdout, fs::read_to_string(path)?))
}

fn a_software_adapter_is_labelled_in_the_table_and_on_the_page() -> Outcome {
    let machine = Machine::LAVAPIPE.with("WGTENSOR_ALLOW_SOFTWARE", "1");
    let (table, page) = with_page(&machine, &["-f", "launch one"])?;
    assert_says(&table, &["vulkan:0 (software)", "MEDIAN", "±"]);
    assert_says(&page, &["vulkan:0 (software)", "a software adapter, not a GPU", "prefers-color-scheme: dark"]);
    assert_eq!(page.matches("<rect").count(), 2);
    for outside in ["<script", "<link", "src=", "href=", "url(", "@import"] {
        assert!(!page.contains(outside), "{outside}");
    }
    Ok(())
}

fn a_device_name_is_escaped_on_the_page() -> Outcome {
    let machine = Machine::NO_DRIVER.with_cuda()?.with("MOCK_DEVICES", "name=<script>\"GPU\"</script>");
    let (_, page) = with_page(&machine, &["-d", "cuda:0", "-f", "launch one"])?;
    assert_says(&page, &["&lt;script&gt;&quot;GPU&quot;&lt;/script&gt;"]);
    assert!(!page.contains("<script"));
    Ok(())
}

fn bad_options_are_refused_before_anything_runs() -> Outcome {
    let refusals: [(&[&str], i32, &str); 7] = [
        (&["--fail-slower", "10"], 2, "--baseline"),
        (&["--baseline", "old.json", "--fail-slower", "nan"], 2, "a number from 0 up"),
        (&["--budget", "0"], 2, "a time above 0"),
        (&["--budget", "1e99"], 2, "a time above 0"),
        (&["--input", "x=x.npy"], 2, "needs a model"),
        (&["--html", "absent/page.html"], 1, "cannot write absent/page.html"),
        (&["absent.onnx"], 1, "absent.onnx"),
    ];
    for (arguments, code, words) in refusals {
        let printed = Machine::NO_DRIVER.wgtensor([&["bench"], arguments].concat())?.exits_with(code)?;
        assert_eq!(printed.stdout, "");
        assert_says(&printed.stderr, &[words]);
    }
    Ok(())
}

/// Writes the model `relu(x + w)` and an input for it. Returns the model's path and the value for `--input`.
fn write_model(folder: &Path, name: &str) -> Outcome<(String, String)> {
    let graph = Graph::default()
        .input("x", DType::F32, &["batch", "2"])
        .constant("w", &[1.0_f32, 2.0], &[2])
        .op("Add", &["x", "w"], "sum")
        .op("Relu", &["sum"], "y")
        .output("y", DType::F32);
    let (model, input) = (folder.join(name), folder.join("x.npy"));
    fs::write(&model, graph.model(13))?;
    wgtensor::io::save_npy(&input, &Tensor::rand([3, 2], 1, &Device::cpu())?)?;
    Ok((model.display().to_string(), format!("x={}", input.display())))
}

fn a_model_is_timed_on_each_device_and_its_name_is_escaped() -> Outcome {
    // Windows allows no markup in a file's name.
    let (name, as_text) = if cfg!(windows) { ("a&b", "a&amp;b") } else { (MARKUP, AS_TEXT) };
    let folder = tempfile::tempdir()?;
    let (model, input) = write_model(folder.path(), name)?;
    let (json, page) = with_page(&Machine::LAVAPIPE, &[&model, "--input", &input, "--json"])?;
    let report: Value = serde_json::from_str(&json)?;
    assert_eq!(results(&report).len(), 2);
    for (result, device) in results(&report).iter().zip(["vulkan:0", "cpu"]) {
        assert_eq!([&result["case"], &result["device"]], [&format!("{name} [3, 2]"), device]);
        assert!(result["median_ms"].as_f64().is_some_and(|median| median > 0.0), "{result}");
    }
    assert_says(&page, &[as_text]);
    assert!(!page.contains("<img"));
    Ok(())
}

fn a_model_with_a_wrong_output_has_no_time() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (model, input) = write_model(folder.path(), "m.onnx")?;
    let machine = Machine::SHIM.with("SHIM_MISCOMPILE", "each_element");
    let arguments = ["bench", &model, "--input", &input, "--device", "vulkan:0"];
    let printed = machine.wgtensor(arguments)?.exits_with(1)?;
    assert_says(&printed.stdout, &["FAILED"]);
    assert_says(&printed.stderr, &["m.onnx [3, 2] on vulkan:0: a wrong result", "in the output \"y\""]);
    // The miscompiled kernel gives zeros. The tolerance is relative to the largest correct output, so 1 accepts them.
    machine.wgtensor(arguments.iter().chain(&["--tolerance", "1"]))?.exits_with(0)?;
    Ok(())
}

fn a_models_fallbacks_are_counted_and_warned_about() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (model, input) = write_model(folder.path(), "m.onnx")?;
    // The sum is past lavapipe's binding limit of 128 MiB.
    let graph = Graph::default()
        .input("x", DType::F32, &["3", "2"])
        .constant("shape", &[5_600_000_i64, 3, 2], &[3])
        .op("Expand", &["x", "shape"], "many")
        .op("Add", &["many", "many"], "sum")
        .op("ReduceMax", &["sum"], "y")
        .output("y", DType::F32);
    fs::write(&model, graph.model(13))?;
    let printed =
        Machine::LAVAPIPE.wgtensor(["bench", &model, "-i", &input, "-d", "vulkan:0", "--json"])?.exits_with(0)?;
    assert_says(&printed.stderr, &["on vulkan:0: some ops fell back to the CPU"]);
    assert_eq!(printed.json()?["results"][0]["fallbacks"], 1);
    Ok(())
}

fn a_model_that_runs_far_past_the_budget_is_cancelled() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (model, input) = write_model(folder.path(), "m.onnx")?;
    let printed =
        Machine::NO_DRIVER.wgtensor(["bench", &model, "--input", &input, "--budget", "1ns"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["left out, as a run took more than 15 times the budget", "nothing was timed"]);
    Ok(())
}

fn a_model_without_its_inputs_says_what_it_needs() -> Outcome {
    let folder = tempfile::tempdir()?;
    let printed = Machine::NO_DRIVER.wgtensor(["bench", &write_model(folder.path(), "m.onnx")?.0])?.exits_with(2)?;
    assert_says(&printed.stdout, &["x: F32 [batch, 2]"]);
    assert_says(&printed.stderr, &["--input x=FILE.npy"]);
    Ok(())
}
