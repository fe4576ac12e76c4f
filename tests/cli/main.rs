//! Tests the `wgtensor` command by running the binary, as a user does.
//!
//! Each test picks a `test_support::machine::Machine`: a set of environment variables that decides which drivers the
//! process sees (none, lavapipe, lavapipe behind a shim that injects faults, or the mock CUDA driver).

mod baseline;
mod bench;
mod binary;
mod check;
mod destinations;
mod devices;
mod doctor;
mod run;
mod tune;
mod usage;

use test_support::Suite;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::default();
    usage::register(&mut suite);
    devices::register(&mut suite);
    doctor::register(&mut suite);
    check::register(&mut suite);
    bench::register(&mut suite);
    baseline::register(&mut suite);
    tune::register(&mut suite);
    run::register(&mut suite);
    destinations::register(&mut suite);
    suite.run()
}
