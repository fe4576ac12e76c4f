//! Tests valid npy files against what NumPy reads and writes, and the errors for dtypes that only one side has.

use std::fs;

use test_support::{Outcome, Suite, Target, tests_on};
use wgtensor::io::{load_npy, save_npy};
use wgtensor::{DType, ErrorKind, Tensor};

use crate::samples::{DTYPES, assert_error, assert_is_sample, fixture, sample, views};

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL;
        every_dtype_loads_in_either_byte_order,
        versions_2_and_3_load,
        fortran_order_loads_as_numpy_indexes_it,
        a_saved_file_is_byte_for_byte_what_numpy_saves,
        every_dtype_and_layout_survives_a_round_trip,
        saving_bf16_says_to_cast,
        a_dtype_that_we_lack_is_named,
    );
}

fn numpy_dtypes() -> impl Iterator<Item = (&'static str, DType)> {
    DTYPES.into_iter().filter(|&(_, dtype)| dtype != DType::BF16)
}

fn every_dtype_loads_in_either_byte_order(target: Target) -> Outcome {
    let device = target.open()?;
    for (name, dtype) in numpy_dtypes() {
        let loaded = load_npy(fixture(&format!("{name}.npy")), &device)?;
        assert_eq!(*loaded.device(), device);
        assert_is_sample(&loaded, dtype)?;
        if dtype.size() > 1 {
            let big_endian = fixture(&format!("{name}_big_endian.npy"));
            assert_is_sample(&load_npy(big_endian, &device)?, dtype)?;
        }
    }
    Ok(())
}

fn versions_2_and_3_load(target: Target) -> Outcome {
    let device = target.open()?;
    assert_is_sample(&load_npy(fixture("version_2.npy"), &device)?, DType::F32)?;
    assert_is_sample(&load_npy(fixture("version_3.npy"), &device)?, DType::F32)
}

fn fortran_order_loads_as_numpy_indexes_it(target: Target) -> Outcome {
    let device = target.open()?;
    let matrix = load_npy(fixture("fortran.npy"), &device)?;
    assert_eq!(matrix.shape(), [2, 3]);
    assert_eq!(matrix.to_vec::<f32>()?, [1.0, 3.0, 5.0, 2.0, 4.0, 6.0]);

    let counting = load_npy(fixture("fortran_rank_3.npy"), &device)?;
    assert_eq!(counting.shape(), [2, 3, 4]);
    let expected: Vec<f32> = (1..=24_u8).map(f32::from).collect();
    assert_eq!(counting.to_vec::<f32>()?, expected);
    Ok(())
}

fn a_saved_file_is_byte_for_byte_what_numpy_saves(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("saved.npy");
    let floats = |values: &[f32], shape: &[usize]| Tensor::from_slice(values, shape, &device);
    let mut tensors = vec![
        ("vector", floats(&[1.0, 2.0, 3.0], &[3])?),
        ("scalar", floats(&[7.0], &[])?),
        ("empty", floats(&[], &[0, 3])?),
    ];
    for (name, dtype) in numpy_dtypes() {
        tensors.push((name, sample(dtype, &device)?));
    }
    for (name, tensor) in tensors {
        save_npy(&path, &tensor)?;
        let numpys = fs::read(fixture(&format!("{name}.npy")))?;
        assert_eq!(fs::read(&path)?, numpys, "{name}");
    }
    Ok(())
}

fn every_dtype_and_layout_survives_a_round_trip(target: Target) -> Outcome {
    let (device, folder) = (target.open()?, tempfile::tempdir()?);
    let path = folder.path().join("view.npy");
    for (_, dtype) in numpy_dtypes() {
        for view in views(dtype, &device)? {
            save_npy(&path, &view.tensor)?;
            view.assert_is(&load_npy(&path, &device)?)?;
        }
    }
    Ok(())
}

fn saving_bf16_says_to_cast(target: Target) -> Outcome {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("bfloat16.npy");
    let result = save_npy(&path, &sample(DType::BF16, &target.open()?)?);
    let mentions = ["BF16", "cast(DType::F32)"];
    assert_error(result, ErrorKind::DType, ("save_npy", &path), &mentions);
    assert_eq!(fs::read_dir(&folder)?.count(), 0);
    Ok(())
}

fn a_dtype_that_we_lack_is_named(target: Target) -> Outcome {
    let device = target.open()?;
    for name in ["complex64", "int16", "str", "structured"] {
        let path = fixture(&format!("{name}.npy"));
        let result = load_npy(&path, &device);
        assert_error(result, ErrorKind::Unsupported, ("load_npy", &path), &[name]);
    }
    Ok(())
}
