//! Links shaders. WGSL has no imports, so a shader is made of its entry point and every item that it reaches by name.
//!
//! Leaving the rest out keeps compiles short, and lets one file hold entry points with different preludes.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Source;
use super::unroll::{number, unrolled};

/// A top-level `fn`, `const`, `alias`, `struct` or `var`, with the comments and attributes above it.
pub(crate) struct Item<'a> {
    pub name: &'a str,
    pub text: &'a str,
    pub file: &'static str,
    pub line: usize,
}

impl<'a> Item<'a> {
    /// The line that declares the item.
    pub fn declaration(&self) -> &'a str {
        self.text.lines().find(|line| declared_name(line).is_some()).unwrap_or_default()
    }
}

/// The items of some files, by name.
#[derive(Default)]
pub(crate) struct Library<'a> {
    items: FxHashMap<&'a str, Item<'a>>,
}

impl<'a> Library<'a> {
    /// Adds the items of a file. Each must start at column 0, and have its body indented.
    pub fn with(mut self, file: &'static str, text: &'a str) -> Self {
        let mut starts: Vec<(&str, usize, usize)> = Vec::new();
        let mut heading = None;
        let mut offset = 0;
        for (index, line) in text.split_inclusive('\n').enumerate() {
            if let Some(name) = declared_name(line) {
                let (start, first_line) = heading.take().unwrap_or((offset, index + 1));
                starts.push((name, start, first_line));
            } else if line.starts_with("//") || line.starts_with('@') {
                heading.get_or_insert((offset, index + 1));
            } else {
                heading = None;
            }
            offset += line.len();
        }
        for (index, &(name, start, line)) in starts.iter().enumerate() {
            let end = starts.get(index + 1).map_or(text.len(), |next| next.1);
            let earlier = self.items.insert(name, Item { name, text: &text[start..end], file, line });
            debug_assert!(earlier.is_none(), "{file} defines {name} again");
        }
        self
    }

    pub fn get(&self, name: &str) -> Option<&Item<'a>> {
        self.items.get(name)
    }

    pub fn items(&self) -> impl Iterator<Item = &Item<'a>> {
        self.items.values()
    }

    /// Appends to `source` the `roots` and every item that they reach by name. If several libraries define a name, the
    /// first one wins.
    pub fn link(libraries: &[&Library<'a>], roots: impl IntoIterator<Item = &'a str>, source: &mut Source) {
        let mut wanted: std::collections::VecDeque<&str> = roots.into_iter().collect();
        let mut seen: FxHashSet<&str> = wanted.iter().copied().collect();
        let find = |name: &str| libraries.iter().find_map(|library| library.get(name));
        let constant = |name: &str| number(find(name)?.declaration().split_once(" = ")?.1.strip_suffix(';')?);
        while let Some(name) = wanted.pop_front() {
            if let Some(item) = find(name) {
                source.push(&Item { text: &unrolled(item.text, &constant), ..*item });
                wanted.extend(item.text.lines().flat_map(words).filter(|word| seen.insert(word)));
            }
        }
    }
}

/// The identifiers, keywords and numbers of a line, up to its comment.
pub(super) fn words(line: &str) -> impl Iterator<Item = &str> {
    let code = line.split_once("//").map_or(line, |(code, _)| code);
    code.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// The name that the line declares, if it starts a top-level item.
fn declared_name(line: &str) -> Option<&str> {
    if !line.starts_with(|letter: char| letter.is_ascii_lowercase() || letter == '@') {
        return None;
    }
    let mut rest = words(line).skip_while(|word| !matches!(*word, "fn" | "const" | "alias" | "struct" | "var"));
    match rest.next()? {
        "var" => words(line.split_once(':')?.0).last(),
        _ => rest.next(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "// The file.\n\nconst UNUSED = 1;\nvar<workgroup> tile: array<f32, 4>;\n\n\
        // Not UNUSED.\n@compute @workgroup_size(4)\nfn main() {\n    tile[0] = half(1.0);\n}\n";

    #[test]
    fn a_shader_is_what_its_entry_point_reaches() {
        let file = Library::default().with("main.wgsl", FILE);
        let shared =
            Library::default().with("shared.wgsl", "fn half(x: f32) -> f32 { return x / 2.0; }\nfn other() {}");
        let mut source = Source::new("main", "");
        Library::link(&[&file, &shared], ["main"], &mut source);
        let module = naga::front::wgsl::parse_str(source.text()).unwrap();
        assert_eq!((module.functions.len(), module.constants.len(), module.entry_points.len()), (1, 0, 1));

        let call = source.text().find("half(1.0)").unwrap();
        assert_eq!(source.describe((call..call + 4).into()), "main.wgsl:9: `tile[0] = half(1.0);`");
    }
}
