//! Tests the limits on the size of a file's header: a header at a limit loads, and one past it is refused in little
//! memory.

use std::collections::BTreeMap;
use std::fs;

use test_support::{Outcome, Suite, tests};
use wgtensor::io::{load_npy, load_safetensors, save_safetensors};
use wgtensor::{DType, Device, ErrorKind, Tensor};

use crate::safetensors::with_header;
use crate::samples::assert_error;

pub fn register(suite: &mut Suite) {
    tests!(suite;
        an_npy_header_may_be_as_long_as_numpy_allows,
        only_json_outside_strings_counts_as_values,
        the_most_tensors_that_save_also_load,
    );
    #[cfg(target_os = "linux")]
    tests!(suite; a_header_past_a_limit_is_refused_in_little_memory);
}

/// The magic string, version and length field of a version 2 npy file whose header has `len` bytes.
fn npy_prefix(len: u32) -> Vec<u8> {
    [b"\x93NUMPY\x02\x00", &len.to_le_bytes()[..]].concat()
}

fn an_npy_header_may_be_as_long_as_numpy_allows() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("x.npy");
    let write = |len: usize| {
        let text = format!("{:len$}\x07", "{'descr': '|u1', 'fortran_order': False, 'shape': ()}");
        fs::write(&path, [npy_prefix(len as u32), text.into()].concat())
    };
    write(10_000)?;
    assert_eq!(load_npy(&path, &Device::cpu())?.to_scalar::<u8>()?, 7);
    write(10_001)?;
    assert_error(load_npy(&path, &Device::cpu()), ErrorKind::Unsupported, ("load_npy", &path), &["10001", "10000"]);
    Ok(())
}

fn only_json_outside_strings_counts_as_values() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("x.safetensors");
    let header = format!(r#"{{"__metadata__": {{"config": "\\\"{}"}}}}"#, "{".repeat(300_000));
    fs::write(&path, with_header(&header, &[]))?;
    assert!(load_safetensors(&path, &Device::cpu())?.is_empty());
    Ok(())
}

fn the_most_tensors_that_save_also_load() -> Outcome {
    let (folder, device) = (tempfile::tempdir()?, Device::cpu());
    let (path, tensor) = (folder.path().join("x.safetensors"), Tensor::ones([1; 8], DType::U8, &device)?.eval()?);
    let mut tensors: BTreeMap<_, _> = (0..250_000).map(|number| (number.to_string(), tensor.clone())).collect();
    let subject = ("save_safetensors", &*path);
    assert_error(save_safetensors(&path, &tensors), ErrorKind::InvalidArgument, subject, &["250000", "several files"]);
    tensors.pop_last();
    save_safetensors(&path, &tensors)?;
    assert_eq!(load_safetensors(&path, &device)?.len(), 249_999);
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_header_past_a_limit_is_refused_in_little_memory() -> Outcome {
    use test_support::footprint;

    let load = |path: &std::path::Path| match path.ends_with("x.npy") {
        true => load_npy(path, &Device::cpu()).map(drop),
        false => load_safetensors(path, &Device::cpu()).map(drop),
    };
    if let Some(outcome) = footprint::serve(load) {
        return outcome;
    }
    let list = |item: &str, count| format!(r#"{{"w": [{}0]}}"#, item.repeat(count));
    let (objects, numbers) = (list(r#"{"":0},"#, 1_000_000), list("0,", 4_000_000));
    let high = format!(r#"{{"w": {{"dtype": "U8", "data_offsets": [0, 0], "shape": [{}0]}}}}"#, "1,".repeat(9999));
    let deep = format!(r#"{{"w": {}}}"#, "[".repeat(1_000_000));
    // Each case has a file name, contents, a length and the phrases of its error. The file is extended to that length
    // as a sparse file, which takes no room on the disk.
    let cases: [(&str, Vec<u8>, u64, &[&str]); 9] = [
        ("x.npy", npy_prefix(1 << 30), 2 << 30, &["Unsupported", "the most is 10000"]),
        ("x.safetensors", 100_000_001_u64.to_le_bytes().into(), 1 << 30, &["Format", "over 100000000"]),
        ("x.safetensors", with_header(&objects, &[]), 0, &["Unsupported", "250000 JSON objects"]),
        ("x.safetensors", with_header(&numbers, &[]), 0, &["Unsupported", "4000000 values"]),
        ("x.safetensors", with_header(&high, &[]), 0, &["Shape", "`w` has rank 10000"]),
        ("x.safetensors", with_header(&deep, &[]), 0, &["Format", "recursion limit"]),
        ("x.json", b"{".into(), 1 << 30, &["Unsupported", "the most is 100000000"]),
        ("x.json", objects.into(), 0, &["Unsupported", "250000 JSON objects"]),
        ("x.json", deep.into(), 0, &["Format", "recursion limit"]),
    ];
    let folder = tempfile::tempdir()?;
    for (name, contents, len, words) in cases {
        let path = folder.path().join(name);
        fs::write(&path, &contents)?;
        fs::File::options().write(true).open(&path)?.set_len(len.max(contents.len() as u64))?;
        footprint::of(Suite::name_of(&a_header_past_a_limit_is_refused_in_little_memory), &path)?
            .assert_refused(words, 16);
    }
    Ok(())
}
