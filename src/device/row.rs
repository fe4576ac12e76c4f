//! A GPU's row of the tuning table: its class's default, then the cells that [`Device::tune`] stored for it, and then
//! those of `WGTENSOR_TUNING`.

use std::io;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::{Api, Device, DeviceInfo};
use crate::error::{ensure, error};
use crate::op::Limits;
use crate::{Error, Result, disk};

/// The variable that, when it is off, keeps devices from loading their stored cells.
pub(super) const STORED_TUNING: &str = "WGTENSOR_STORED_TUNING";
/// The cache's subfolder. Raise its number when the format of the files changes.
const FOLDER: &str = "tuning-1";

/// What the builder and the environment say about a GPU's row.
#[derive(Clone, Default)]
pub(crate) struct RowOptions {
    /// The value of `WGTENSOR_TUNING`.
    pub pinned: String,
    pub portable: bool,
    pub loads_stored: bool,
    /// Whether `tf32` or `bf16` is on.
    pub rounds_inputs: bool,
}

/// The rows that have replaced the backend's own, oldest first. An op borrows its row without a lock, so each row stays
/// for as long as the device does.
#[derive(Default)]
pub(super) struct Rows(OnceLock<Box<Row>>);

struct Row {
    limits: Limits,
    /// The tuned cells that it has.
    cells: String,
    later: Rows,
}

impl Rows {
    fn latest(&self) -> Option<&Row> {
        std::iter::successors(self.0.get(), |row| row.later.0.get()).last().map(Box::as_ref)
    }

    fn push(&self, mut row: Box<Row>) {
        while let Err(refused) = self.latest().map_or(self, |latest| &latest.later).0.set(row) {
            row = refused;
        }
    }
}

/// Cards of one model share a file. A row from another driver or release has the same file and another key, so that it can
/// be reported, and is replaced by the next tuning.
fn row_file(info: &DeviceInfo) -> Option<PathBuf> {
    Some(disk::folder(FOLDER)?.join(disk::file_name(&format!("{} {}", info.api, info.name), "row")))
}

/// The file of this adapter's row, if there is one.
pub(super) fn stored_row_file(info: &DeviceInfo) -> Option<PathBuf> {
    row_file(info).filter(|file| file.exists())
}

impl Device {
    /// The limits and the tuning row by which an op is lowered.
    #[inline]
    pub(crate) fn limits(&self) -> &Limits {
        match &self.forced {
            Some(forced) => &forced.limits,
            None => self.core.rows.latest().map_or_else(|| self.core.backend.limits(), |row| &row.limits),
        }
    }

    pub(crate) fn row_options(&self) -> &RowOptions {
        &self.core.settings.row
    }

    /// The tuned cells that are in use, as a list such as `large=wide64,f16=off`.
    pub(crate) fn tuned_cells(&self) -> &str {
        self.core.rows.latest().map_or("", |row| &row.cells)
    }

    /// The limits that this device has with these tuned cells. The error says why it cannot take them.
    pub(crate) fn limits_with(&self, cells: &str) -> Result<Limits, String> {
        let limits = self.core.backend.limits();
        Ok(Limits { tuning: limits.tuning.changed(&format!("{cells},{}", self.row_options().pinned))?, ..*limits })
    }

    fn adopt(&self, cells: &str) -> Result<(), String> {
        if cells != self.tuned_cells() {
            let row = Row { limits: self.limits_with(cells)?, cells: cells.into(), later: Rows::default() };
            self.core.rows.push(Box::new(row));
        }
        Ok(())
    }

    fn row_key(&self) -> String {
        let (DeviceInfo { name, api, driver, .. }, version) = (self.info(), env!("CARGO_PKG_VERSION"));
        // An app's own wgpu device may lack features that the adapter has, and then has other winners.
        let features = self.core.backend.limits().tuning.features.map(|it| format!(", with {it:?}"));
        format!("{name} on {api}, the driver {driver} and wgtensor {version}{}", features.unwrap_or_default())
    }

    /// Adopts the stored cells, if there are any that suit this device. Returns a sentence that says which row it has.
    pub(super) fn load_row(&self) -> String {
        let has = format!("{} has", self.info().selector);
        let Some(file) = stored_row_file(self.info()) else {
            return format!("{has} the default row; `wgtensor tune` measures one for this GPU");
        };
        let stored = match self.row_options() {
            RowOptions { portable: true, .. } => Err("the device is portable".into()),
            RowOptions { loads_stored: false, .. } => Err(format!("{STORED_TUNING} is off")),
            _ => disk::read(&file, &self.row_key()).map_err(|why| format!("{why}; `wgtensor tune` replaces it")),
        };
        let (cells, file) = (stored.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()), file.display());
        match cells.and_then(|cells| self.adopt(&cells).map(|()| cells)) {
            Ok(cells) if cells.is_empty() => format!("{has} the stored row {file} in use, which equals the default"),
            Ok(cells) => format!("{has} the stored row {file} in use: {cells}"),
            Err(why) => format!("{has} the default row, since the stored row {file} is ignored: {why}"),
        }
    }

    /// Fails unless this device has a row to tune. `op` names the caller.
    pub(crate) fn expect_tunable(&self, op: &str) -> Result<()> {
        ensure!(self.info().api != Api::Cpu, Unsupported, "{op}: the CPU has no tuning table; choose a GPU");
        let is_restricted = self.row_options().portable || !self.core.settings.tuned;
        ensure!(!is_restricted, Unsupported, "{op}: {self} has `portable(true)` or `tuned(false)`; open it without");
        Ok(())
    }

    /// The file in which the tuned cells are stored. It fails if that could not be written.
    pub(crate) fn writable_row_file(&self) -> Result<PathBuf> {
        let homeless = || error!(Io, "there is no cache folder for the row; set {}", disk::VARIABLE);
        let file = row_file(self.info()).ok_or_else(homeless)?;
        disk::temporary_beside(&file).map_err(|cause| file_error("write", &file, cause))?;
        Ok(file)
    }

    /// Has this device use `cells` from its next op on, and stores them for the devices that are opened later.
    pub(crate) fn store_row(&self, cells: &str) -> Result<PathBuf> {
        self.adopt(cells).map_err(|why| error!(Unsupported, "{self} cannot take {cells}: {why}"))?;
        let file = self.writable_row_file()?;
        disk::write(&file, &self.row_key(), cells.as_bytes()).map_err(|cause| file_error("write", &file, cause))?;
        Ok(file)
    }

    /// Removes the row that [`Self::tune`] stored for this GPU, and returns whether there was one.
    ///
    /// This device goes back to the default row, and so does any that is opened later.
    pub fn reset_tuning(&self) -> Result<bool> {
        self.adopt("").map_err(|why| error!(Unsupported, "reset_tuning: {why}"))?;
        let Some(file) = stored_row_file(self.info()) else { return Ok(false) };
        std::fs::remove_file(&file).map_err(|cause| file_error("remove", &file, cause).within("reset_tuning"))?;
        Ok(true)
    }
}

fn file_error(action: &str, file: &std::path::Path, cause: io::Error) -> Error {
    let fix = format!("set {} to a folder that you can write to", disk::VARIABLE);
    error!(Io, "cannot {action} {}: {cause}", file.display()).with_fix(&fix).caused_by(cause)
}
