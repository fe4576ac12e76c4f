//! The `wgtensor` command, run as a user runs it, on machines made up for each test.

#[path = "../support/mod.rs"]
mod support;

#[path = "../devices/child.rs"]
#[allow(unused_imports, unused_macros)] // Only `rig` uses it.
mod child;
#[path = "../onnx/graphs.rs"]
mod graphs;
#[path = "../devices/machine.rs"]
mod machine;
#[path = "../cuda/rig.rs"]
#[allow(dead_code)] // This suite uses a part of it.
mod rig;

mod baseline;
mod bench;
mod binary;
mod check;
mod destinations;
mod devices;
mod doctor;
mod run;
mod usage;

use support::Suite;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::default();
    usage::add(&mut suite);
    devices::add(&mut suite);
    doctor::add(&mut suite);
    check::add(&mut suite);
    bench::add(&mut suite);
    baseline::add(&mut suite);
    run::add(&mut suite);
    destinations::add(&mut suite);
    suite.run()
}
