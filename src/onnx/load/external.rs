//! Opens the files beside a model that hold its external data.

use std::io;
use std::path::{Component, Path, PathBuf};

use super::head::failed_download;
use super::proto;
use super::wire::Wire;
use crate::error::{ensure, error};
use crate::io::file;
use crate::{Error, Result};

/// An open data file, positioned at the first byte of one tensor.
pub(super) struct DataFile {
    pub wire: Wire<'static>,
    /// The canonical path, so that two names for one file compare equal.
    pub path: PathBuf,
}

/// Opens the file that holds an external tensor of `bytes` bytes. `model` is the path of the model's own file.
pub(super) fn open_data(tensor: &proto::Tensor, bytes: u64, model: Option<&Path>) -> Result<DataFile> {
    let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
    let number = |key: &str| {
        let text = entry(key).unwrap_or("0");
        text.parse::<u64>().map_err(|_| error!(Format, "the {key} of its external data, `{text}`, is not a byte count"))
    };
    let location = entry("location").filter(|location| !location.is_empty());
    let location = location.ok_or_else(|| error!(Format, "its data is external, and has no location"))?;
    let (offset, length) = (number("offset")?, number("length")?);
    ensure!(
        length == 0 || length == bytes,
        Format,
        "its shape takes {bytes} bytes, and its external data in `{location}` has the length {length}"
    );
    open_range(location, offset, bytes, model).map_err(|cause| cause.within(format_args!("external data `{location}`")))
}

fn open_range(location: &str, offset: u64, bytes: u64, model: Option<&Path>) -> Result<DataFile> {
    let escapes = || error!(Format, "it is outside the model's folder; put it beside the model");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(escapes());
    }
    let model = model
        .ok_or_else(|| error!(InvalidArgument, "a model in memory has no folder to find it in; use `Model::load`"))?;
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let path = folder.join(location);
    let real = path.canonicalize().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            error!(Io, "the file is missing: there is no {}; copy it with the model", path.display()).caused_by(cause)
        }
        _ => refused(cause),
    })?;
    // In a Hugging Face cache, the model and its data are both symbolic links into one folder of blobs.
    let (real_folder, real_model) = (folder.canonicalize().map_err(refused)?, model.canonicalize().map_err(refused)?);
    if !real.starts_with(real_folder) && !real_model.parent().is_some_and(|blobs| real.starts_with(blobs)) {
        return Err(escapes());
    }
    let mut wire = Wire::open(&real)?;
    if let Some(problem) = failed_download(&wire.head()?) {
        return Err(error!(Format, "{problem}"));
    }
    wire.seek(0)?;
    wire.require(offset.saturating_add(bytes))?;
    wire.seek(offset).map(|()| DataFile { wire, path: real })
}

fn refused(cause: io::Error) -> Error {
    file::refused("open it", cause)
}
