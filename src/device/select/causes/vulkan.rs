//! Finds faults in the Vulkan installation: in the loader, and in the JSON manifests by which it finds the drivers.
//!
//! The loader has no API that reports the drivers that it skipped, so this repeats the search that its documentation
//! describes.

use std::path::{Path, PathBuf};

use super::hardware::{self, Card, Maker};
use super::host::{Host, entries, file_name, text};
use super::{Api, Cause};

/// Each of these variables replaces the loader's search. If both are set, the first one wins.
const REPLACING: [&str; 2] = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"];
const ADDING: &str = "VK_ADD_DRIVER_FILES";
const SELECTING: &str = "VK_LOADER_DRIVERS_SELECT";
const DISABLING: &str = "VK_LOADER_DRIVERS_DISABLE";
/// The variables that name the folders to search, each with the folders that are searched when it is unset.
const SEARCHED: [(&str, &[&str]); 2] =
    [("XDG_CONFIG_DIRS", &["etc/xdg"]), ("XDG_DATA_DIRS", &["usr/local/share", "usr/share"])];
const INSTALL_MESA: &str = "install Mesa's Vulkan drivers (`mesa-vulkan-drivers` on Debian, Ubuntu and Fedora)";

/// The faults that may explain why Vulkan lists no GPU.
pub(super) fn faults(has_software: bool, host: &Host) -> Vec<Cause> {
    if !has_software && let Err(fault) = host.library_of(Api::Vulkan) {
        let fix = match host.os {
            "windows" => "install the GPU maker's own driver, which brings the loader",
            _ => "install the loader (`libvulkan1` on Debian and Ubuntu, `vulkan-loader` on Fedora)",
        };
        return vec![Cause::new(format!("the Vulkan loader is missing or damaged ({fault})"), fix)];
    }
    let manifests = Manifests::find(has_software, host);
    let mut faults = manifests.broken(host);
    if faults.is_empty() {
        faults.extend(manifests.hidden(host));
    }
    faults.extend(manifests.lacking(host));
    faults.extend(narrowed_by_mesa(host).filter(|_| has_software));
    // Windows lists its drivers in the registry, which is not read.
    if faults.is_empty() && manifests.used.is_empty() && host.os == "linux" {
        let fix = format!("{INSTALL_MESA}, or NVIDIA's driver");
        faults.push(Cause::new("no Vulkan driver is installed", fix));
    }
    faults
}

/// The faults to report when Vulkan does list a GPU. A variable that hides other drivers is then taken as deliberate.
pub(super) fn faults_beside_a_gpu(host: &Host) -> Vec<Cause> {
    let manifests = Manifests::find(true, host);
    manifests.broken(host).into_iter().chain(manifests.lacking(host)).collect()
}

/// Detects a setting that makes Mesa's device-select layer show only the adapter that it selects.
fn narrowed_by_mesa(host: &Host) -> Option<Cause> {
    let endings = [("MESA_VK_DEVICE_SELECT", '!'), ("MESA_VK_DEVICE_SELECT_FORCE_DEFAULT_DEVICE", '1')];
    endings.into_iter().find_map(|(variable, ending)| {
        let value = host.variable(variable).filter(|value| value.ends_with(ending))?;
        Some(Cause::new(
            format!("{variable} is {value:?}, which hides all other adapters"),
            format!("unset {variable}"),
        ))
    })
}

struct Manifests {
    /// The manifests that the loader reads, each with the variable that names it, if one does.
    used: Vec<(PathBuf, Option<&'static str>)>,
    /// The manifests that a variable hides from the loader, each with that variable.
    unused: Vec<(PathBuf, &'static str)>,
}

impl Manifests {
    fn find(has_adapter: bool, host: &Host) -> Self {
        let named = |variable: &'static str| {
            // Some loaders treat an empty variable as unset, and others as a list of no drivers. If there is an
            // adapter, this loader is of the first kind.
            let empty = || host.variable(variable).filter(|_| !has_adapter).map(|_| Vec::new());
            let files = host.paths_in(variable).or_else(empty)?.into_iter().flat_map(|path| match path.is_dir() {
                true => in_folder(&path),
                false => vec![path],
            });
            Some(files.map(|file| (file, Some(variable))).collect::<Vec<_>>())
        };
        let Self { mut used, mut unused } = Self::installed(host);
        match REPLACING.into_iter().find_map(|variable| Some((variable, named(variable)?))) {
            Some((variable, files)) => {
                unused.extend(std::mem::replace(&mut used, files).into_iter().map(|(file, _)| (file, variable)));
            }
            None => used.extend(named(ADDING).unwrap_or_default()),
        }
        used.retain(|(file, _)| {
            filtered_by(file, host).map(|variable| unused.push((file.clone(), variable))).is_none()
        });
        unused.retain(|(file, _)| used.iter().all(|(other, _)| other.file_name() != file.file_name()));
        Self { used, unused }
    }

    fn installed(host: &Host) -> Self {
        let (mut used, mut unused) = (Vec::new(), Vec::new());
        if host.os != "linux" {
            return Self { used, unused };
        }
        let under =
            |folders: Vec<PathBuf>| folders.into_iter().flat_map(|folder| in_folder(&folder.join("vulkan/icd.d")));
        let mut folders = vec![host.root.join("etc")];
        for (variable, default) in [("XDG_CONFIG_HOME", ".config"), ("XDG_DATA_HOME", ".local/share")] {
            let in_home = || Some(vec![host.paths_in("HOME")?.first()?.join(default)]);
            folders.extend(host.paths_in(variable).or_else(in_home).unwrap_or_default());
        }
        for (variable, defaults) in SEARCHED {
            let mut searched: Vec<PathBuf> = defaults.iter().map(|folder| host.root.join(folder)).collect();
            if let Some(named) = host.paths_in(variable) {
                unused.extend(under(std::mem::replace(&mut searched, named)).map(|file| (file, variable)));
            }
            folders.extend(searched);
        }
        for file in under(folders) {
            if used.iter().all(|(other, _)| *other != file) {
                used.push((file, None));
            }
        }
        Self { used, unused }
    }

    fn broken(&self, host: &Host) -> Vec<Cause> {
        let cause = |(file, variable): &(PathBuf, Option<&str>)| {
            let (fault, file) = (check(file, host).err()?, file.display());
            Some(match variable {
                Some(variable) => Cause::new(
                    format!("the driver manifest {file}, which {variable} names, {fault}"),
                    format!("unset {variable}, or point it at a working driver's manifest"),
                ),
                None => Cause::new(
                    format!("the driver manifest {file} {fault}"),
                    format!("install that driver again, or remove {file}"),
                ),
            })
        };
        self.used.iter().filter_map(cause).collect()
    }

    fn hidden(&self, host: &Host) -> Vec<Cause> {
        let cause = |files: &[(PathBuf, &str)]| {
            let variable = files.first()?.1;
            let names: Vec<String> = files.iter().map(|(file, _)| file_name(file)).collect();
            let problem =
                format!("{variable} is {:?}, which hides the drivers {}", host.variable(variable)?, names.join(", "));
            Some(Cause::new(problem, format!("unset {variable}")))
        };
        self.unused.chunk_by(|a, b| a.1 == b.1).filter_map(cause).collect()
    }

    /// Reports each maker whose card has a kernel driver but no Vulkan manifest.
    fn lacking(&self, host: &Host) -> Vec<Cause> {
        let files = self.used.iter().map(|(file, _)| file).chain(self.unused.iter().map(|(file, _)| file));
        let names: Vec<String> = files.map(|file| file_name(file).to_lowercase()).collect();
        let mut cards = hardware::cards(host);
        cards.dedup_by_key(|card| card.maker);
        let cause = |card: &Card| {
            let (words, fix): (&[&str], _) = match (card.maker, card.kernel_driver.as_deref()?) {
                (Maker::Nvidia, "nvidia") if host.is_container() => {
                    (&["nvidia"], "start the container with `--gpus all -e NVIDIA_DRIVER_CAPABILITIES=all`")
                }
                (Maker::Nvidia, "nvidia") => (
                    &["nvidia"],
                    "install the graphics libraries of NVIDIA's driver, which a headless install leaves out",
                ),
                (Maker::Nvidia, "nouveau") => (&["nouveau"], INSTALL_MESA),
                (Maker::Amd, "amdgpu") => (&["radeon", "amd"], INSTALL_MESA),
                (Maker::Intel, "i915" | "xe") => (&["intel"], INSTALL_MESA),
                _ => return None,
            };
            let is_served = names.iter().any(|name| words.iter().any(|word| name.contains(word)));
            (!is_served).then(|| Cause::new(format!("no Vulkan driver is installed for {card}"), fix))
        };
        cards.iter().filter_map(cause).collect()
    }
}

fn in_folder(folder: &Path) -> Vec<PathBuf> {
    entries(folder).into_iter().filter(|file| file.extension().is_some_and(|ending| ending == "json")).collect()
}

/// The variable that filters this manifest out, if any. Each lists file names, which may start or end with `*`.
fn filtered_by(file: &Path, host: &Host) -> Option<&'static str> {
    let name = file_name(file).to_lowercase();
    let matches = |pattern: &str| match (pattern.starts_with('*'), pattern.trim_matches('*'), pattern.ends_with('*')) {
        (true, part, true) => name.contains(part),
        (true, end, false) => name.ends_with(end),
        (false, start, true) => name.starts_with(start),
        (false, whole, false) => name == whole || whole == "~all~",
    };
    let lists_it = |variable| {
        let list = host.variable(variable).filter(|list| !list.is_empty())?;
        Some(list.to_lowercase().split(',').any(matches))
    };
    match lists_it(SELECTING) {
        Some(selected) => (!selected).then_some(SELECTING),
        None => lists_it(DISABLING)?.then_some(DISABLING),
    }
}

/// Checks a manifest. The error is the end of a sentence whose subject is the manifest.
fn check(file: &Path, host: &Host) -> Result<(), String> {
    let content = text(file).map_err(|fault| match fault.kind() {
        std::io::ErrorKind::NotFound => "does not exist".into(),
        _ => format!("cannot be read ({fault})"),
    })?;
    let manifest: serde_json::Value = serde_json::from_str(content.trim_start_matches('\u{feff}'))
        .map_err(|fault| format!("is not valid JSON ({fault})"))?;
    let named = manifest["ICD"]["library_path"].as_str().filter(|path| !path.is_empty());
    let named = Path::new(named.ok_or("has no `library_path` in an `ICD` object")?);
    // Distributions install the manifests of 32-bit drivers beside the others.
    let is_foreign = ["i386", "i586", "i686"].iter().any(|word| file_name(file).contains(word));
    if usize::BITS == 64 && (is_foreign || manifest["ICD"]["library_arch"] == "32") {
        return Ok(());
    }
    // The system's loader resolves a bare name, or a path with a token such as `$LIB`, so we cannot look for that file.
    let is_path = named.components().count() > 1 && !named.to_string_lossy().contains('$');
    let library = if is_path { file.parent().unwrap_or(file).join(named) } else { named.into() };
    if is_path && !library.exists() {
        return Err(format!("points to the library {}, which is missing", library.display()));
    }
    if host.thorough
        && let Err(fault) = (host.load)(&library, None)
    {
        return Err(format!("points to a library that does not load ({fault})"));
    }
    Ok(())
}
