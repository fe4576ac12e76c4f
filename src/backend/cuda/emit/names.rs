//! Makes unique C identifiers from WGSL's.
//!
//! Each identifier starts with a letter and ends in one underscore. No keyword, macro, CUDA built-in or name of the
//! translator's own does both, so no list of reserved words is needed.

use rustc_hash::FxHashSet;

#[derive(Clone, Default)]
pub(super) struct Names {
    taken: FxHashSet<String>,
}

impl Names {
    /// An identifier that resembles `wanted`, and that this scope has not given out.
    pub fn claim(&mut self, wanted: Option<&str>) -> String {
        let words: Vec<&str> = wanted
            .unwrap_or_default()
            .split(|letter: char| !letter.is_ascii_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        let mut stem = words.join("_");
        if !stem.starts_with(|letter: char| letter.is_ascii_alphabetic()) {
            stem.insert(0, 'v');
        }
        let mut name = format!("{stem}_");
        let mut copy = 1;
        while !self.taken.insert(name.clone()) {
            copy += 1;
            name = format!("{stem}{copy}_");
        }
        name
    }
}
