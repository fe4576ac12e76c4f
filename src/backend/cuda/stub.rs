//! Explains why the system's loader found the toolkit's link stub where we expected the driver.
//!
//! The usual causes are `LD_LIBRARY_PATH` and the program's own RPATH, which is read from its ELF headers.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::error;

// ELF's `PT_LOAD`, `PT_DYNAMIC` and `DT_STRTAB`.
const LOADED_SEGMENT: u64 = 1;
const DYNAMIC_SEGMENT: u64 = 2;
const STRING_TABLE: u64 = 5;
/// `DT_RUNPATH` and `DT_RPATH`, the two lists of library folders that a program can carry.
const RUN_PATHS: [(u64, &str); 2] = [(29, "RUNPATH"), (15, "RPATH")];
/// A bound on each read, which is more than any header table, dynamic section or list of folders takes.
const MAX_READ: u64 = 1 << 16;

/// The error for a driver `file` that has turned out to be the stub.
pub(super) fn explain(file: &Path) -> Error {
    let folder = file.parent().and_then(|folder| folder.canonicalize().ok());
    let holds_it = |other: PathBuf| folder.is_some() && other.canonicalize().ok() == folder;
    let mut ways = Vec::new();
    if std::env::var_os("LD_LIBRARY_PATH").is_some_and(|list| std::env::split_paths(&list).any(holds_it)) {
        ways.push(("LD_LIBRARY_PATH".into(), "take that folder out of LD_LIBRARY_PATH".into()));
    }
    if let Ok(program) = std::env::current_exe()
        && let Some((tag, list)) = run_path(&program)
    {
        let origin = program.parent().unwrap_or(&program).to_string_lossy();
        let expanded = list.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
        if expanded.split(':').map(PathBuf::from).any(holds_it) {
            ways.push((
                format!("the program's {tag} ({list})"),
                format!("link {} with no RPATH to that folder, or edit it with `patchelf`", program.display()),
            ));
        }
    }
    let (ways, mut fixes): (Vec<String>, Vec<String>) = ways.into_iter().unzip();
    let mut problem = format!("{} is the toolkit's link stub, not a driver", file.display());
    if ways.is_empty() {
        fixes.push("remove that file, or take its folder out of /etc/ld.so.conf.d and every library's RPATH".into());
    } else {
        problem += &format!(", and was reached through {}", ways.join(" and "));
    }
    fixes.push("install NVIDIA's driver if there is none".into());
    error!(DeviceUnavailable, "{problem}").with_fix(&fixes.join(", and "))
}

/// The tag and the text of a 64-bit ELF program's list of folders. A RUNPATH overrules an RPATH.
fn run_path(program: &Path) -> Option<(&'static str, String)> {
    let mut file = File::open(program).ok()?;
    let mut read = |start: u64, length: u64| {
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(start)).ok()?;
        file.by_ref().take(length.min(MAX_READ)).read_to_end(&mut bytes).ok().map(|_| bytes)
    };
    let header = read(0, 64).filter(|header| header.len() == 64 && header.starts_with(b"\x7fELF\x02"))?;
    let segments: Vec<Segment> =
        read(number(&header[32..40]), 56 * number(&header[56..58]))?.chunks_exact(56).map(Segment::new).collect();
    let dynamic = segments.iter().find(|segment| segment.kind == DYNAMIC_SEGMENT)?;
    let entries = read(dynamic.offset, dynamic.size)?;
    let value =
        |tag| entries.chunks_exact(16).find(|entry| number(&entry[..8]) == tag).map(|entry| number(&entry[8..]));
    let (tag, within_strings) = RUN_PATHS.into_iter().find_map(|(tag, name)| Some((name, value(tag)?)))?;
    let address = value(STRING_TABLE)?.checked_add(within_strings)?;
    let text = read(segments.iter().find_map(|segment| segment.offset_of(address))?, MAX_READ)?;
    Some((tag, std::ffi::CStr::from_bytes_until_nul(&text).ok()?.to_string_lossy().into_owned()))
}

/// The fields that we need of an ELF program header.
struct Segment {
    kind: u64,
    offset: u64,
    address: u64,
    size: u64,
}

impl Segment {
    fn new(header: &[u8]) -> Self {
        let [kind, offset, address, size] = [0..4, 8..16, 16..24, 32..40].map(|field| number(&header[field]));
        Self { kind, offset, address, size }
    }

    /// The file offset of the byte at this virtual address, if this segment loads it.
    fn offset_of(&self, address: u64) -> Option<u64> {
        let within = address.checked_sub(self.address).filter(|&within| within < self.size)?;
        self.offset.checked_add(within).filter(|_| self.kind == LOADED_SEGMENT)
    }
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte))
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::process::Command;

    #[test]
    fn a_programs_list_of_folders_is_read_under_the_tag_that_the_linker_gave_it() {
        let folder = tempfile::tempdir().unwrap();
        let (source, program) = (folder.path().join("empty.c"), folder.path().join("empty"));
        std::fs::write(&source, "int main(void) { return 0; }").unwrap();
        for (flag, tag) in [
            ("-Wl,--enable-new-dtags,-rpath,/a:$ORIGIN/b", Some("RUNPATH")),
            ("-Wl,--disable-new-dtags,-rpath,/a:$ORIGIN/b", Some("RPATH")),
            ("-Wl,--enable-new-dtags", None),
        ] {
            match Command::new("cc").arg(&source).args([flag, "-no-pie", "-o"]).arg(&program).status() {
                Ok(status) => assert!(status.success()),
                Err(fault) => return crate::tests::skip(&format!("no C compiler: {fault}")),
            }
            assert_eq!(super::run_path(&program), tag.map(|tag| (tag, "/a:$ORIGIN/b".into())));
        }
        assert_eq!(super::run_path(&source), None);
    }
}
