//! Writes generated sources into the folder that `WGTENSOR_DUMP` names, if any.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

/// Writes `text` to a file named after `name` and the text's hash, so that variants do not overwrite each other.
pub(crate) fn dump(name: &str, extension: &str, text: &(impl AsRef<[u8]> + ?Sized)) {
    let Some(folder) = std::env::var_os("WGTENSOR_DUMP").filter(|folder| !folder.is_empty()) else {
        return;
    };
    let mut hasher = DefaultHasher::new();
    text.as_ref().hash(&mut hasher);
    let path = Path::new(&folder).join(format!("{name}-{:016x}.{extension}", hasher.finish()));
    if let Err(cause) = std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(&path, text)) {
        log::warn!("WGTENSOR_DUMP: cannot write {}: {cause}", path.display());
    }
}
