//! Tests of users' own WGSL kernels (`wgtensor::Kernel`), against answers worked out in Rust, on every backend.
//!
//! `api` covers arguments, errors and limits, `features` each operator and built-in of WGSL, `everyday` whole kernels
//! of the kind that users write, `bounds` out-of-bounds accesses, and `random` generated programs. "Checked mode" is
//! the CPU interpreter's sanitizer, which reports data races and out-of-bounds accesses.

mod api;
mod bounds;
mod everyday;
mod features;
mod random;

use test_support::{Outcome, Target};
use wgtensor::{Device, Fallback};

const TARGETS: [Target; 4] = [Target::Cpu, Target::CpuChecked, Target::Vulkan, Target::Cuda];

/// Opens `target` with the CPU fallback denied, because a kernel that fell back would test the CPU and not `target`.
fn open(target: Target) -> Outcome<Device> {
    target.open_with(|builder| builder.fallback(Fallback::Deny))
}

fn main() -> std::process::ExitCode {
    let mut suite = test_support::Suite::default();
    api::register(&mut suite);
    everyday::register(&mut suite);
    features::register(&mut suite);
    bounds::register(&mut suite);
    random::register(&mut suite);
    suite.run()
}
