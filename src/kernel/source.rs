//! WGSL text gathered from several files, which remembers where each line came from.

use super::Item;
use super::library::words;

/// The line that marks a function which, under IEEE 754 arithmetic, returns its first argument. Such a function exists
/// only for GPU drivers: to hide a value from fast math, or to repair an inexact result.
///
/// For example, `rounded_quotient(a / b, a, b)` returns the correctly rounded quotient, which a driver's `a / b` may
/// miss by a few ulp. Where division is correctly rounded, that is the first argument, and the call can be dropped.
const IDENTITY_MARK: &str = "// @identity";

/// The text of one shader.
#[derive(Clone)]
pub(crate) struct Source {
    /// The shader's name in messages.
    name: String,
    text: String,
    pieces: Vec<Piece>,
    /// The names of the functions that have [`IDENTITY_MARK`].
    identities: Vec<String>,
}

/// The origin of the text from byte `start` up to the next piece.
#[derive(Clone)]
struct Piece {
    start: usize,
    file: &'static str,
    first_line: usize,
}

impl Source {
    /// Starts a source with its `directives`, such as `enable f16;`, which WGSL requires before any item.
    pub fn new(name: &str, directives: &str) -> Self {
        Self { name: name.into(), text: directives.into(), pieces: Vec::new(), identities: Vec::new() }
    }

    /// A source that is one piece of text, as a user's kernel is. `name` names the shader. There is no file name, so
    /// [`Self::describe`] gives only line numbers.
    pub fn whole(name: &str, text: String) -> Self {
        Self { text, pieces: vec![Piece { start: 0, file: "", first_line: 1 }], ..Self::new(name, "") }
    }

    /// Appends an [`Item`]: one top-level declaration of the WGSL library, such as a function or a constant.
    pub fn push(&mut self, item: &Item) {
        if item.text.lines().any(|line| line == IDENTITY_MARK) {
            self.identities.push(item.name.into());
        }
        self.pieces.push(Piece { start: self.text.len(), file: item.file, first_line: item.line });
        self.text.push_str(item.text.trim_end());
        self.text.push_str("\n\n");
    }

    /// Adds the directives that the text needs if it names `f16` or a cooperative matrix.
    pub fn with_needed_directives(mut self) -> Self {
        let names = |is_it: fn(&str) -> bool| self.text.lines().flat_map(words).any(is_it);
        let mut directives = String::new();
        if names(|word| word == "f16") {
            directives += "enable f16;\n";
        }
        if names(|word| word.starts_with("coop_mat")) {
            // naga takes a branch on `subgroup_id` for divergent, though a whole subgroup goes the same way.
            directives += "enable wgpu_cooperative_matrix;\ndiagnostic(off, derivative_uniformity);\n";
        }
        self.text.insert_str(0, &directives);
        self.pieces.iter_mut().for_each(|piece| piece.start += directives.len());
        self
    }

    /// Whether a backend with IEEE 754's arithmetic may replace calls of this function by their first argument.
    pub fn is_identity(&self, function: &str) -> bool {
        self.identities.iter().any(|name| name == function)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// A copy with `range` overwritten by `replacement`, which is padded to the same length so that spans stay valid.
    #[cfg(test)]
    pub fn overwritten(&self, range: std::ops::Range<usize>, replacement: &str) -> Self {
        assert!(replacement.len() <= range.len());
        let mut text = self.text.clone();
        text.replace_range(range.clone(), &format!("{replacement:<0$}", range.len()));
        Self { name: self.name.clone(), text, pieces: self.pieces.clone(), identities: self.identities.clone() }
    }

    /// The file, number and text of the line where `span` starts. If the span is undefined or lies in the directives,
    /// this is only the shader's name.
    pub fn describe(&self, span: naga::Span) -> String {
        let start = span.to_range().map(|range| range.start);
        let piece = start.and_then(|start| self.pieces.iter().rfind(|piece| piece.start <= start));
        let (Some(start), Some(piece)) = (start, piece) else {
            return self.name.clone();
        };
        let lines_before = self.text[piece.start..start].matches('\n').count();
        let line = self.text[piece.start..].lines().nth(lines_before).unwrap_or_default();
        let separator = if piece.file.is_empty() { "line " } else { ":" };
        format!("{}{separator}{}: `{}`", piece.file, piece.first_line + lines_before, line.trim())
    }
}
