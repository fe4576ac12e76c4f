//! Tests `wgtensor bench --baseline`: a stored report opens in any usual encoding, and `--fail-slower` fails a run that
//! is slower than the report (a regression gate).

use std::fs;

use serde_json::{Value, json};
use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};

use crate::binary::{Printed, RunCommand, assert_says};

/// A report in the first release's format, which every later release must read unchanged. Its times are so extreme that
/// no test depends on the machine's speed.
const STORED: &str = include_str!("fixtures/bench-0.1.0.json");
/// A filter for the case that took an hour in [`STORED`].
const ALWAYS_FASTER: &str = "launch one";
/// A filter for the case that took a nanosecond in [`STORED`].
const ALWAYS_SLOWER: &str = "launch 100";

pub fn register(suite: &mut Suite) {
    tests!(suite;
        only_fail_slower_makes_a_slower_case_fail,
        a_run_is_the_next_runs_baseline,
        a_byte_order_mark_utf16_and_unknown_keys_change_nothing,
        a_device_is_matched_by_its_id_before_its_selector,
        a_gate_that_compares_nothing_fails,
        other_precision_flags_are_named_and_refused_by_the_gate,
        a_gate_fails_when_a_gpu_of_the_baseline_is_gone,
        a_wrong_file_is_refused_with_the_cause,
    );
}

/// Benchmarks the cases that match `case` on the CPU, against a baseline file with these contents.
fn bench_against(baseline: impl AsRef<[u8]>, case: &str, more: &[&str]) -> Outcome<Printed> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("old.json");
    fs::write(&path, baseline)?;
    let arguments = ["bench", "--budget", "20ms", "--filter", case, "--baseline", path.to_str().unwrap()];
    Machine::NO_DRIVER.wgtensor([&arguments, more].concat())
}

fn only_fail_slower_makes_a_slower_case_fail() -> Outcome {
    let printed = bench_against(STORED, "launch", &[])?.exits_with(0)?;
    assert_says(&printed.stdout, &["was 3600 s (time -100%)", "was 0.00100 µs (time +"]);
    assert_says(&printed.stderr, &["cpu was \"An earlier processor\" in the baseline"]);

    bench_against(STORED, ALWAYS_FASTER, &["--fail-slower", "0"])?.exits_with(0)?;
    bench_against(STORED, ALWAYS_SLOWER, &["--fail-slower", "1e15"])?.exits_with(0)?;
    let printed = bench_against(STORED, "launch", &["--fail-slower", "20%", "--json"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["1 of 2 measurements failed", "launch 100 and wait on cpu", "20% is allowed"]);
    assert_eq!(printed.json()?["results"].as_array().map(Vec::len), Some(2));
    Ok(())
}

fn a_run_is_the_next_runs_baseline() -> Outcome {
    let first = bench_against(STORED, "launch", &["--json"])?.exits_with(0)?;
    let second = bench_against(first.stdout, "launch", &[])?.exits_with(0)?;
    assert_eq!((second.stdout.matches(" was ").count(), second.stderr.as_str()), (2, ""));
    Ok(())
}

fn a_byte_order_mark_utf16_and_unknown_keys_change_nothing() -> Outcome {
    let marked = format!("\u{feff}{}", STORED.replace('\n', "\r\n"));
    let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
    let later = STORED.replace('{', r#"{"added_later": [{"case": null}],"#);
    for bytes in [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), marked.clone().into_bytes(), later.into_bytes()] {
        assert_says(&bench_against(bytes, ALWAYS_FASTER, &[])?.exits_with(0)?.stdout, &["was 3600 s"]);
    }
    Ok(())
}

fn a_device_is_matched_by_its_id_before_its_selector() -> Outcome {
    let result = |device, median_ms| json!({"case": "launch one and wait", "device": device, "median_ms": median_ms});
    let devices = json!([{"selector": "cpu", "id": "another"}, {"selector": "moved", "id": "cpu"}]);
    let stored: Value = json!({"devices": devices, "results": [result("cpu", 1e6), result("moved", 2e6)]});
    assert_says(&bench_against(stored.to_string(), ALWAYS_FASTER, &[])?.exits_with(0)?.stdout, &["was 2000 s"]);
    Ok(())
}

fn a_gate_that_compares_nothing_fails() -> Outcome {
    let elsewhere = STORED.replace("\"cpu\"", "\"metal:0\"");
    let printed = bench_against(elsewhere, ALWAYS_FASTER, &["--fail-slower", "5"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["nothing to compare", "the baseline's \"metal:0\" is not in this run"]);

    let too_slow_now = STORED.replace("launch 100 and wait", "matmul F32 4096x4096x4096");
    let printed =
        bench_against(too_slow_now, "4096x4096x4096", &["-f", ALWAYS_FASTER, "--fail-slower", "5"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["4096 on cpu: the baseline has a time, and now"]);
    Ok(())
}

fn other_precision_flags_are_named_and_refused_by_the_gate() -> Outcome {
    let printed = bench_against(STORED, ALWAYS_FASTER, &["--tf32", "--json"])?.exits_with(0)?;
    assert_says(&printed.stderr, &["was 3600 s", "made with neither --tf32 nor --bf16, and this run has --tf32"]);
    let gate = |flag| bench_against(&printed.stdout, ALWAYS_FASTER, &["--fail-slower", "1e15", flag]);
    assert_says(&gate("--bf16")?.exits_with(2)?.stderr, &["made with --tf32, and this run has --bf16"]);
    assert_says(&gate("--tf32")?.exits_with(0)?.stdout, &["With --tf32, F32 products"]);
    Ok(())
}

fn a_wrong_file_is_refused_with_the_cause() -> Outcome {
    let files = [
        ("", "it is empty"),
        ("CASE  DEVICE  MEDIAN", "it is not JSON"),
        (&STORED[..STORED.len() / 2], "it is not JSON"),
        (r#"{"devices": []}"#, "no list of `results`"),
        (r#"{"results": [{"case": "exp", "device": "cpu", "status": "ok"}]}"#, "results[0] has no `median_ms`"),
        (&STORED.replace("\"case\"", "\"name\""), "results[0] has no `case`"),
    ];
    for (content, cause) in files {
        let printed = bench_against(content, ALWAYS_FASTER, &[])?.exits_with(1)?;
        assert_eq!(printed.stdout, "");
        assert_says(&printed.stderr, &["old.json is no baseline", cause, "bench --json"]);
    }
    let printed = Machine::NO_DRIVER.wgtensor(["bench", "--baseline", "absent.json"])?.exits_with(1)?;
    assert_says(&printed.stderr, &["cannot read the baseline absent.json"]);
    Ok(())
}

fn a_gate_fails_when_a_gpu_of_the_baseline_is_gone() -> Outcome {
    let mut stored: Value = serde_json::from_str(STORED)?;
    stored["devices"].as_array_mut().unwrap().push(json!({"selector": "vulkan:7", "id": "vulkan/gone"}));
    let gate =
        |more: &[&str]| bench_against(stored.to_string(), ALWAYS_FASTER, &[&["--fail-slower", "20"], more].concat());
    assert_says(&gate(&[])?.exits_with(1)?.stderr, &["\"vulkan:7\" is gone"]);
    gate(&["--device", "cpu"])?.exits_with(0)?;
    Ok(())
}
