//! Tests the `__metadata__` of safetensors files: it is read, written, and preserved when `save_safetensors` overwrites
//! a file.

use std::collections::BTreeMap;
use std::fs;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::io::{load_safetensors, load_safetensors_metadata, save_safetensors, save_safetensors_with_metadata};
use wgtensor::{Device, ErrorKind};

use crate::safetensors::with_header;
use crate::samples::assert_error;

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; saving_over_a_file_keeps_its_metadata);
    tests!(suite;
        metadata_is_replaced_or_dropped_when_asked_and_the_reference_reader_reads_it,
        metadata_that_breaks_the_format_is_not_lost,
        an_index_gives_the_metadata_of_its_shards_and_is_not_saved_over,
    );
}

/// A file with one tensor, and this JSON as its metadata.
fn file_with(metadata: &str) -> Vec<u8> {
    let tensor = r#""w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}"#;
    with_header(&format!(r#"{{"__metadata__": {metadata}, {tensor}}}"#), &[4, 5])
}

fn map(entries: &[(&str, &str)]) -> BTreeMap<String, String> {
    entries.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn saving_over_a_file_keeps_its_metadata(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let (path, copy) = (folder.path().join("old"), folder.path().join("new"));
    fs::write(&path, file_with(r#"{"format": "pt", "note": "\"重み\""}"#))?;
    let tensors = load_safetensors(&path, &device)?;
    save_safetensors(&path, &tensors)?;
    assert_eq!(load_safetensors_metadata(&path)?, map(&[("format", "pt"), ("note", "\"重み\"")]));
    assert_eq!(load_safetensors(&path, &device)?["w"].to_vec::<u8>()?, [4, 5]);
    save_safetensors(&copy, &tensors)?;
    assert!(load_safetensors_metadata(&copy)?.is_empty());
    Ok(())
}

fn metadata_is_replaced_or_dropped_when_asked_and_the_reference_reader_reads_it() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("file");
    fs::write(&path, file_with(r#"{"old": "1"}"#))?;
    for tensors in [load_safetensors(&path, &Device::cpu())?, BTreeMap::new()] {
        for metadata in [map(&[("b", "\n"), ("", "{}")]), map(&[])] {
            save_safetensors_with_metadata(&path, &tensors, &metadata)?;
            let (_, header) = ::safetensors::SafeTensors::read_metadata(&fs::read(&path)?)?;
            let theirs = header.metadata().clone().map(BTreeMap::from_iter);
            assert_eq!(theirs, (!metadata.is_empty()).then(|| metadata.clone()));
            assert_eq!((header.tensors().len(), load_safetensors_metadata(&path)?), (tensors.len(), metadata));
        }
    }
    Ok(())
}

fn metadata_that_breaks_the_format_is_not_lost() -> Outcome {
    let (folder, tensors) = (tempfile::tempdir()?, BTreeMap::new());
    let path = folder.path().join("file");
    for (stored, expected) in
        [(r#"{"step": 7, "tags": ["a"]}"#, map(&[("step", "7"), ("tags", r#"["a"]"#)])), ("null", map(&[]))]
    {
        // The file also lacks its last byte, which must not cost it its metadata.
        fs::write(&path, file_with(stored).split_last().unwrap().1)?;
        save_safetensors(&path, &tensors)?;
        assert_eq!(load_safetensors_metadata(&path)?, expected);
    }
    fs::write(&path, file_with("[1]"))?;
    let subject = ("save_safetensors", &*path);
    assert_error(save_safetensors(&path, &tensors), ErrorKind::Format, subject, &["save_safetensors_with_metadata"]);
    assert_eq!(fs::read(&path)?, file_with("[1]"));
    Ok(())
}

fn an_index_gives_the_metadata_of_its_shards_and_is_not_saved_over() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [index, one, two] = ["index.json", "one", "two"].map(|name| folder.path().join(name));
    fs::write(&index, r#"{"weight_map": {"v": "one", "w": "two"}}"#)?;
    fs::write(one, file_with(r#"{"format": "pt"}"#))?;
    fs::write(&two, file_with(r#"{"format": "pt", "step": "7"}"#))?;
    let refusal = save_safetensors(&index, &BTreeMap::new());
    assert_error(refusal, ErrorKind::InvalidArgument, ("save_safetensors", &index), &["index"]);
    assert_eq!(load_safetensors_metadata(&index)?, map(&[("format", "pt"), ("step", "7")]));
    fs::write(&two, file_with(r#"{"format": "tf"}"#))?;
    let subject = ("load_safetensors_metadata", &*index);
    assert_error(load_safetensors_metadata(&index), ErrorKind::Format, subject, &["disagree", "`format`"]);
    Ok(())
}
