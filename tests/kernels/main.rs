//! Holds users' own WGSL kernels to answers worked out in Rust, on every backend.

mod api;
mod bounds;
mod everyday;
mod features;
mod random;

use test_support::{Outcome, Target};
use wgtensor::{Device, Fallback};

const TARGETS: [Target; 4] = [Target::Cpu, Target::CpuChecked, Target::Vulkan, Target::Cuda];

/// A kernel that fell back would test the CPU in the target's place.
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
