//! Measures which kernels and block sizes are fastest on a GPU: see [`Device::tune`].

mod bench;
mod ranking;
mod report;
mod search;
mod sizes;
#[cfg(test)]
mod tests;
mod workload;

use std::time::Duration;

pub use report::{Candidate, Column, Outcome, Report};

use crate::{Device, Result};

/// It leaves room within a minute for opening the device, and for the step that is running when time is up.
const DEFAULT_BUDGET: Duration = Duration::from_secs(45);

type Progress<'a> = dyn Fn(usize, usize, &str) + Send + Sync + 'a;

/// The options of [`Device::tune_with`].
#[must_use = "options do nothing until they are given to `Device::tune_with`"]
pub struct Options<'a> {
    budget: Duration,
    columns: Vec<String>,
    stores: bool,
    is_quick: bool,
    progress: Box<Progress<'a>>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        Self {
            budget: DEFAULT_BUDGET,
            columns: Vec::new(),
            stores: true,
            is_quick: false,
            progress: Box::new(|_, _, _| ()),
        }
    }
}

impl<'a> Options<'a> {
    /// The time after which nothing more is started, which is 45 s by default. The report says what was left out.
    pub fn budget(self, budget: Duration) -> Self {
        Self { budget, ..self }
    }

    /// Tunes only these columns of the table, and keeps the others as they are. A name that ends in `*` stands for
    /// every column that starts with the rest of it.
    pub fn columns(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { columns: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// With `false`, it only measures and reports: no device's row changes, and no file is written.
    pub fn store(self, stores: bool) -> Self {
        Self { stores, ..self }
    }

    /// For this crate's tests, and not supported: with `true`, a column has only the smallest form of its first workload.
    #[doc(hidden)]
    pub fn quick_for_tests(self, is_quick: bool) -> Self {
        Self { is_quick, ..self }
    }

    /// Is called before each step, on the tuning thread, with the steps done, their total and the next one's name.
    pub fn progress(self, callback: impl Fn(usize, usize, &str) + Send + Sync + 'a) -> Self {
        Self { progress: Box::new(callback), ..self }
    }
}

impl std::fmt::Debug for Options<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { budget, columns, stores, .. } = self;
        f.debug_struct("Options").field("budget", budget).field("columns", columns).field("store", stores).finish()
    }
}

impl Device {
    /// Times the candidates of the tuning table on this GPU, and stores the fastest, in under a minute.
    ///
    /// This device uses the result from its next op on, and so does any device that is opened later with the same
    /// model of GPU, API, driver and version of this library. A default is replaced only by a candidate that beats it by
    /// more than the noise. A candidate that gives a wrong result is never stored, and is listed in
    /// [`Report::failures`]. Other kernels sum in another order, so the last bits of results may change.
    ///
    /// Keep the GPU otherwise idle meanwhile. The work counts in [`Self::stats`]. It is an error for the CPU, and for a
    /// device with `portable(true)` or `tuned(false)`.
    ///
    /// ```no_run
    /// let report = wgtensor::Device::open("gpu")?.tune()?;
    /// println!("{report}");
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn tune(&self) -> Result<Report> {
        self.tune_with(Options::default())
    }

    /// As [`Self::tune`], with a time budget, a choice of columns, or a callback for progress.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// let options = wgtensor::tune::Options::default()
    ///     .budget(Duration::from_secs(10))
    ///     .progress(|done, total, step| eprintln!("{done}/{total} {step}"));
    /// wgtensor::Device::open("gpu")?.tune_with(options)?;
    /// # Ok::<(), wgtensor::Error>(())
    /// ```
    pub fn tune_with(&self, options: Options) -> Result<Report> {
        self.expect_tunable("tune")?;
        let tune = || {
            let mut columns = search::select(self, &options.columns)?;
            if options.is_quick {
                columns.iter_mut().for_each(|column| column.workloads = &column.workloads[..1]);
            }
            if options.stores {
                // A folder that cannot be written should not cost the user a minute first.
                self.writable_row_file()?;
            }
            let searched = search::run(self, columns, &options);
            self.trim_memory();
            let mut report = searched?;
            if options.stores && report.columns.iter().any(Column::has_findings) {
                report.file = Some(self.store_row(&report.cells)?);
            }
            Ok(report)
        };
        tune().map_err(|error: crate::Error| error.within("tune"))
    }
}
