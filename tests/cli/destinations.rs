//! Tests that no file which the command writes (`--html`, `--trace`, `--output-dir`) overwrites one of its inputs, or a
//! file of another kind.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use test_support::graphs::Graph;
use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};
use wgtensor::io::save_npy;
use wgtensor::{DType, Device, Tensor};

use crate::binary::{PROGRAM, Printed, RunCommand, assert_says};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        an_input_or_another_kind_of_file_is_refused_and_left_intact,
        an_earlier_report_an_earlier_output_and_an_empty_file_are_replaced,
    );
    #[cfg(unix)]
    tests!(suite; a_link_is_judged_by_what_it_leads_to_and_a_device_may_be_written);
}

/// A working folder with a model, a hard link to it, a baseline, inputs, and a file that only has an npy file's name.
fn folder() -> Outcome<TempDir> {
    let folder = tempfile::tempdir()?;
    let at = |name| folder.path().join(name);
    let graph = Graph::default().any_input("x", DType::F32).op("Add", &["x", "x"], "y").output("y", DType::F32);
    fs::write(at("m.onnx"), graph.model(17))?;
    fs::hard_link(at("m.onnx"), at("twin.html"))?;
    fs::write(at("old.json"), r#"{"results": []}"#)?;
    for name in ["data", "notes"] {
        fs::create_dir(at(name))?;
    }
    fs::write(at("notes/0.npy"), "not an array")?;
    for name in ["x.npy", "data/0.npy"] {
        save_npy(at(name), &Tensor::ones([2], DType::F32, &Device::cpu())?)?;
    }
    Ok(folder)
}

fn wgtensor(folder: &TempDir, arguments: &str) -> Outcome<Printed> {
    Machine::NO_DRIVER.capture(Command::new(PROGRAM).current_dir(folder).args(arguments.split(' ')))
}

/// Each file and folder below `folder`, with a file's bytes.
fn contents(folder: &Path) -> Outcome<BTreeMap<PathBuf, Vec<u8>>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            all.extend(contents(&path)?);
        }
        all.insert(path.clone(), if path.is_dir() { Vec::new() } else { fs::read(path)? });
    }
    Ok(all)
}

/// Asserts that the command exits with a usage error that contains `phrases`, and changes no file.
fn assert_refused(folder: &TempDir, arguments: &str, phrases: &[&str]) -> Outcome {
    let before = contents(folder.path())?;
    let printed = wgtensor(folder, arguments)?.exits_with(2)?;
    assert_says(&printed.stderr, phrases);
    assert_eq!(printed.stdout, "");
    assert!(contents(folder.path())? == before, "`{arguments}` changed a file");
    Ok(())
}

fn an_input_or_another_kind_of_file_is_refused_and_left_intact() -> Outcome {
    let cases: [(&str, &[&str]); 14] = [
        ("bench --html m.onnx", &["--html would overwrite m.onnx", "not an HTML page"]),
        ("bench --html twin.html", &["twin.html", "not an HTML page"]),
        ("bench --html data", &["a folder"]),
        ("bench m.onnx -i x.npy --html data/../m.onnx", &["this run also uses"]),
        ("bench m.onnx -i x.npy --html x.npy", &["--html would overwrite x.npy"]),
        ("bench --baseline old.json --html old.json", &["this run also uses"]),
        ("run m.onnx --trace m.onnx", &["--trace would overwrite m.onnx", "this run also uses"]),
        ("run m.onnx -i x.npy --trace x.npy", &["--trace would overwrite x.npy"]),
        ("run m.onnx -i x.npy --trace old.json", &["not a Chrome trace"]),
        ("run m.onnx -i x.npy -o new --trace ./new/0.npy", &["--trace", "this run also uses"]),
        ("run m.onnx -i data/0.npy -o ./data", &["--output-dir would overwrite", "this run also uses"]),
        ("run m.onnx -i x.npy -o notes", &["0.npy", "not an npy file"]),
        ("run m.onnx -i x.npy -o m.onnx", &["m.onnx is a file"]),
        ("run m.onnx -i x.npy -o x.npy", &["x.npy is a file"]),
    ];
    let folder = folder()?;
    cases.into_iter().try_for_each(|(arguments, phrases)| assert_refused(&folder, arguments, phrases))
}

fn an_earlier_report_an_earlier_output_and_an_empty_file_are_replaced() -> Outcome {
    let folder = folder()?;
    fs::write(folder.path().join("page"), "")?;
    for _ in 0..2 {
        wgtensor(&folder, "run m.onnx -i x.npy -o new --trace new/trace --repeat 1")?.exits_with(0)?;
        wgtensor(&folder, "bench m.onnx -i x.npy --budget 0.2 --html page")?.exits_with(0)?;
    }
    assert_says(&fs::read_to_string(folder.path().join("new/trace"))?, &["traceEvents"]);
    assert_says(&fs::read_to_string(folder.path().join("page"))?, &["<html", "m.onnx"]);
    Ok(())
}

#[cfg(unix)]
fn a_link_is_judged_by_what_it_leads_to_and_a_device_may_be_written() -> Outcome {
    let folder = folder()?;
    std::os::unix::fs::symlink("m.onnx", folder.path().join("link.json"))?;
    std::os::unix::fs::symlink("data", folder.path().join("out"))?;
    assert_refused(&folder, "run m.onnx -i x.npy --trace link.json", &["this run also uses"])?;
    assert_refused(&folder, "run m.onnx -i data/0.npy -o out", &["this run also uses"])?;
    assert_says(&wgtensor(&folder, "run m.onnx -i x.npy --trace /dev/stdout")?.exits_with(0)?.stdout, &["traceEvents"]);
    Ok(())
}
