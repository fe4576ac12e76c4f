//! Tests what a save in either format does to the file that it replaces and to its folder: failures, permissions and
//! links.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::io::{save_npy, save_safetensors};
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use crate::samples::{assert_error, sample};

type Save = fn(&Path, &Tensor) -> Result<()>;

/// For each format, the name of its saving function and a closure that saves one tensor with it.
pub const SAVERS: [(&str, Save); 2] = [
    ("save_npy", |path, tensor| save_npy(path, tensor)),
    ("save_safetensors", |path, tensor| {
        // A valid tensor comes first, so that a failure happens in the middle of the file.
        let sound = sample(DType::F64, &Device::cpu())?;
        let tensors = [("a".into(), sound), ("w".into(), tensor.clone())];
        save_safetensors(path, &BTreeMap::from(tensors))
    }),
];

pub fn register(suite: &mut Suite) {
    tests_on!(suite, Target::ALL; a_tensor_that_cannot_be_read_leaves_the_old_file_intact);
    tests!(suite;
        a_missing_folder_a_folder_and_a_read_only_file_are_refused,
        the_name_that_safetensors_reserves_is_refused,
    );
    #[cfg(unix)]
    tests!(suite;
        a_new_file_has_ordinary_permissions_and_a_replaced_one_keeps_its_own,
        a_link_is_written_through,
    );
}

fn a_tensor_that_cannot_be_read_leaves_the_old_file_intact(target: Target) -> Outcome {
    let device = target.open_with(|builder| builder.memory_limit(1 << 20))?;
    let one = Tensor::from_slice(&[1.0_f32], [1], &device)?;
    let too_large = one.broadcast_to([1 << 20])?.add(1)?;
    for (op, save) in SAVERS {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("file");
        fs::write(&path, "old")?;
        let result = save(&path, &too_large);
        assert_error(result, ErrorKind::OutOfMemory, (op, &path), &["tensor"]);
        assert_eq!(fs::read_to_string(&path)?, "old");
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
    }
    Ok(())
}

fn a_missing_folder_a_folder_and_a_read_only_file_are_refused() -> Outcome {
    let (tensor, folder) = (sample(DType::F32, &Device::cpu())?, tempfile::tempdir()?);
    let read_only = folder.path().join("read-only");
    fs::write(&read_only, "old")?;
    let mut permissions = fs::metadata(&read_only)?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&read_only, permissions)?;
    for (op, save) in SAVERS {
        for (path, mention) in [
            (&*folder.path().join("missing/file"), "in its folder"),
            (folder.path(), "is a folder"),
            (&read_only, "read-only"),
        ] {
            assert_error(save(path, &tensor), ErrorKind::Io, (op, path), &[mention]);
        }
    }
    assert_eq!(fs::read_to_string(&read_only)?, "old");
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    Ok(())
}

fn the_name_that_safetensors_reserves_is_refused() -> Outcome {
    let (tensor, folder) = (sample(DType::F32, &Device::cpu())?, tempfile::tempdir()?);
    let (path, name) = (folder.path().join("file"), "__metadata__");
    let result = save_safetensors(&path, &BTreeMap::from([(name.into(), tensor)]));
    let subject = ("save_safetensors", &*path);
    assert_error(result, ErrorKind::InvalidArgument, subject, &[name]);
    assert!(!path.exists());
    Ok(())
}

#[cfg(unix)]
fn a_new_file_has_ordinary_permissions_and_a_replaced_one_keeps_its_own() -> Outcome {
    use std::os::unix::fs::PermissionsExt;

    let (tensor, folder) = (sample(DType::F32, &Device::cpu())?, tempfile::tempdir()?);
    let mode = |path: &Path| fs::metadata(path).map(|file| file.permissions().mode() & 0o777);
    let ordinary = folder.path().join("ordinary");
    fs::write(&ordinary, "")?;
    for (op, save) in SAVERS {
        let path = folder.path().join(op);
        save(&path, &tensor)?;
        assert_eq!(mode(&path)?, mode(&ordinary)?);
        for own in [0o600, 0o666] {
            fs::set_permissions(&path, fs::Permissions::from_mode(own))?;
            save(&path, &tensor)?;
            assert_eq!(mode(&path)?, own);
        }
    }
    Ok(())
}

#[cfg(unix)]
fn a_link_is_written_through() -> Outcome {
    let tensor = sample(DType::F32, &Device::cpu())?;
    for (_, save) in SAVERS {
        let folder = tempfile::tempdir()?;
        let [file, link, plain] = ["file", "link", "plain"].map(|name| folder.path().join(name));
        fs::write(&file, "old")?;
        std::os::unix::fs::symlink("file", &link)?;
        save(&link, &tensor)?;
        save(&plain, &tensor)?;
        assert!(link.is_symlink());
        assert_eq!(fs::read(file)?, fs::read(plain)?);
    }
    Ok(())
}
