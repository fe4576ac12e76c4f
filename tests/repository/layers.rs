//! Holds the sources to the layers in `docs/architecture.md`.

use super::tree::{Module, library};

/// From the top. A module may name those of its own row, and of the rows below.
const LAYERS: [&[&str]; 8] = [
    &["check", "onnx", "testing", "tune"],
    &["io"],
    &["tensor"],
    &["device"],
    &["backend"],
    &["op"],
    &["kernel"],
    &["cache", "disk", "dtype", "error", "layout", "scalar", "sync"],
];

fn is_letter(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter| !is_letter(letter)).filter(|word| !word.is_empty())
}

/// What follows each `prefix` that starts a path.
fn after<'a>(code: &'a str, prefix: &'a str) -> impl Iterator<Item = &'a str> {
    let starts_a_path = |at: &usize| !code[..*at].ends_with(|last| is_letter(last) || last == ':');
    code.match_indices(prefix).map(|(at, _)| at).filter(starts_a_path).map(|at| &code[at + prefix.len()..])
}

/// The first name of a path, or of each path in a group.
fn first_names(rest: &str) -> Vec<&str> {
    let Some(group) = rest.strip_prefix('{') else {
        return words(rest).take(1).collect();
    };
    let (mut names, mut depth) = (Vec::from_iter(words(group).take(1)), 0);
    for (at, letter) in group.char_indices() {
        match letter {
            '{' => depth += 1,
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            ',' if depth == 0 && !group[at + 1..].trim_start().starts_with('}') => {
                names.extend(words(&group[at..]).take(1))
            }
            _ => {}
        }
    }
    names
}

/// The row of one of the root's modules, or of the one from which the root re-exports `name`.
fn layer(name: &str, root: &Module) -> Option<usize> {
    let mut exports = root.code.split("pub use ").skip(1).filter_map(|rest| rest.split(';').next()?.split_once("::"));
    let module = exports.find(|(_, names)| words(names).any(|word| word == name)).map_or(name, |(module, _)| module);
    LAYERS.iter().position(|row| row.contains(&module))
}

/// The names from higher layers that a module uses, by `crate::` or by enough of `super::`.
fn upward(module: &Module, root: &Module) -> Vec<String> {
    let top = module.path.split("::").next().unwrap();
    let own = layer(top, root).unwrap_or_else(|| panic!("give `{top}` a row in LAYERS"));
    let climb = "super::".repeat(module.path.split("::").count());
    let names = after(&module.code, "crate::").chain(after(&module.code, &climb)).flat_map(first_names);
    names.filter(|name| layer(name, root).is_some_and(|layer| layer < own)).map(String::from).collect()
}

#[test]
fn imports_go_down_the_layers() {
    let modules = library();
    for row in LAYERS.concat() {
        assert!(modules.iter().any(|module| module.path == row), "`{row}` was not read");
    }
    for module in &modules[1..] {
        assert_eq!(upward(module, &modules[0]), [""; 0], "{} looks up", module.path);
    }
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let code = "use crate::{Result, Tensor, layout::{Shape, Device}};\nuse super::super::device::Buffer;\n\
                use super::Kernel;\nfn f(_: crate::kernel::Shader, _: crate::Api) {}";
    let module = Module { path: "op::plan".into(), code: code.into() };
    assert_eq!(upward(&module, &library()[0]), ["Tensor", "Api", "device"]);
}

#[test]
fn drivers_and_unsafe_code_stay_in_the_backends() {
    for Module { path, code } in &library()[1..] {
        let is_in = |folder: &str| path == folder || path.starts_with(&format!("{folder}::"));
        let is_unsafe = words(code).any(|word| ["unsafe", "unsafe_code"].contains(&word));
        assert!(!is_unsafe || is_in("backend"), "{path} has unsafe code");
        assert!(after(code, "cudarc::").next().is_none() || is_in("backend::cuda"), "{path} names cudarc");
        // Elsewhere, only the signature of a method that passes on the app's own device.
        let lines: Vec<&str> = code.lines().map(str::trim).collect();
        let is_interop = |pair: &&[&str]| pair[0] == r#"#[cfg(feature = "wgpu-31")]"#;
        let named = lines.windows(2).filter(|pair| !is_interop(pair)).find(|pair| after(pair[1], "wgpu::").count() > 0);
        assert!(named.is_none() || is_in("backend::wgpu") || path.ends_with("::interop"), "{path}: {named:?}");
    }
}

#[test]
fn tensors_and_models_do_not_ask_which_backend_they_are_on() {
    for Module { path, code } in &library() {
        if ["tensor", "onnx"].contains(&path.split("::").next().unwrap()) {
            assert_eq!(backend_questions(code), [""; 0], "{path} must ask its device what it prefers instead");
        }
    }
    let code = "use crate::Api::Cpu; (backend as &dyn Any).downcast_ref::<crate::backend::cpu::Cpu>()";
    assert_eq!(backend_questions(code), ["Api", "downcast_ref", "backend::"]);
}

/// The words in `code` by which it could tell one backend from another.
fn backend_questions(code: &str) -> Vec<&str> {
    let telling = words(code).filter(|word| *word == "Api" || word.starts_with("downcast"));
    telling
        .chain(after(code, "crate::").filter_map(|rest| rest.strip_prefix("backend::").map(|_| "backend::")))
        .collect()
}

#[test]
fn the_lower_layers_are_the_same_with_and_without_onnx() {
    let is_lower =
        |module: &&Module| ["tensor", "device", "backend", "op"].contains(&module.path.split("::").next().unwrap());
    let modules = library();
    let lines = modules.iter().filter(is_lower).flat_map(|module| module.code.lines());
    let conditional = Vec::from_iter(lines.filter(|line| line.contains(r#"feature = "onnx""#)).map(str::trim));
    // The one exception is the list of features that a diagnosis prints.
    assert_eq!(conditional, [r#"("onnx", cfg!(feature = "onnx")),"#]);
}
