//! Runs part of a test in a process of its own, where the drivers and variables are as it says.
//!
//! The child is this binary again. It runs the same test function up to the same call of
//! [`Machine::run`], runs that call's closure, and exits.

use std::cell::Cell;
use std::io::{Read, Seek};
use std::process::{self, Command};
use std::time::{Duration, Instant};

use crate::machine::Machine;
use crate::support::{Outcome, fail};

/// A test function, with its name.
pub type Test = (&'static str, fn() -> Outcome);

/// In a child, the test's name and the number of the call to run.
const ORDER: &str = "DEVICES_TEST_CHILD";
/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

thread_local! {
    /// The test on this thread, and its calls of `run` so far.
    static PROGRESS: Cell<(&'static str, usize)> = const { Cell::new(("", 0)) };
}

/// Runs a test so that it can start children.
pub fn enter((name, test): Test) -> Outcome {
    PROGRESS.set((name, 0));
    test()
}

/// In a child, does as ordered and never returns.
pub fn obey(tests: &[Test]) {
    let Ok(order) = std::env::var(ORDER) else {
        return;
    };
    let ordered = |(name, _): &&Test| order.split(' ').next() == Some(name);
    let outcome = tests.iter().find(ordered).copied().map(enter);
    panic!("{order} was not reached: {outcome:?}");
}

impl Machine {
    /// Passes if `body` does, and its process prints nothing and exits with 0.
    pub fn run(&self, body: impl FnOnce() -> Outcome) -> Outcome {
        let (name, calls) = PROGRESS.get();
        PROGRESS.set((name, calls + 1));
        let this_call = format!("{name} {calls}");
        match std::env::var(ORDER) {
            Ok(order) if order == this_call => {
                body().unwrap();
                process::exit(0)
            }
            Ok(_) => Ok(()),
            Err(_) => {
                self.run_program(Command::new(std::env::current_exe()?).env(ORDER, this_call))
            }
        }
    }

    /// Passes if the program prints nothing and exits with 0.
    pub fn run_program(&self, command: &mut Command) -> Outcome {
        let _scratch = self.prepare(command)?;
        let mut printed = tempfile::tempfile()?;
        command
            .stdout(printed.try_clone()?)
            .stderr(printed.try_clone()?);
        let (mut child, start) = (command.spawn()?, Instant::now());
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if start.elapsed() > PATIENCE => child.kill()?,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        let mut text = String::new();
        printed.rewind()?;
        printed.read_to_string(&mut text)?;
        if status.success() && text.is_empty() {
            return Ok(());
        }
        fail(format!(
            "on {self:?}, the child ended with {status}:\n{text}"
        ))
    }
}
