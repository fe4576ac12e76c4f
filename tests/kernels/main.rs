//! Holds users' own WGSL kernels to answers worked out in Rust, on every backend.

#[path = "../support/mod.rs"]
mod support;

mod everyday;
mod ordinary;

use support::Target;

const TARGETS: [Target; 4] = [Target::Cpu, Target::CpuChecked, Target::Vulkan, Target::Cuda];

fn main() -> std::process::ExitCode {
    let mut suite = support::Suite::default();
    everyday::register(&mut suite);
    suite.run()
}
