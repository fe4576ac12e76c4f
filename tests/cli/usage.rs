//! Tests what holds for every subcommand: usage errors exit with 2, results go to stdout, and logs go to stderr.

use std::process::Command;

use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};

use crate::binary::{PROGRAM, RunCommand, assert_says};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        misuse_exits_with_2_and_prints_no_result,
        a_closed_pipe_is_no_failure,
        rust_log_shows_device_selection_on_stderr,
    );
}

fn misuse_exits_with_2_and_prints_no_result() -> Outcome {
    for arguments in [&[][..], &["device"], &["devices", "--jsno"], &["devices", "0"]] {
        let printed = Machine::THIS.wgtensor(arguments)?.exits_with(2)?;
        assert_eq!(printed.stdout, "");
        assert_says(&printed.stderr, &["Usage: wgtensor"]);
    }
    Ok(())
}

fn a_closed_pipe_is_no_failure() -> Outcome {
    let (reader, writer) = std::io::pipe()?;
    drop(reader);
    let mut command = Command::new(PROGRAM);
    Machine::NO_DRIVER.capture(command.arg("devices").stdout(writer.try_clone()?).stderr(writer))?.exits_with(0)?;
    Ok(())
}

fn rust_log_shows_device_selection_on_stderr() -> Outcome {
    let printed = Machine::LAVAPIPE.with("RUST_LOG", "wgtensor=debug").wgtensor(["doctor", "--json"])?.exits_with(0)?;
    printed.json()?;
    assert_says(&printed.stderr, &["found vulkan:0", "using cpu"]);
    Ok(())
}
