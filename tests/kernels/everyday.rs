//! The ordinary kernels give plain Rust's answers everywhere, and checked mode finds the faults that are put in them.

use test_support::ordinary_kernels::{EXAMPLES, Example};
use test_support::{Outcome, Suite, Target, fail, is_full_run};
use wgtensor::ErrorKind;

use crate::TARGETS;

/// Edits that break an example.
struct Damage {
    example: &'static str,
    without: &'static str,
    edits: &'static [(&'static str, &'static str)],
    /// The report must name a line that holds one of these, after the edits.
    culprits: &'static [&'static str],
}

const DAMAGES: &[Damage] = &[
    Damage {
        example: "histogram",
        without: "its_barrier",
        edits: &[("workgroupBarrier();", "")],
        culprits: &["atomicLoad(&counts[local])"],
    },
    Damage {
        example: "histogram",
        without: "workgroup_atomics",
        edits: &[
            ("counts: array<atomic<u32>", "counts: array<u32"),
            ("atomicAdd(&counts[bin], 1u)", "counts[bin] += 1u"),
            ("atomicLoad(&counts[local])", "counts[local]"),
        ],
        culprits: &["counts[bin] += 1u"],
    },
    Damage {
        example: "histogram",
        without: "storage_atomics",
        edits: &[
            ("bins: array<atomic<u32>", "bins: array<u32"),
            ("atomicAdd(&bins[local], count)", "bins[local] += count"),
        ],
        culprits: &["bins[local] += count"],
    },
    Damage {
        example: "histogram",
        without: "its_guard",
        edits: &[("if (i >= arrayLength(&values)) { break; }", "")],
        culprits: &["values[i]"],
    },
    Damage {
        example: "prefix_sum",
        without: "the_barrier_on_the_way_up",
        edits: &[("workgroupBarrier(); // up", "")],
        culprits: &["+= tree[stride"],
    },
    Damage {
        example: "prefix_sum",
        without: "the_barrier_on_the_way_down",
        edits: &[("workgroupBarrier(); // down", "")],
        culprits: &["tree[left]", "tree[right]"],
    },
    Damage {
        example: "prefix_sum",
        without: "the_guard_of_its_store",
        edits: &[("if (i < arrayLength(&data)) ", "")],
        culprits: &["data[i] = value"],
    },
    Damage {
        example: "bitonic_sort",
        without: "the_barrier_between_steps",
        edits: &[("workgroupBarrier(); // step", "")],
        culprits: &["block[at."],
    },
    Damage {
        example: "n_body",
        without: "its_guard",
        edits: &[("if (id.x >= count) { return; }", "")],
        culprits: &["bodies[id.x]"],
    },
    Damage {
        example: "mandelbrot",
        without: "its_guard",
        edits: &[("if (any(id.xy >= vec2u(view.side))) { return; }", "")],
        culprits: &["image[id.y"],
    },
    Damage {
        example: "blur",
        without: "its_barrier",
        edits: &[("workgroupBarrier();", "")],
        culprits: &["tile[here.y + dy]"],
    },
    Damage {
        example: "blur",
        without: "its_clamp",
        edits: &[("clamp(origin + vec2i(x, y) - RADIUS, vec2i(0), size - 1)", "origin + vec2i(x, y) - RADIUS")],
        culprits: &["image[source.y"],
    },
    Damage {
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
    for damage in DAMAGES {
        let name = format!("everyday::checked_mode_names_the_line_in_{}_without_{}", damage.example, damage.without);
        suite.test(&name, move || checked_mode_names_the_line(damage));
    }
}

fn agrees_with_plain_rust(example: &'static Example, target: Target) -> Outcome {
    let size = if is_full_run() && target != Target::CpuChecked { example.large } else { example.small };
    let work = example.prepare(example.source, size, &crate::open(target)?)?;
    // The second run gets used buffers, and on the mock runs its threads in the other order.
    for _ in 0..2 {
        if let Some(mistake) = work.first_mistake(&work.run()?)? {
            return fail(mistake);
        }
    }
    Ok(())
}

fn checked_mode_names_the_line(damage: &Damage) -> Outcome {
    let example = EXAMPLES.iter().find(|example| example.name == damage.example).unwrap();
    let mut source = example.source.to_owned();
    for (old, new) in damage.edits {
        assert_eq!(source.matches(old).count(), 1, "{old}");
        source = source.replace(old, new);
    }
    let work = example.prepare(&source, example.small, &Target::CpuChecked.open()?)?;
    let Err(fault) = work.run().and_then(|output| work.first_mistake(&output)) else {
        return fail("checked mode found nothing");
    };
    let report = fault.to_string();
    let is_named = |(line, number): (&str, usize)| {
        report.contains(&format!("line {number}:")) && damage.culprits.iter().any(|culprit| line.contains(culprit))
    };
    assert!(fault.kind() == ErrorKind::Kernel && source.lines().zip(1..).any(is_named), "{report}");
    Ok(())
}
