//! Finds causes below the user-space drivers, on Linux: in the cards on the PCI bus, their kernel drivers, and the
//! permissions of their device files.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use super::host::{Host, entries, file_name, text};
use super::{Api, Cause};
use crate::backend::adapter::NVIDIA;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Maker {
    Nvidia,
    Amd,
    Intel,
}

/// A PCI display controller from a maker of GPUs. A server's management chip or a hypervisor's display does not count.
pub(super) struct Card {
    pub maker: Maker,
    pub address: String,
    pub kernel_driver: Option<String>,
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let maker = match self.maker {
            Maker::Nvidia => "NVIDIA",
            Maker::Amd => "AMD",
            Maker::Intel => "Intel",
        };
        write!(f, "the {maker} card at {}", self.address)
    }
}

/// The cards on the PCI bus. A container sees all of its host's cards here, even those that it cannot use.
pub(super) fn cards(host: &Host) -> Vec<Card> {
    let card = |folder: PathBuf| {
        text(&folder.join("class")).ok().filter(|class| class.starts_with("0x03"))?;
        let vendor = text(&folder.join("vendor")).ok()?;
        let maker = match u32::from_str_radix(vendor.trim().trim_start_matches("0x"), 16).ok()? {
            NVIDIA => Maker::Nvidia,
            0x1002 => Maker::Amd,
            0x8086 => Maker::Intel,
            _ => return None,
        };
        let kernel_driver = fs::read_link(folder.join("driver")).ok().map(|driver| file_name(&driver));
        Some(Card { maker, address: file_name(&folder), kernel_driver })
    };
    let bus = if host.os == "linux" { entries(&host.root.join("sys/bus/pci/devices")) } else { Vec::new() };
    bus.into_iter().filter_map(card).collect()
}

/// A reason that `api` could not reach a GPU even with its libraries correctly installed, if there is one.
pub(super) fn fault(api: Api, host: &Host) -> Option<Cause> {
    if host.os != "linux" {
        return None;
    }
    if let Some(denied) = denied(api, host) {
        return Some(denied);
    }
    let mut cards = cards(host);
    cards.retain(|card| api != Api::Cuda || card.maker == Maker::Nvidia);
    let has_nodes = !nodes(api, host).is_empty();
    let gpu = if api == Api::Cuda { "NVIDIA GPU" } else { "GPU" };
    let undriven = Cause::join(cards.iter().filter_map(|card| undriven(card, api)));
    match cards.first() {
        _ if undriven.is_some() || has_nodes => undriven,
        Some(card) if host.is_container() => Some(Cause::new(
            format!("this container was started without its host's GPU, {card}"),
            match card.maker {
                Maker::Nvidia => "start the container with `--gpus all`",
                Maker::Amd | Maker::Intel => "start the container with `--device /dev/dri`",
            },
        )),
        None if host.is_container() => Some(Cause::new(
            format!("this container was started with no {gpu}"),
            match api {
                Api::Cuda => "start the container with `--gpus all`",
                _ => {
                    "if its host has a GPU, start the container with `--gpus all` for NVIDIA's, or else `--device /dev/dri`"
                }
            },
        )),
        // NVIDIA's libraries make their device files themselves.
        Some(card) if card.kernel_driver.as_deref() == Some("nvidia") => None,
        Some(card) => Some(Cause::new(
            format!("{card} has no render node in /dev/dri"),
            "let the sandbox or service see /dev/dri, or see in `dmesg` why the kernel's driver failed",
        )),
        None => Some(Cause::new(
            format!("this machine shows no {gpu}"),
            "if it has one, turn it on in the firmware, or pass it to the virtual machine",
        )),
    }
}

fn undriven(card: &Card, api: Api) -> Option<Cause> {
    match card.kernel_driver.as_deref() {
        None => Some(Cause::new(
            format!("{card} has no kernel driver"),
            "install its maker's kernel driver and firmware, and reboot; under Secure Boot the module must be signed",
        )),
        Some(driver @ ("vfio-pci" | "pci-stub")) => Some(Cause::new(
            format!("{card} is set aside for virtual machines by {driver}"),
            "bind it to its own kernel driver, or run in the virtual machine",
        )),
        Some("nouveau") if api == Api::Cuda => Some(Cause::new(
            format!("{card} is driven by nouveau, which has no CUDA"),
            "install NVIDIA's own kernel driver and reboot, or use Vulkan",
        )),
        Some(_) => None,
    }
}

/// The device files through which the API's drivers reach a GPU.
fn nodes(api: Api, host: &Host) -> Vec<PathBuf> {
    let dev = host.root.join("dev");
    // `dxg` is the GPU under WSL, and `nvmap` a Jetson's.
    let is_node =
        |node: &PathBuf| is_one_nvidia_gpu(node) || ["nvidiactl", "nvmap", "dxg"].contains(&&*file_name(node));
    let mut nodes = if api == Api::Cuda { Vec::new() } else { entries(&dev.join("dri")) };
    nodes.retain(|node| file_name(node).starts_with("renderD"));
    nodes.extend(entries(&dev).into_iter().filter(is_node));
    nodes
}

fn is_one_nvidia_gpu(node: &Path) -> bool {
    file_name(node).strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
}

/// Finds a device file that this user may not open. It tries to open each, since access lists and cgroups can deny
/// access whatever the file's mode says.
pub(super) fn denied(api: Api, host: &Host) -> Option<Cause> {
    let is_denied = |node: &&PathBuf| {
        let opened = fs::OpenOptions::new().read(true).write(true).open(node);
        opened.is_err_and(|fault| fault.kind() == io::ErrorKind::PermissionDenied)
    };
    let nodes = if host.os == "linux" { nodes(api, host) } else { return None };
    let (gpus, others): (Vec<_>, Vec<_>) = nodes.iter().partition(|node| is_one_nvidia_gpu(node));
    // Opening `/dev/nvidiaN` starts that card, which may take seconds, so only a thorough check does it. A scheduler
    // denies other jobs' cards on purpose, so it is a fault only if every card is denied.
    let every_gpu = || gpus.first().copied().filter(|_| host.thorough && gpus.iter().all(is_denied));
    let node = others.into_iter().find(is_denied).or_else(every_gpu)?;
    let kind = if file_name(node).starts_with("renderD") { "render node" } else { "device file" };
    let fix = match group_with_access(node) {
        Some(group) if host.is_container() => format!("start the container with `--group-add {group}`"),
        Some(group) => format!("run `sudo usermod -aG {} $USER`, and log in again", group_name(group, host)),
        None => "have the administrator give you access to it; in a job or a container, ask for the GPU".into(),
    };
    Some(Cause::new(format!("this user has no permission to open the {kind} {}", node.display()), fix))
}

/// The file's group, if joining it is what would let a user open the file.
#[cfg(unix)]
fn group_with_access(node: &Path) -> Option<u32> {
    use std::os::unix::fs::MetadataExt;
    fs::metadata(node).ok().filter(|file| file.mode() & 0o066 == 0o060).map(|file| file.gid())
}

#[cfg(not(unix))]
fn group_with_access(_: &Path) -> Option<u32> {
    None
}

fn group_name(group: u32, host: &Host) -> String {
    let (number, table) = (group.to_string(), text(&host.root.join("etc/group")).unwrap_or_default());
    let line = table.lines().find(|line| line.split(':').nth(2) == Some(&number));
    line.and_then(|line| line.split(':').next()).map_or(number.clone(), str::to_owned)
}
