//! The index of a sharded safetensors model: JSON that says which file holds each tensor.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::format::{Format, without_byte_order_mark};
use super::json;
use super::reader::Reader;
use crate::{ErrorKind, Result};

/// Whether the path names an index, and not a file of tensors.
pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The shards that an index names, each with the names of its tensors.
pub(super) fn read_index(reader: &mut Reader) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    let subject = reader.subject;
    let too_large = |excess| subject.error(ErrorKind::Unsupported, format_args!("the index {excess}; split the model"));
    json::check_len(reader.len).map_err(too_large)?;
    let bytes = reader.read(0, reader.len, "the index")?;
    let text = without_byte_order_mark(&bytes);
    json::check_size(text).map_err(too_large)?;
    let index: Value = match serde_json::from_slice(text) {
        Ok(index) => index,
        Err(error) if text.trim_ascii_start().starts_with(b"{") => {
            return Err(subject.malformed(format_args!("the index is no valid JSON: {error}")));
        }
        Err(error) => return Err(reader.not_a("the index of a sharded model", Format::Json, error)),
    };
    let Some(weight_map) = index.get("weight_map").and_then(Value::as_object) else {
        return Err(subject
            .malformed("it has no `weight_map` object; name a .safetensors file or a model.safetensors.index.json"));
    };
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in weight_map {
        let Some(path) = shard.as_str().and_then(within_folder) else {
            return Err(subject.malformed(format_args!(
                "the shard of tensor `{name}` is {shard}, which is no file in the index's folder"
            )));
        };
        shards.entry(path).or_default().push(name.clone());
    }
    Ok(shards)
}

/// Normalises a shard's path, so that each shard is read once. Returns `None` if the path leaves the index's folder.
///
/// Symbolic links are not resolved, because model caches fill a folder with links to files elsewhere.
fn within_folder(name: &str) -> Option<PathBuf> {
    let parts = Path::new(name).components().filter(|&part| part != Component::CurDir);
    let path: PathBuf =
        parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect::<Option<_>>()?;
    path.file_name().is_some().then_some(path)
}
