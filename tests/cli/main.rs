//! The `wgtensor` command, run as a user runs it, on machines made up for each test.

#[path = "../support/mod.rs"]
mod support;

#[path = "../devices/machine.rs"]
mod machine;

mod binary;
mod usage;

use support::Suite;

fn main() -> std::process::ExitCode {
    let mut suite = Suite::default();
    usage::add(&mut suite);
    suite.run()
}
