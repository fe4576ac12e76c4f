//! Tests the files in which a Vulkan driver's compiled code is kept. Lavapipe keeps none, so the shim makes some up. Each
//! `Machine::run` is a new process.

use std::fs;
use std::path::{Path, PathBuf};

use test_support::Outcome;
use test_support::checks::assert_computes;
use test_support::child::is_child;
use test_support::cuda_machine::{files, folder};
use test_support::machine::Machine;
use wgtensor::Device;

use crate::shim::Calls;

fn with_cache(root: &Path) -> Machine {
    Machine::SHIM.with("WGTENSOR_CACHE_DIR", root).with("SHIM_CACHES_CODE", "1")
}

fn cached_files(root: &Path) -> Outcome<Vec<PathBuf>> {
    files(&root.join("pipelines-1"))
}

/// Computes on `vulkan:0`, and returns how many pipelines were compiled with code from a file, and how many without.
fn hits_and_misses() -> Outcome<(usize, usize)> {
    assert_computes(&Device::open("vulkan:0")?);
    Ok(Calls::take().pipeline_caches())
}

fn assert_misses_all() -> Outcome {
    let (hits, misses) = hits_and_misses()?;
    assert!(hits == 0 && misses > 0, "{hits} hits and {misses} misses");
    Ok(())
}

fn assert_hits_all() -> Outcome {
    let (hits, misses) = hits_and_misses()?;
    assert!(hits > 0 && misses == 0, "{hits} hits and {misses} misses");
    Ok(())
}

/// The shim aborts if it is given anything but its own data.
pub fn a_later_process_gets_intact_code_and_never_a_damaged_or_foreign_file() -> Outcome {
    let root = folder("pipeline-cache")?;
    let machine = with_cache(&root);
    machine.run_together(3, || hits_and_misses().map(drop))?;
    machine.run(assert_hits_all)?;
    if !is_child() {
        let paths = cached_files(&root)?;
        let intact = paths.iter().map(fs::read).collect::<Result<Vec<_>, _>>()?;
        for (number, (path, mut content)) in paths.iter().zip(intact.clone()).enumerate() {
            let in_code = content.len() - 6;
            match number % 3 {
                0 => content[in_code] ^= 1,
                1 => content.truncate(in_code),
                _ => content.clone_from(&intact[0]),
            }
            fs::write(path, content)?;
        }
    }
    machine.run(assert_misses_all)?;
    machine.run(assert_hits_all)
}

pub fn a_driver_that_keeps_no_code_leaves_no_files_and_an_unusable_folder_is_no_fault() -> Outcome {
    let root = folder("no-pipeline-cache")?;
    with_cache(&root).without("SHIM_CACHES_CODE").run(|| {
        assert_misses_all()?;
        assert!(!Path::new(&std::env::var("WGTENSOR_CACHE_DIR")?).join("pipelines-1").exists());
        Ok(())
    })?;
    with_cache(Path::new("/dev/null/cache")).run(assert_misses_all)
}
