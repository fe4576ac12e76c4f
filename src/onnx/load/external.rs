//! Opens the files beside a model that hold its external data.

use std::io;
use std::path::{Component, Path, PathBuf};

use super::proto;
use super::wire::NEXT_PART;
use crate::Result;
use crate::error::{ensure, error};
use crate::io::file::refused;
use crate::io::format::Format;
use crate::io::reader::Reader;

/// Opens the file that holds an external tensor of `bytes` bytes, at the tensor's first byte. `model` is the path of
/// the model's own file. It also returns the data file's canonical path, so that two names for one file compare equal.
pub(super) fn open_data(
    tensor: &proto::Tensor,
    bytes: u64,
    model: Option<&Path>,
) -> Result<(Reader<'static>, PathBuf)> {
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

fn open_range(location: &str, offset: u64, bytes: u64, model: Option<&Path>) -> Result<(Reader<'static>, PathBuf)> {
    let escapes = || error!(Format, "it is outside the model's folder; put it beside the model");
    if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(escapes());
    }
    let model = model
        .ok_or_else(|| error!(InvalidArgument, "a model in memory has no folder to find it in; use `Model::load`"))?;
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let path = folder.join(location);
    let unopened = refused("open it");
    let real = path.canonicalize().map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            error!(Io, "the file is missing: there is no {}; copy it with the model", path.display()).caused_by(cause)
        }
        _ => unopened(cause),
    })?;
    // In a Hugging Face cache, the model and its data are both symbolic links into one folder of blobs.
    let (real_folder, real_model) = (folder.canonicalize().map_err(unopened)?, model.canonicalize().map_err(unopened)?);
    if !real.starts_with(real_folder) && !real_model.parent().is_some_and(|blobs| real.starts_with(blobs)) {
        return Err(escapes());
    }
    let mut reader = Reader::open(&real)?;
    // A failed download leaves one of these two. Other formats are not looked for, since raw weights may start with any
    // bytes.
    if let Some(format @ (Format::GitLfsPointer | Format::WebPage)) = reader.format()? {
        return Err(error!(Format, "{}", format.advice()));
    }
    reader.require(offset.saturating_add(bytes), NEXT_PART)?;
    reader.seek(offset).map(|()| (reader, real))
}
