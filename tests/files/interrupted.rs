//! A save that meets a full disk, or whose process is killed, leaves the old file whole.
//!
//! A child saves under a limit on the size of its files. The write that passes it kills the child with `SIGXFSZ`, or
//! with that signal ignored fails as on a full disk.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Output};
use std::{env, fs};

use test_support::{Outcome, Suite, tests};
use wgtensor::{DType, Device, Tensor};

use crate::saving::SAVERS;

/// In the child: the saver, the tensor's length and the path, with a space after each of the first two.
const TASK: &str = "WGTENSOR_TEST_SAVE";
/// A tensor's bytes, and the limit in the shell's blocks of 512 or 1024 bytes. A short file is written only at the end
/// of its save, and a long one as it goes.
const CUTS: [(usize, usize); 4] = [(4000, 0), (4000, 1), (1 << 20, 0), (1 << 20, 1000)];

pub fn register(suite: &mut Suite) {
    tests!(suite; a_full_disk_leaves_the_old_file_whole, a_kill_leaves_the_old_file_whole);
}

fn a_full_disk_leaves_the_old_file_whole() -> Outcome {
    if let Ok(task) = env::var(TASK) {
        return save(&task);
    }
    at_each_cut("trap '' XFSZ", |op, child, left| {
        let report = String::from_utf8_lossy(&child.stderr);
        assert!(report.starts_with(&format!("Err(Io: {op}: ")) && report.contains("cannot write it"), "{child:?}");
        assert_eq!(left, ["file"]);
    })
}

fn a_kill_leaves_the_old_file_whole() -> Outcome {
    at_each_cut("ulimit -c 0", |_, child, left| {
        assert!(child.status.signal().is_some() && child.stderr.is_empty(), "{child:?}");
        assert!(matches!(left, [part, whole] if part.starts_with(".wgtensor-") && whole == "file"), "{left:?}");
    })
}

/// `check` gets the saver's name, how the child ended, and what is left in the folder.
fn at_each_cut(preparation: &str, check: impl Fn(&str, &Output, &[String])) -> Outcome {
    for (saver, (op, _)) in SAVERS.into_iter().enumerate() {
        for (len, blocks) in CUTS {
            let folder = tempfile::tempdir()?;
            let path = folder.path().join("file");
            fs::write(&path, "old")?;
            let child = |limit: &str| {
                (Command::new("sh").args(["-c", &format!("{preparation}; {limit} exec \"$0\" \"$@\"")]))
                    .arg(env::current_exe()?)
                    .args(["--exact", Suite::name_of(&a_full_disk_leaves_the_old_file_whole)])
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
