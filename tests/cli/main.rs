//! The `wgtensor` command, run as a user runs it, on machines made up for each test.

mod baseline;
mod bench;
mod binary;
mod check;
mod destinations;
mod devices;
mod doctor;
mod run;
mod usage;

use test_support::Suite;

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
