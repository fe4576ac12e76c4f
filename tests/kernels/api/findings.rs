//! Tests that checked mode keeps running after a fault, and reports each distinct fault (a "finding") once.

use test_support::{Outcome, Target};
use wgtensor::ErrorKind;

use super::{run, shader_with};

const ITEMS: &str = "enable subgroups, wgpu_cooperative_matrix; diagnostic(off, derivative_uniformity); \
    var<workgroup> t: array<u32, 64>; var<workgroup> m: array<f32, 128>;";

/// Runs `body` in four workgroups in checked mode, and returns the report's lines. A correct kernel gives none.
fn findings(body: &str) -> Outcome<Vec<String>> {
    let source = shader_with(ITEMS, body);
    let Err(report) = run(&source, 4, &Target::CpuChecked.open()?) else {
        return Ok(Vec::new());
    };
    assert_eq!(report.kind(), ErrorKind::Kernel);
    Ok(report.to_string().lines().map(String::from).collect())
}

/// Asserts that the report has one line per entry of `expected`, and that each line contains its entry's phrases.
fn assert_finds(body: &str, expected: &[&[&str]]) -> Outcome {
    let found = findings(body)?;
    let agrees = |(line, words): (&String, &&[&str])| words.iter().all(|word| line.contains(word));
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(agrees), "`{body}` gives {found:#?}");
    Ok(())
}

pub fn a_read_out_of_bounds_hides_no_later_fault() -> Outcome {
    let body = "let k = i % 64u;
        let next = select(0u, t[k + 1u], k < 63u);
        workgroupBarrier(); t[k] = next;
        let other = t[k ^ 1u];
        y[i + 1u] = other;";
    assert_finds(
        body,
        &[
            &["out of bounds", "index 64 where there are 64", "line 4:"],
            &["a data race", "`t`", "line 6:"],
            &["out of bounds", "index 256", "workgroup [3, 0, 0]", "line 7:"],
        ],
    )
}

pub fn checking_ends_where_it_cannot_go_on() -> Outcome {
    assert_finds("var k = i; while t[k] == 0u { k++; }", &[&["out of bounds"], &["checking stopped", "looped"]])?;
    assert_finds(
        "y[i] = t[i + 1u]; if i < 9u { workgroupBarrier(); } t[0] = i;",
        &[&["out of bounds"], &["divergent"]],
    )?;
    let many = findings(&"y[i] += t[i + 1u];".repeat(40))?;
    assert_eq!((many.len(), many[16].as_str()), (17, "checking stopped at 16 findings"));
    Ok(())
}

pub fn a_shuffle_from_an_inactive_lane_is_reported() -> Outcome {
    for (call, source) in [
        ("subgroupShuffle(i, 20u)", 20),
        ("subgroupShuffle(vec3(i), 40u).y", 40),
        ("subgroupBroadcast(i, 31u)", 31),
        ("subgroupShuffleXor(i, 16u)", 18),
        ("subgroupShuffleDown(i, 1u)", 18),
        ("quadSwapY(i)", 18),
    ] {
        let words = ["a shuffle from an inactive lane", &format!("reads lane {source} of"), "line 3:"];
        assert_finds(&format!("if i % 32u < 18u {{ y[i] = {call}; }}"), &[&words])?;
    }
    assert_finds("if i % 32u > 3u { y[i] = subgroupShuffleUp(i, 2u); }", &[&["invocation 4 of", "reads lane 2 of"]])?;
    // Scans and reductions commonly shuffle from past the subgroup's end and discard the value, so that is not
    // reported.
    assert_finds("y[i] = subgroupShuffleUp(i, 2u) + subgroupShuffleDown(i, 16u) + subgroupShuffleXor(i, 31u);", &[])?;
    assert_finds("if i % 32u > 3u { y[i] = subgroupBroadcastFirst(i) + subgroupShuffleXor(i, 1u); }", &[])
}

pub fn faults_of_cooperative_matrices_are_reported() -> Outcome {
    let load = |start: &str, stride: &str| format!("coopLoadT<coop_mat8x8<f32, C>>(&m[{start}], {stride})");
    let (own, first) = (load("i % 64u / 32u * 64u", "8u"), load("0", "8u"));
    let store = format!("coopStoreT({own}, &m[i % 64u / 32u * 64u], 8u);");
    assert_finds(&format!("{store} workgroupBarrier(); let next = {first}; y[i] = u32(m[i % 64u]);"), &[])?;
    let product = "coopMultiplyAdd(coop_mat8x8<f32, A>(), coop_mat8x8<f32, B>(), coop_mat8x8<f32, C>())";
    for (body, words) in [
        (format!("let a = {};", load("68", "8u")), &["out of bounds", "where there are 128 items"][..]),
        (format!("{store} let a = {first};"), &["a data race", "`m`"]),
        (format!("{store} y[i] = u32(m[i % 64u / 32u * 64u + i % 32u]);"), &["a data race", "`m`"]),
        (format!("coopStore({first}, &m[64]);"), &["a data race", "writes"]),
        (format!("let a = {};", load("2", "8u")), &["misaligned", "starts at byte 8,"]),
        (format!("let a = {};", load("0", "9u")), &["misaligned", "a stride of 36 bytes"]),
        (format!("let a = {};", load("i % 2u * 4u", "8u")), &["diverges", "different pointers"]),
        (
            format!("if i % 32u != 9u {{ let a = {first}; }}"),
            &["diverges", "and invocation 9 of workgroup [0, 0, 0] does"],
        ),
        (format!("if i % 32u < 9u {{ let a = {product}; }}"), &["diverges", "invocation 8 of"]),
    ] {
        assert_finds(&body, &[words])?;
    }
    Ok(())
}
