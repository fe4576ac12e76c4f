//! Collects test functions into trials, and runs them as `cargo test` would.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::Arc;

use libtest_mimic::{Arguments, Completion, Failed, Trial};

use super::{Outcome, Stop, Target, cuda, driver_log, in_ci, named_device};

/// Trials are reordered only within chunks of this size. One chunk compiles about a fifth of the shaders that the library's
/// cache holds.
const REORDER_CHUNK: usize = 256;

/// Tests turn this variable off, so that they get the default rows whatever `wgtensor tune` has stored on this machine.
pub(crate) const STORED_TUNING: &str = "WGTENSOR_STORED_TUNING";

/// The tests of one binary.
#[derive(Default)]
pub struct Suite {
    trials: Vec<Trial>,
    is_for_any_gpu: bool,
}

impl Suite {
    /// For a binary whose tests on [`Target::Vulkan`] hold for any GPU. They also run on a CUDA device that is named.
    pub fn for_any_gpu() -> Self {
        Self { is_for_any_gpu: true, ..Self::default() }
    }

    /// Adds a test that picks its own devices.
    pub fn test(&mut self, name: &str, test: impl FnOnce() -> Outcome + Send + 'static) {
        let trial = Trial::ignorable_test(name, move || judge(test()));
        self.trials.push(trial);
    }

    /// Adds one trial for each target, named `name@target`.
    pub fn test_on(
        &mut self,
        name: &str,
        targets: impl AsRef<[Target]>,
        test: impl Fn(Target) -> Outcome + Send + Sync + 'static,
    ) {
        let test = Arc::new(test);
        let mut targets = targets.as_ref().to_vec();
        let is_for_any_gpu = self.is_for_any_gpu && targets.contains(&Target::Vulkan);
        if is_for_any_gpu && named_device("cuda").is_some() && !targets.contains(&Target::Cuda) {
            targets.extend([Target::Cuda, Target::CudaNoCublas]);
        }
        targets.retain(|target| wgtensor::check::HAS_CUDA || !target.is_cuda());
        for target in targets {
            let test = Arc::clone(&test);
            self.test(&format!("{name}@{target}"), move || test(target));
        }
    }

    /// The names of the trials added so far.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.trials.iter().map(Trial::name)
    }

    /// A function's name within its binary: `module::function`.
    pub fn name_of<F>(_: &F) -> &'static str {
        let path = std::any::type_name::<F>();
        path.split_once("::").map_or(path, |(_binary, rest)| rest)
    }

    /// Runs the trials that the command line selects. Beside libtest's options, `--listed-in FILE` takes only those
    /// that the file names, one on each line.
    pub fn run(mut self) -> ExitCode {
        if std::env::var_os(STORED_TUNING).is_none() {
            #[allow(unsafe_code)]
            // SAFETY: no test has started, so no other thread is reading the environment.
            unsafe {
                std::env::set_var(STORED_TUNING, "0")
            };
        }
        let mut words = Vec::from_iter(std::env::args());
        if let Some(at) = words.iter().position(|word| word == "--listed-in") {
            let file = words.drain(at..at + 2).next_back().unwrap();
            let text = std::fs::read_to_string(&file).unwrap_or_else(|fault| panic!("{file}: {fault}"));
            let listed = BTreeSet::from_iter(text.lines());
            self.trials.retain(|trial| listed.contains(trial.name()));
            assert_eq!(self.trials.len(), listed.len(), "{file} names a test that this binary lacks");
        }
        let arguments = Arguments::from_iter(words);
        let mut selected = self.trials.iter().filter(|t| !arguments.is_filtered_out(t));
        if !arguments.list
            && selected.any(|trial| trial.name().contains("@cuda"))
            && let Some(code) = cuda::rerun_on_mock()
        {
            return code;
        }
        // If two trials of a test ran at once on one driver, both would compile the same shaders. So the secondary targets
        // run later, but soon enough that the library's bounded cache still has those shaders.
        let later = ["@vulkan-portable", "@cuda-"];
        for chunk in self.trials.chunks_mut(REORDER_CHUNK) {
            chunk.sort_by_key(|trial| later.iter().any(|target| trial.name().contains(target)));
        }
        driver_log::install();
        let conclusion = libtest_mimic::run(&arguments, self.trials);
        match driver_log::take_all() {
            None => conclusion.exit_code(),
            Some(faults) => {
                eprintln!("the driver reported, outside any test's own thread:\n{faults}");
                ExitCode::FAILURE
            }
        }
    }
}

/// Turns a test's outcome into libtest's. An error that the driver logged during the test fails it.
fn judge(outcome: Outcome) -> Result<Completion, Failed> {
    match (outcome, driver_log::take_this_threads()) {
        (Err(Stop::Failed(message)), Some(faults)) => Err(format!("{message}\n{faults}").into()),
        (_, Some(faults)) => Err(format!("the driver reported:\n{faults}").into()),
        (Ok(()), None) => Ok(Completion::Completed),
        (Err(Stop::Failed(message)), None) => Err(message.into()),
        (Err(Stop::Skipped(reason)), None) if in_ci() => {
            Err(format!("cannot be skipped with CI=true: {reason}").into())
        }
        (Err(Stop::Skipped(reason) | Stop::NotBuilt(reason)), None) => Ok(Completion::ignored_with(reason)),
    }
}

/// `tests!(suite; a, b)` adds functions of type `fn() -> Outcome` under their own names.
#[macro_export]
macro_rules! tests {
    ($suite:expr; $($test:path),+ $(,)?) => {{
        $($suite.test($crate::Suite::name_of(&$test), $test);)+
    }};
}

/// `tests_on!(suite, targets; a, b)` does the same for `fn(Target) -> Outcome`, once for each target.
#[macro_export]
macro_rules! tests_on {
    ($suite:expr, $targets:expr; $($test:path),+ $(,)?) => {{
        $($suite.test_on($crate::Suite::name_of(&$test), $targets, $test);)+
    }};
}
