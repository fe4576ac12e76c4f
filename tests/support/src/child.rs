//! Runs part of a test in a process of its own, which sees the drivers and variables of a [`Machine`].
//!
//! The child is this binary again. It runs the same test function up to the same call of
//! [`Machine::run`], runs that call's closure, and exits.

use std::cell::Cell;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use crate::machine::Machine;
use crate::{Outcome, fail, is_full_run};

/// A test function, with its name.
pub type Test = (&'static str, fn() -> Outcome);

/// Test functions as [`Test`]s.
#[macro_export]
macro_rules! named {
    ($($test:path,)+) => {
        [$(($crate::Suite::name_of(&$test), $test as fn() -> _)),+]
    };
}

/// In a child, this variable has the test's name and the index of the call of `run` to execute.
const CHILD_CALL: &str = "DEVICES_TEST_CHILD";
/// A child that runs for longer than this is taken to hang, and is killed.
fn timeout() -> Duration {
    Duration::from_secs(if is_full_run() { 1200 } else { 180 })
}

thread_local! {
    /// The test on this thread, and its calls of `run` so far.
    static PROGRESS: Cell<(&'static str, usize)> = const { Cell::new(("", 0)) };
}

/// Whether this process is a child, which must leave its parent's files alone.
pub fn is_child() -> bool {
    std::env::var_os(CHILD_CALL).is_some()
}

/// Runs a test so that it can start children.
pub fn enter((name, test): Test) -> Outcome {
    PROGRESS.set((name, 0));
    test()
}

/// In a child, runs the call that the parent asked for, and never returns. In the parent, it does nothing.
pub fn run_if_child(tests: &[Test]) {
    let Ok(call) = std::env::var(CHILD_CALL) else {
        return;
    };
    let is_selected = |(name, _): &&Test| call.split(' ').next() == Some(name);
    let outcome = tests.iter().find(is_selected).copied().map(enter);
    panic!("{call} was not reached: {outcome:?}");
}

/// Counts a call of `run`. In the parent, returns the value of [`CHILD_CALL`] that selects this call. In the child that
/// was started for this call, runs `body` and exits. In any other child, returns `None`.
fn next_call(body: impl FnOnce() -> Outcome) -> Option<String> {
    let (name, calls) = PROGRESS.get();
    PROGRESS.set((name, calls + 1));
    let this_call = format!("{name} {calls}");
    match std::env::var(CHILD_CALL) {
        Ok(call) if call == this_call => {
            body().unwrap();
            process::exit(0)
        }
        Ok(_) => None,
        Err(_) => Some(this_call),
    }
}

impl Machine {
    /// Passes if `body` does, and its process prints nothing and exits with 0.
    pub fn run(&self, body: impl FnOnce() -> Outcome) -> Outcome {
        self.run_as(&std::env::current_exe()?, body)
    }

    /// As [`Self::run`], where `program` is a copy of this binary.
    pub fn run_as(&self, program: &Path, body: impl FnOnce() -> Outcome) -> Outcome {
        next_call(body).map_or(Ok(()), |call| self.run_program(Command::new(program).env(CHILD_CALL, call)))
    }

    /// As [`Self::run`], in several processes at once.
    pub fn run_together(&self, count: usize, body: impl FnOnce() -> Outcome) -> Outcome {
        let Some(call) = next_call(body) else {
            return Ok(());
        };
        let run = || self.run_program(Command::new(std::env::current_exe()?).env(CHILD_CALL, &call));
        std::thread::scope(|scope| {
            let parents: Vec<_> = (0..count).map(|_| scope.spawn(run)).collect();
            parents.into_iter().try_for_each(|parent| parent.join().unwrap())
        })
    }

    /// Passes if the program prints nothing and exits with 0.
    pub fn run_program(&self, command: &mut Command) -> Outcome {
        let _scratch = self.prepare(command)?;
        let mut printed = tempfile::tempfile()?;
        command.stdout(printed.try_clone()?).stderr(printed.try_clone()?);
        let (mut child, start) = (command.spawn()?, Instant::now());
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if start.elapsed() > timeout() => child.kill()?,
                None => std::thread::sleep(Duration::from_millis(2)),
            }
        };
        let mut text = String::new();
        printed.rewind()?;
        printed.read_to_string(&mut text)?;
        if status.success() && text.is_empty() {
            return Ok(());
        }
        fail(format!("on {self:?}, the child ended with {status}:\n{text}"))
    }
}
