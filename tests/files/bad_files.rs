//! Tests that a truncated, damaged or hostile file, or a file of another format, gives an error that names the cause,
//! and never a panic.

use std::error::Error as _;
use std::path::Path;
use std::{fs, io};

use serde_json::json;
use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::ErrorKind::{self, Format, Io, Unsupported};
use wgtensor::io::{load_npy, load_safetensors};
use wgtensor::{Device, Result};

use crate::safetensors::with_header;
use crate::samples::{assert_error, fixture};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        a_missing_file_and_a_folder_are_io_errors,
        a_file_cut_at_any_byte_is_reported_as_truncated,
        a_truncated_file_gives_its_size_and_the_size_it_needs,
        a_file_of_another_kind_is_named_for_what_it_is,
        a_damaged_safetensors_header_names_the_tensor_at_fault,
        an_unsupported_dtype_names_its_tensor,
        a_damaged_npy_header_shows_the_text_at_fault,
        a_shape_that_no_tensor_can_have_is_an_error,
        no_single_damaged_byte_causes_a_panic,
        a_shard_may_not_lie_outside_the_folder_of_its_index,
        a_damaged_index_says_what_is_wrong,
    );
    tests_on!(suite, Target::ALL; a_tensor_too_large_for_the_device_is_named);
}

/// A file format: the function that loads it, that function's name in errors, and a valid fixture.
#[derive(Clone, Copy)]
struct FileFormat {
    op: &'static str,
    load: fn(&Path) -> Result<()>,
    fixture: &'static str,
}

const SAFETENSORS: FileFormat = FileFormat {
    op: "load_safetensors",
    load: |path| load_safetensors(path, &Device::cpu()).map(drop),
    fixture: "every_dtype.safetensors",
};
const INDEX: FileFormat = FileFormat { fixture: "sharded.safetensors.index.json", ..SAFETENSORS };
const NPY: FileFormat =
    FileFormat { op: "load_npy", load: |path| load_npy(path, &Device::cpu()).map(drop), fixture: "float32.npy" };

impl FileFormat {
    fn valid_bytes(self) -> io::Result<Vec<u8>> {
        fs::read(fixture(self.fixture))
    }

    /// Asserts that a file with these `contents` fails to load, with an error of this `kind` that contains `mentions`.
    #[track_caller]
    fn refuses(self, contents: impl AsRef<[u8]>, kind: ErrorKind, mentions: &[&str]) -> Outcome {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join(self.fixture);
        fs::write(&path, contents)?;
        assert_error((self.load)(&path), kind, (self.op, &path), mentions);
        Ok(())
    }
}

/// An npy file of version 1 whose header has this dtype and shape, followed by four bytes of data.
fn npy_with(descr: &str, shape: &str) -> Vec<u8> {
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}");
    let length = (text.len() as u16).to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], text.as_bytes(), &[0; 4]].concat()
}

fn a_missing_file_and_a_folder_are_io_errors() -> Outcome {
    let folder = tempfile::tempdir()?;
    let (folder, missing) = (folder.path(), folder.path().join("missing"));
    for FileFormat { op, load, .. } in [SAFETENSORS, NPY] {
        assert_error(load(folder), Io, (op, folder), &["folder"]);
        assert_error(load(&missing), Io, (op, &missing), &["cannot open"]);
        let error = load(&missing).unwrap_err();
        let cause = error.source().and_then(|cause| cause.downcast_ref());
        assert_eq!(cause.map(io::Error::kind), Some(io::ErrorKind::NotFound));
    }
    Ok(())
}

fn a_file_cut_at_any_byte_is_reported_as_truncated() -> Outcome {
    for format in [SAFETENSORS, NPY] {
        let bytes = format.valid_bytes()?;
        for size in 0..bytes.len() {
            let mentions = ["truncated", &format!("has {size} bytes")];
            format.refuses(&bytes[..size], Format, &mentions)?;
        }
    }
    Ok(())
}

fn a_truncated_file_gives_its_size_and_the_size_it_needs() -> Outcome {
    for format in [SAFETENSORS, NPY] {
        let bytes = format.valid_bytes()?;
        let needs = format!("needs {}", bytes.len());
        format.refuses(&bytes[..bytes.len() - 5], Format, &[&needs])?;
    }
    // These headers claim sizes that would exhaust memory if the loader allocated before it checked the file's length.
    let header = r#"{"w": {"dtype": "U8", "shape": [1000000000000000], "data_offsets": [0, 1000000000000000]}}"#;
    SAFETENSORS.refuses(with_header(header, &[]), Format, &["truncated"])?;
    SAFETENSORS.refuses(u64::MAX.to_le_bytes(), Format, &[&u64::MAX.to_string()])?;
    let huge = npy_with("<f4", "(1000000000, 1000000)");
    NPY.refuses(huge, Format, &["truncated", "[1000000000, 1000000]"])?;
    NPY.refuses(b"\x93NUMPY\x02\x00\xff\xff\xff\xff", Format, &["truncated"])
}

fn a_file_of_another_kind_is_named_for_what_it_is() -> Outcome {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n";
    for format in [SAFETENSORS, INDEX, NPY] {
        format.refuses(pointer, Format, &["Git LFS pointer", "git lfs pull"])?;
        format.refuses("\n<!DOCTYPE html><title>404</title>", Format, &["HTML"])?;
        format.refuses("<html><body>Sign in</body></html>", Format, &["HTML"])?;
        format.refuses(b"PK\x03\x04\x00\x00\x08\x08", Format, &["zip archive"])?;
        format.refuses(b"\x1f\x8b\x08\x08\x01\x02\x03\x04", Format, &["gzip", "gunzip"])?;
        format.refuses(b"\xff\xfe{\0\r\0\n\0", Format, &["UTF-16", "as UTF-8"])?;
    }
    SAFETENSORS.refuses(NPY.valid_bytes()?, Format, &["load_npy"])?;
    SAFETENSORS.refuses(INDEX.valid_bytes()?, Format, &["ends in .json"])?;
    NPY.refuses(SAFETENSORS.valid_bytes()?, Format, &["it is a safetensors file"])?;
    NPY.refuses("1.0,2.0,3.0", Format, &["not an npy file", "1.0,2.0,"])
}

fn a_damaged_safetensors_header_names_the_tensor_at_fault() -> Outcome {
    let floats = |shape, offsets| json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
    let one = |shape, offsets| json!({"w": floats(shape, offsets)});
    let two = |offsets| json!({"v": floats(json!([1]), [0, 4]), "w": floats(json!([1]), offsets)});
    for (header, mentions) in [
        (one(json!([3]), [0, 8]), &["`w`", "[3]", "0..8"][..]),
        (one(json!([2]), [8, 0]), &["`w`", "8..0"]),
        (one(json!([1_u64 << 62]), [0, 0]), &["`w`", "0..0"]),
        (one(json!([-2]), [0, 8]), &["`w`", "-2"]),
        (one(json!([1]), [4, 8]), &["`w`", "gap"]),
        (one(json!([1]), [0, 4]), &["tensors end at byte"]),
        (two([2, 6]), &["`w`", "overlap"]),
        (json!({"w": {"dtype": "F32"}}), &["`w`", "shape"]),
        (json!({"w": {"dtype": "F33"}}), &["`w`", "F33"]),
        (json!([]), &["no JSON object"]),
    ] {
        SAFETENSORS.refuses(with_header(&header.to_string(), &[0; 8]), Format, mentions)?;
    }
    Ok(())
}

fn an_unsupported_dtype_names_its_tensor() -> Outcome {
    let float8 = fs::read(fixture("float8.safetensors"))?;
    SAFETENSORS.refuses(float8, Unsupported, &["`quantized`", "F8_E4M3", "BF16"])
}

fn a_damaged_npy_header_shows_the_text_at_fault() -> Outcome {
    NPY.refuses(npy_with("<f4", "(-1,)"), Format, &["-1", "a size"])?;
    let overflowing = npy_with("<f4", "(4294967296, 4294967296)");
    NPY.refuses(overflowing, Format, &["4294967296", "overflows"])?;
    NPY.refuses(npy_with("|O", "()"), Unsupported, &["object"])?;
    NPY.refuses(npy_with("é", "()"), Unsupported, &["unknown", "é"])?;
    NPY.refuses(b"\x93NUMPY\x04\x00", Unsupported, &["4.0"])
}

fn a_shape_that_no_tensor_can_have_is_an_error() -> Outcome {
    let rank_9 = npy_with("<f4", "(1, 1, 1, 1, 1, 1, 1, 1, 1)");
    NPY.refuses(rank_9, ErrorKind::Shape, &["[1, 1, 1, 1, 1, 1, 1, 1, 1]"])?;
    let vast_but_empty = npy_with("<f4", "(0, 18446744073709551615, 18446744073709551615)");
    NPY.refuses(vast_but_empty, Unsupported, &["18446744073709551615"])
}

fn no_single_damaged_byte_causes_a_panic() -> Outcome {
    let folder = tempfile::tempdir()?;
    for format in [SAFETENSORS, NPY] {
        let (path, valid) = (folder.path().join(format.fixture), format.valid_bytes()?);
        for (position, byte) in (0..valid.len()).flat_map(|p| [0, b'9', 0xff].map(|b| (p, b))) {
            let mut bytes = valid.clone();
            bytes[position] = byte;
            fs::write(&path, bytes)?;
            if let Err(error) = (format.load)(&path) {
                assert!([Format, Unsupported].contains(&error.kind()), "{error}");
            }
        }
    }
    Ok(())
}

fn a_shard_may_not_lie_outside_the_folder_of_its_index() -> Outcome {
    let root = tempfile::tempdir()?;
    let (outside, folder) = (root.path().join("outside"), root.path().join("model"));
    fs::copy(fixture(SAFETENSORS.fixture), &outside)?;
    fs::create_dir_all(folder.join("inner"))?;
    let index = folder.join("model.safetensors.index.json");
    for shard in json!(["../outside", "inner/../../outside", outside, "", 7]).as_array().unwrap() {
        fs::write(&index, json!({"weight_map": {"int8": shard}}).to_string())?;
        let mentions = ["`int8`", &shard.to_string()];
        assert_error((INDEX.load)(&index), Format, (INDEX.op, &index), &mentions);
    }
    Ok(())
}

fn a_damaged_index_says_what_is_wrong() -> Outcome {
    INDEX.refuses(r#"{"hidden_size": 384}"#, Format, &["weight_map"])?;
    INDEX.refuses(r#"{"weight_map": {"w": "#, Format, &["no valid JSON"])?;

    let folder = tempfile::tempdir()?;
    let (index, shard) = (folder.path().join("index.json"), folder.path().join("one"));
    fs::write(&index, r#"{"weight_map": {"w": "one"}}"#)?;
    assert_error((INDEX.load)(&index), Io, (INDEX.op, &shard), &["open"]);
    fs::copy(fixture(SAFETENSORS.fixture), &shard)?;
    let mentions = ["`w`", "in one"];
    assert_error((INDEX.load)(&index), Format, (INDEX.op, &index), &mentions);
    Ok(())
}

fn a_tensor_too_large_for_the_device_is_named(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(1 << 20))?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("large.safetensors");
    let header = r#"{"large": {"dtype": "U8", "shape": [2000000], "data_offsets": [0, 2000000]}}"#;
    fs::write(&path, with_header(header, &vec![0; 2_000_000]))?;
    let (result, subject) = (load_safetensors(&path, &device), (SAFETENSORS.op, &*path));
    assert_error(result, ErrorKind::OutOfMemory, subject, &["`large`"]);
    Ok(())
}
