//! The index of a sharded safetensors model: JSON that says which file holds each tensor.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::format::{Format, without_byte_order_mark};
use super::json;
use super::reader::Reader;
use crate::Result;
use crate::error::error;

/// Whether the path names an index, and not a file of tensors.
pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The shards that an index names, each with the names of its tensors.
pub(super) fn read_index(path: &Path) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    let mut reader = Reader::open(path)?;
    let too_large = |excess| error!(Unsupported, "the index {excess}; split the model");
    json::check_len(reader.len).map_err(too_large)?;
    let bytes = reader.read(reader.len, "the index")?;
    let text = without_byte_order_mark(&bytes);
    json::check_size(text).map_err(too_large)?;
    let index: Value = serde_json::from_slice(text).map_err(|error| match text.trim_ascii_start() {
        [b'{', ..] => error!(Format, "the index is no valid JSON: {error}"),
        _ => reader.not_a("the index of a sharded model", Format::Json, &error.to_string()),
    })?;
    let weight_map = index.get("weight_map").and_then(Value::as_object).ok_or_else(|| {
        error!(Format, "it has no `weight_map` object; name a .safetensors file or a model.safetensors.index.json")
    })?;
    let mut shards = BTreeMap::<_, Vec<_>>::new();
    for (name, shard) in weight_map {
        let outside =
            || error!(Format, "the shard of tensor `{name}` is {shard}, which is no file in the index's folder");
        let path = shard.as_str().and_then(within_folder).ok_or_else(outside)?;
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
