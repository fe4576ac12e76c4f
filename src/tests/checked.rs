//! Injects each kind of fault into a library shader, and checks that checked mode reports it.

use std::sync::Arc;

use super::test_device::TestDevice;
use crate::kernel::Shader;
use crate::{DType, Device, ErrorKind, Result, Tensor};

/// The error that `work` gives when occurrence number `occurrence` of `text` in its shaders is overwritten with
/// `replacement`. Without that change, `work` must pass.
fn report(
    text: &'static str,
    occurrence: usize,
    replacement: &'static str,
    work: fn(&Device) -> Result<Tensor>,
) -> String {
    drop(work(&TestDevice::checked().open()).and_then(|result| result.eval()).unwrap());
    let damage = move |shader: &Arc<Shader>| match shader.source.text().match_indices(text).nth(occurrence) {
        Some((at, _)) => Arc::new(Shader::parse(shader.source.overwritten(at..at + text.len(), replacement)).unwrap()),
        None => shader.clone(),
    };
    let error = work(&TestDevice::checked().on_compile(damage).open()).and_then(|result| result.eval()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Kernel, "{error}");
    error.to_string()
}

#[track_caller]
fn assert_mentions(report: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| report.contains(part)), "{parts:?} are not all in: {report}");
}

/// The `file:line:` of the first line that contains `line`, in a file of `shaders/`.
fn place(file: &str, line: &str) -> String {
    let text = std::fs::read_to_string(format!("{}/shaders/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    format!("shaders/{file}:{}:", 1 + text.lines().position(|other| other.contains(line)).unwrap())
}

fn product(device: &Device) -> Result<Tensor> {
    let x = Tensor::ones([40, 40], DType::F32, device)?;
    x.matmul(&x)
}

fn row_sums(device: &Device) -> Result<Tensor> {
    Tensor::ones([3, 20], DType::F32, device)?.sum(1)
}

#[test]
fn a_matmul_without_the_barrier_before_its_reads_races() {
    let line = place("tiles.wgsl", "left_slab[l]");
    let report = report("workgroupBarrier();", 0, "", product);
    assert_mentions(
        &report,
        &[
            "a data race",
            "invocation 1 of workgroup [0, 0, 0] reads",
            "`left_slab`",
            "which invocation 0 of",
            "wrote",
            &line,
        ],
    );
}

#[test]
fn a_matmul_without_the_barrier_before_its_next_slab_races() {
    let line = place("tiles.wgsl", "left_slab[left.at] =");
    assert_mentions(
        &report("workgroupBarrier();", 1, "", product),
        &["a data race", "writes", "read with no barrier", &line],
    );
}

#[test]
fn a_reduction_without_the_guard_on_its_loads_is_out_of_bounds() {
    let work = |device: &Device| Tensor::ones([3, 20], DType::F32, device)?.narrow(1, 11, 9)?.sum(1);
    assert_mentions(
        &report("; k < count", 0, "; k < 16u", work),
        &["out of bounds", "the index 60 where there are 60 items", "x_data[at]"],
    );
}

#[test]
fn a_reduction_without_the_guard_on_its_spare_teams_races_on_the_output() {
    assert_mentions(
        &report("me.is_real &", 0, "", row_sums),
        &["a data race", "`out_data`", "invocation 24 of", "invocation 16 of"],
    );
}

#[test]
fn workgroups_that_write_one_place_race() {
    let work = |device: &Device| Tensor::ones([2, 2000], DType::F32, device)?.sum(1);
    assert_mentions(
        &report("line * params.chunks", 0, "0u", work),
        &["a data race", "workgroup [1, 0, 0] writes", "workgroup [0, 0, 0] wrote"],
    );
}

#[test]
fn a_barrier_that_only_some_invocations_reach_is_reported() {
    let report = report("team_values[me.local] = mine;", 1, "workgroupBarrier();", row_sums);
    assert_mentions(
        &report,
        &["divergent control flow", "invocation 0 of workgroup [0, 0, 0] reaches it", "invocation 4 of", "teams.wgsl"],
    );
}

#[test]
fn a_read_of_workgroup_memory_that_nobody_wrote_is_reported() {
    let report = report("team_values[me.local] = mine;", 0, "", row_sums);
    assert_mentions(&report, &["never written", "`team_values`", &place("teams.wgsl", "mine = combine(")]);
}

#[test]
fn a_read_of_a_temporary_that_no_launch_wrote_is_reported() {
    let work = |device: &Device| Tensor::ones([9000], DType::F32, device)?.sum(0);
    assert_mentions(&report("me.is_real &", 0, "(chunk<1u) &", work), &["never written", "word 1 of `x_data`"]);
}

#[test]
fn output_left_unwritten_is_reported_down_to_one_byte() {
    assert_mentions(&report("me.is_real &", 0, "(line<2u) &", row_sums), &["output left unwritten", "word 2"]);
    let work = |device: &Device| Tensor::ones([3, 20], DType::F32, device)?.any(1);
    assert_mentions(&report("me.is_real &", 0, "(line<2u) &", work), &["output left unwritten", "word 0"]);
}

#[test]
fn a_write_into_the_padding_after_an_output_is_reported() {
    let work = |device: &Device| Tensor::ones([3], DType::F32, device);
    assert_mentions(&report("column >= params.count", 0, "column > params.count", work), &["out of bounds", "word 3"]);
}

#[test]
fn an_invocation_that_loops_too_long_is_reported() {
    let work = |device: &Device| Tensor::rand([4], 0, device);
    assert_mentions(
        &report("iteration < 10u", 0, "iteration<70000", work),
        &["more than 65535 times", &place("random.wgsl", "iteration++")],
    );
}
