//! Tests that a save which meets a full disk, or whose process is killed, leaves the old file intact.
//!
//! A child process saves under a limit on file size (`ulimit -f`). The write that exceeds the limit kills the child
//! with `SIGXFSZ`. If that signal is ignored, the write fails instead, as it would on a full disk.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use test_support::{Outcome, Suite, tests};
use wgtensor::{DType, Device, Tensor};

use crate::saving::SAVERS;

/// The variable that makes this test binary act as the child. It holds an index into `SAVERS`, the tensor's length and
/// the path, separated by spaces.
const TASK: &str = "WGTENSOR_TEST_SAVE";
/// Pairs of a tensor's size in bytes and the file size limit, in the shell's blocks of 512 or 1024 bytes. A small file
/// is buffered and fails at the final flush, and a large one fails partway through.
const CUTS: [(usize, usize); 4] = [(4000, 0), (4000, 1), (1 << 20, 0), (1 << 20, 1000)];

pub fn register(suite: &mut Suite) {
    tests!(suite; a_full_disk_leaves_the_old_file_intact, a_kill_leaves_the_old_file_intact);
}

fn a_full_disk_leaves_the_old_file_intact() -> Outcome {
    if let Ok(task) = env::var(TASK) {
        return save(&task);
    }
    at_each_cut("trap '' XFSZ", |op, child, left| {
        let report = String::from_utf8_lossy(&child.stderr);
        assert!(report.starts_with(&format!("Err(Io: {op}: ")) && report.contains("cannot write it"), "{child:?}");
        assert_eq!(left, ["file"]);
    })
}

fn a_kill_leaves_the_old_file_intact() -> Outcome {
    at_each_cut("ulimit -c 0", |_, child, left| {
        assert!(child.status.signal().is_some() && child.stderr.is_empty(), "{child:?}");
        assert!(matches!(left, [part, whole] if part.starts_with(".wgtensor-") && whole == "file"), "{left:?}");
    })
}

/// Interrupts a save of each format at each of [`CUTS`], after the shell command `preparation`. Then it asserts that
/// the old file is intact, and that an unlimited save succeeds.
///
/// `check` gets the saving function's name, the child's output, and the names of the files left in the folder.
fn at_each_cut(preparation: &str, check: impl Fn(&str, &Output, &[String])) -> Outcome {
    for (saver, (op, _)) in SAVERS.into_iter().enumerate() {
        for (len, blocks) in CUTS {
            let folder = tempfile::tempdir()?;
            let path = folder.path().join("file");
            fs::write(&path, "old")?;
            let child = |limit: &str| {
                (Command::new("sh").args(["-c", &format!("{preparation}; {limit} exec \"$0\" \"$@\"")]))
                    .arg(env::current_exe()?)
                    .args(["--exact", Suite::name_of(&a_full_disk_leaves_the_old_file_intact)])
                    .env(TASK, format!("{saver} {len} {}", path.display()))
                    .output()
            };
            check(op, &child(&format!("ulimit -f {blocks};"))?, &names_in(folder.path())?);
            assert_eq!(fs::read_to_string(&path)?, "old");

            assert_eq!(child("")?.stderr, b"Ok(())\n");
            assert!(fs::read(&path)?.ends_with(&vec![1; len]));
        }
    }
    Ok(())
}

/// The child's work: it saves as `task` says, and prints the result to stderr.
fn save(task: &str) -> Outcome {
    let [saver, len, path] = task.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{task} is no task") };
    let tensor = Tensor::ones([len.parse()?], DType::U8, &Device::cpu())?;
    eprintln!("{:?}", SAVERS[saver.parse::<usize>()?].1(path.as_ref(), &tensor));
    Ok(())
}

fn names_in(folder: &Path) -> Outcome<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().display().to_string());
    let mut names = fs::read_dir(folder)?.map(name).collect::<Outcome<Vec<_>>>()?;
    names.sort();
    Ok(names)
}
