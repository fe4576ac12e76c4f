//! The repository's own files, for the tests that read them.

use std::fs;
use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_else(|fault| panic!("{}: {fault}", file.display())).replace('\r', "")
}

/// The files with this extension in `folder` and below it, except in hidden folders and build outputs.
pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        let is_made = name == "target" || ["CACHEDIR.TAG", "pyvenv.cfg"].iter().any(|mark| path.join(mark).exists());
        if entry.file_type().unwrap().is_dir() && !name.starts_with('.') && !is_made {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|ending| ending == extension) {
            found.push(path);
        }
    }
    found
}

/// One file of the library as users build it.
pub struct Module {
    /// As in `backend::cpu::threads`; empty for the crate's root.
    pub path: String,
    /// Its lines, without comments or its own tests.
    pub code: String,
}

/// The root, and each module that a `mod` line reaches without `cfg(test)`.
pub fn library() -> Vec<Module> {
    let mut modules = Vec::new();
    let mut unread = vec![(String::new(), root().join("src/lib.rs"))];
    while let Some((path, file)) = unread.pop() {
        let text = read(&file);
        let mut lines = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        let (mut code, mut is_for_tests) = (String::new(), false);
        while let Some(line) = lines.next() {
            let line = line.split(" // ").next().unwrap_or_default().trim_end();
            let declared = line.split_once("mod ").filter(|(before, _)| before.is_empty() || before.starts_with("pub"));
            match declared.map(|(_, rest)| rest.strip_suffix(';')) {
                Some(None) if is_for_tests => drop(lines.find(|line| *line == "}")),
                Some(Some(name)) if !is_for_tests => {
                    let inner = format!("{path}::{name}").trim_start_matches(':').to_owned();
                    let folder = root().join("src").join(inner.replace("::", "/"));
                    let file = Some(folder.join("mod.rs")).filter(|file| file.exists());
                    unread.push((inner, file.unwrap_or_else(|| folder.with_extension("rs"))));
                }
                _ => code.extend([line, "\n"]),
            }
            let says_so = line.starts_with("#[cfg(test)") || line.starts_with("#[cfg(all(test");
            is_for_tests = says_so || is_for_tests && line.starts_with('#');
        }
        modules.push(Module { path, code });
    }
    modules
}
