//! Checks that no Rust file is compiled as a part of another crate or module than the one that it belongs to.

use super::tree::{files, read, root};

/// Whether the line has a `path` attribute, also inside `cfg_attr`, or calls `include!`.
fn includes_a_file(line: &str) -> bool {
    let code: String = line.split_whitespace().collect();
    let has_path_attribute = code.starts_with("#[") && (code.contains("[path=") || code.contains(",path="));
    has_path_attribute || code.split(['=', '{', '(']).any(|start| start == "include!")
}

#[test]
fn shared_code_is_a_module_or_a_package() {
    let sources = files(root(), "rs");
    assert!(sources.contains(&root().join("tests/support/src/lib.rs")));
    for file in sources {
        assert!(!file.is_symlink(), "{} is a link", file.display());
        assert_eq!(read(&file).lines().find(|line| includes_a_file(line)), None, "in {}", file.display());
    }
}

#[test]
fn an_include_is_found_however_it_is_written() {
    let (path, include) = ("path = \"a.rs\"", concat!("include", "!(\"a.rs\");"));
    let lines = [format!("  #[{path}]"), format!("#[cfg_attr(unix, {path})]"), format!("mod a {{ {include} }}")];
    assert!(lines.iter().all(|line| includes_a_file(line)) && includes_a_file(include));
    assert!(!includes_a_file("let path = include_str!(\"a.rs\");"));
}
