//! Tests valid safetensors files, single and sharded, against Python's writer and the `safetensors` crate's reader.

use std::collections::BTreeMap;
use std::fs;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::io::{load_safetensors, save_safetensors};
use wgtensor::{DType, Device, Tensor};

use crate::samples::{DTYPES, assert_is_sample, fixture, sample, views};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        every_dtype_that_python_wrote_loads,
        a_sharded_model_loads_through_its_index,
        every_dtype_and_layout_survives_a_round_trip,
        saving_over_the_loaded_file_changes_neither,
        a_deferred_chain_is_saved_as_its_value,
        any_nonzero_byte_is_true,
    );
    tests!(suite;
        the_reference_reader_finds_each_saved_tensor_aligned,
        no_tensors_and_odd_names_survive_a_round_trip,
        an_index_may_start_with_a_byte_order_mark,
    );
    #[cfg(unix)]
    tests!(suite; shards_may_be_links_into_a_cache);
}

fn every_dtype_that_python_wrote_loads(target: Target) -> Outcome {
    let device = target.open()?;
    let tensors = load_safetensors(fixture("every_dtype.safetensors"), &device)?;
    assert_eq!(tensors.len(), DTYPES.len() + 2);
    assert!(tensors.values().all(|tensor| *tensor.device() == device));
    for (name, dtype) in DTYPES {
        assert_is_sample(&tensors[name], dtype)?;
    }
    assert_eq!(tensors["scalar"].rank(), 0);
    assert_eq!(tensors["scalar"].to_scalar::<f32>()?, 7.0);
    assert_eq!(tensors["empty"].shape(), [0, 3]);
    Ok(())
}

fn a_sharded_model_loads_through_its_index(target: Target) -> Outcome {
    let tensors = load_safetensors(fixture("sharded.safetensors.index.json"), &target.open()?)?;
    assert_eq!(Vec::from_iter(tensors.keys()), ["bool", "float32", "int64"]);
    assert_is_sample(&tensors["bool"], DType::Bool)?;
    assert_is_sample(&tensors["float32"], DType::F32)?;
    assert_is_sample(&tensors["int64"], DType::I64)
}

fn an_index_may_start_with_a_byte_order_mark() -> Outcome {
    let folder = tempfile::tempdir()?;
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, "\u{feff}{\r\n\"weight_map\": {\"int8\": \"shard\"}}\r\n")?;
    fs::copy(fixture("every_dtype.safetensors"), folder.path().join("shard"))?;
    assert_is_sample(&load_safetensors(index, &Device::cpu())?["int8"], DType::I8)
}

#[cfg(unix)]
fn shards_may_be_links_into_a_cache() -> Outcome {
    let folder = tempfile::tempdir()?;
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, r#"{"weight_map": {"int8": "shard"}}"#)?;
    let blob = fixture("every_dtype.safetensors");
    std::os::unix::fs::symlink(blob, folder.path().join("shard"))?;
    let tensors = load_safetensors(index, &Device::cpu())?;
    assert_eq!(Vec::from_iter(tensors.keys()), ["int8"]);
    assert_is_sample(&tensors["int8"], DType::I8)
}

fn every_dtype_and_layout_survives_a_round_trip(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("views.safetensors");
    let mut saved = BTreeMap::new();
    for (name, dtype) in DTYPES {
        for (number, view) in views(dtype, &device)?.into_iter().enumerate() {
            saved.insert(format!("{name}.{number}"), view);
        }
    }
    let tensors = saved.iter().map(|(k, v)| (k.clone(), v.tensor.clone()));
    save_safetensors(&path, &tensors.collect())?;

    let loaded = load_safetensors(&path, &device)?;
    assert!(loaded.keys().eq(saved.keys()));
    (saved.iter()).try_for_each(|(name, view)| view.assert_is(&loaded[name]))
}

fn saving_over_the_loaded_file_changes_neither(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("w.safetensors");
    let w = Tensor::from_slice(&[4.0_f32, 5.0], [2], &device)?;
    save_safetensors(&path, &BTreeMap::from([("w".into(), w)]))?;
    let first = load_safetensors(&path, &device)?;
    save_safetensors(&path, &first)?;
    let second = load_safetensors(&path, &device)?;
    assert_eq!(first["w"].to_vec::<f32>()?, [4.0, 5.0]);
    assert_eq!(second["w"].to_vec::<f32>()?, [4.0, 5.0]);
    Ok(())
}

fn a_deferred_chain_is_saved_as_its_value(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("chain.safetensors");
    let x = Tensor::from_slice(&[4.0_f32, 5.0], [2], &device)?;
    save_safetensors(&path, &BTreeMap::from([("y".into(), x.mul(2)?.add(1)?)]))?;
    let loaded = load_safetensors(&path, &device)?;
    assert_eq!(loaded["y"].to_vec::<f32>()?, [9.0, 11.0]);
    Ok(())
}

fn any_nonzero_byte_is_true(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("flags.safetensors");
    let header = r#"{"flags": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]}}"#;
    fs::write(&path, with_header(header, &[0, 2, 255]))?;
    let flags = &load_safetensors(&path, &device)?["flags"];
    assert_eq!(flags.to_vec::<bool>()?, [false, true, true]);
    assert_eq!(flags.cast(DType::I32)?.to_vec::<i32>()?, [0, 1, 1]);
    Ok(())
}

fn the_reference_reader_finds_each_saved_tensor_aligned() -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("samples.safetensors");
    let mut tensors = BTreeMap::new();
    for (name, dtype) in DTYPES {
        tensors.insert(name.to_owned(), sample(dtype, &Device::cpu())?);
    }
    save_safetensors(&path, &tensors)?;

    let (ours, pythons) = (fs::read(path)?, fs::read(fixture("every_dtype.safetensors"))?);
    let our_tensors = ::safetensors::SafeTensors::deserialize(&ours)?;
    let python_tensors = ::safetensors::SafeTensors::deserialize(&pythons)?;
    for (name, dtype) in DTYPES {
        let tensor = our_tensors.tensor(name)?;
        assert_eq!(tensor, python_tensors.tensor(name)?);
        let offset = tensor.data().as_ptr().addr() - ours.as_ptr().addr();
        assert_eq!(offset % dtype.size(), 0, "{name}");
    }
    Ok(())
}

fn no_tensors_and_odd_names_survive_a_round_trip() -> Outcome {
    let (device, folder) = (Device::cpu(), tempfile::tempdir()?);
    let path = folder.path().join("names.safetensors");
    let x = sample(DType::U8, &device)?;
    for names in [&[][..], &["", "\"a\"\n\\", "重み"]] {
        let tensors = names.iter().map(|&name| (name.to_owned(), x.clone()));
        save_safetensors(&path, &tensors.collect())?;
        assert!(load_safetensors(&path, &device)?.keys().eq(names));
    }
    Ok(())
}

/// The bytes of a safetensors file with this JSON header and data. The header need not be valid.
pub fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    let length = (header.len() as u64).to_le_bytes();
    [&length, header.as_bytes(), data].concat()
}
