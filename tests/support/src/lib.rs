//! The code that wgtensor's test binaries share: the devices under test, a harness that reports what it skips, child
//! processes that see other drivers, the mock CUDA driver, and fault injection.
//!
//! A test binary sets `harness = false` and looks like this:
//!
//! ```ignore
//! use test_support::{Outcome, Suite, Target, tests_on};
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
//!     tests_on!(suite, Target::ALL; one_and_one_make_two);
//!     suite.run()
//! }
//! ```
//!
//! The library's unit tests are a second build of the library, whose types differ from those that this package uses. So
//! they can use only the items whose signatures name no type of the library, such as [`mock_cuda`].

pub mod aborting;
pub mod checks;
pub mod child;
pub mod cuda;
pub mod cuda_machine;
mod driver_log;
pub mod fault_injection;
#[cfg(target_os = "linux")]
pub mod footprint;
pub mod graphs;
pub mod machine;
pub mod mock_cuda;
pub mod ordinary_kernels;
mod outcome;
mod paths;
#[cfg(not(library_only))]
pub mod pretrained;
pub mod random;
mod suite;
mod target;

pub use outcome::{Outcome, Stop, fail, in_ci, is_full_run, skip};
pub use paths::{repository, scratch};
pub use suite::Suite;
pub use target::{Target, named_device};
