//! The `__metadata__` entry of a safetensors header. It maps strings to strings, such as `{"format": "pt"}`, and other
//! libraries rely on it.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::Result;
use crate::error::error;

/// The one key of a header that is not a tensor.
pub(super) const KEY: &str = "__metadata__";

pub(super) type Metadata = BTreeMap<String, String>;

/// The format allows only strings as values. Some writers store other values, and those become their JSON text.
pub(super) fn decode(stored: Option<Value>) -> Result<Metadata> {
    let text = |value| if let Value::String(text) = value { text } else { value.to_string() };
    match stored {
        None | Some(Value::Null) => Ok(Metadata::new()),
        Some(Value::Object(entries)) => Ok(entries.into_iter().map(|(name, value)| (name, text(value))).collect()),
        Some(_) => {
            Err(error!(Format, "its `{KEY}` is no JSON object; replace it with `io::save_safetensors_with_metadata`"))
        }
    }
}

/// Puts `metadata` at the start of `header`, a JSON object. The safetensors crate would write it in a random order.
pub(super) fn insert(header: &mut String, metadata: &Metadata) {
    if !metadata.is_empty() {
        let separator = if header == "{}" { "" } else { "," };
        header.insert_str(1, &format!("\"{KEY}\":{}{separator}", serde_json::json!(metadata)));
    }
}
