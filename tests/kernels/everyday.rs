//! Tests the kernels of `test_support::ordinary_kernels` (a histogram, a prefix sum, a sort and so on). Each must agree
//! with a reference in plain Rust on every backend. Then bugs are planted in them, and checked mode must name the line.

use test_support::ordinary_kernels::{EXAMPLES, Example};
use test_support::{Outcome, Suite, Target, fail, is_full_run};
use wgtensor::ErrorKind;

use crate::TARGETS;

/// A bug that is planted in an example kernel by editing its source.
struct Mutation {
    example: &'static str,
    /// What the edits remove, as it appears in the test's name.
    without: &'static str,
    /// Pairs of old and new text. Each old text must occur exactly once.
    edits: &'static [(&'static str, &'static str)],
    /// Checked mode's report must name a line of the edited source that contains one of these.
    culprits: &'static [&'static str],
}

const MUTATIONS: &[Mutation] = &[
    Mutation {
        example: "histogram",
        without: "its_barrier",
        edits: &[("workgroupBarrier();", "")],
        culprits: &["atomicLoad(&counts[local])"],
    },
    Mutation {
        example: "histogram",
        without: "workgroup_atomics",
        edits: &[
            ("counts: array<atomic<u32>", "counts: array<u32"),
            ("atomicAdd(&counts[bin], 1u)", "counts[bin] += 1u"),
            ("atomicLoad(&counts[local])", "counts[local]"),
        ],
        culprits: &["counts[bin] += 1u"],
    },
    Mutation {
        example: "histogram",
        without: "storage_atomics",
        edits: &[
            ("bins: array<atomic<u32>", "bins: array<u32"),
            ("atomicAdd(&bins[local], count)", "bins[local] += count"),
        ],
        culprits: &["bins[local] += count"],
    },
    Mutation {
        example: "histogram",
        without: "its_guard",
        edits: &[("if (i >= arrayLength(&values)) { break; }", "")],
        culprits: &["values[i]"],
    },
    Mutation {
        example: "prefix_sum",
        without: "the_barrier_on_the_way_up",
        edits: &[("workgroupBarrier(); // up", "")],
        culprits: &["+= tree[stride"],
    },
    Mutation {
        example: "prefix_sum",
        without: "the_barrier_on_the_way_down",
        edits: &[("workgroupBarrier(); // down", "")],
        culprits: &["tree[left]", "tree[right]"],
    },
    Mutation {
        example: "prefix_sum",
        without: "the_guard_of_its_store",
        edits: &[("if (i < arrayLength(&data)) ", "")],
        culprits: &["data[i] = value"],
    },
    Mutation {
        example: "bitonic_sort",
        without: "the_barrier_between_steps",
        edits: &[("workgroupBarrier(); // step", "")],
        culprits: &["block[at."],
    },
    Mutation {
        example: "n_body",
        without: "its_guard",
        edits: &[("if (id.x >= count) { return; }", "")],
        culprits: &["bodies[id.x]"],
    },
    Mutation {
        example: "mandelbrot",
        without: "its_guard",
        edits: &[("if (any(id.xy >= vec2u(view.side))) { return; }", "")],
        culprits: &["image[id.y"],
    },
    Mutation {
        example: "blur",
        without: "its_barrier",
        edits: &[("workgroupBarrier();", "")],
        culprits: &["tile[here.y + dy]"],
    },
    Mutation {
        example: "blur",
        without: "its_clamp",
        edits: &[("clamp(origin + vec2i(x, y) - RADIUS, vec2i(0), size - 1)", "origin + vec2i(x, y) - RADIUS")],
        culprits: &["image[source.y"],
    },
    Mutation {
        example: "hash",
        without: "its_guard",
        edits: &[("if (id.x >= arrayLength(&hashes)) { return; }", "")],
        culprits: &["records[id.x][k]"],
    },
];

pub fn register(suite: &mut Suite) {
    for example in &EXAMPLES {
        let name = format!("everyday::{}_agrees_with_plain_rust", example.name);
        suite.test_on(&name, TARGETS, move |target| agrees_with_plain_rust(example, target));
    }
    for mutation in MUTATIONS {
        let name =
            format!("everyday::checked_mode_names_the_line_in_{}_without_{}", mutation.example, mutation.without);
        suite.test(&name, move || checked_mode_names_the_line(mutation));
    }
}

fn agrees_with_plain_rust(example: &'static Example, target: Target) -> Outcome {
    let size = if is_full_run() && target != Target::CpuChecked { example.large } else { example.small };
    let work = example.prepare(example.source, size, &crate::open(target)?)?;
    // The second run reuses pooled buffers, and the mock CUDA driver runs its threads in the opposite order.
    for _ in 0..2 {
        if let Some(mistake) = work.first_mistake(&work.run()?)? {
            return fail(mistake);
        }
    }
    Ok(())
}

fn checked_mode_names_the_line(mutation: &Mutation) -> Outcome {
    let example = EXAMPLES.iter().find(|example| example.name == mutation.example).unwrap();
    let mut source = example.source.to_owned();
    for (old, new) in mutation.edits {
        assert_eq!(source.matches(old).count(), 1, "{old}");
        source = source.replace(old, new);
    }
    let work = example.prepare(&source, example.small, &Target::CpuChecked.open()?)?;
    let Err(fault) = work.run().and_then(|output| work.first_mistake(&output)) else {
        return fail("checked mode found nothing");
    };
    let report = fault.to_string();
    let is_named = |(line, number): (&str, usize)| {
        report.contains(&format!("line {number}:")) && mutation.culprits.iter().any(|culprit| line.contains(culprit))
    };
    assert!(fault.kind() == ErrorKind::Kernel && source.lines().zip(1..).any(is_named), "{report}");
    Ok(())
}
