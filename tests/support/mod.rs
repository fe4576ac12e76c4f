//! What the test binaries share: the devices under test, and a harness that names what it skips.
//!
//! A binary sets `harness = false` and looks like this:
//!
//! ```ignore
//! #[path = "../support/mod.rs"]
//! mod support;
//! use support::{Outcome, Suite, Target};
//!
//! fn one_and_one_make_two(target: Target) -> Outcome {
//!     let device = target.open()?; // skips the test if the device is absent
//!     let one = Tensor::ones([1], DType::F32, &device)?;
//!     assert_eq!(one.add(1)?.to_vec::<f32>()?, [2.0]);
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     let mut suite = Suite::default();
//!     support::tests_on!(suite, Target::ALL; one_and_one_make_two);
//!     suite.run()
//! }
//! ```

#![allow(dead_code, unused_imports, unused_macros)] // Each binary uses a part of this.

pub mod cuda;
mod driver_log;
#[cfg(target_os = "linux")]
pub mod footprint;
mod outcome;
mod paths;
pub mod random;
pub mod standin;
mod suite;
mod target;

pub use outcome::{Outcome, Stop, fail, in_ci, is_full_run, skip};
pub use paths::{repository, scratch};
pub use suite::Suite;
pub(crate) use suite::{tests, tests_on};
pub use target::{Target, named_device};
