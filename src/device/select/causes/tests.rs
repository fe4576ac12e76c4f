//! Tests the causes that depend on `/dev`, `/sys` and the system's folders, each on a mock tree of files.
#![cfg(all(unix, feature = "wgpu"))]

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use super::super::environment::Environment;
use super::super::tests::{card, software};
use super::*;
use crate::backend::adapter::Adapter;
use crate::error::error;

const DRIVERS: &str = "usr/share/vulkan/icd.d";

struct Tree {
    root: tempfile::TempDir,
    host: Host,
    adapters: Vec<Adapter>,
}

impl Tree {
    fn of(os: &'static str) -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { host: Host::empty(os, root.path()), root, adapters: Vec::new() }
    }

    fn linux() -> Self {
        Self::of("linux")
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn file(self, path: &str, content: &str) -> Self {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
        self
    }

    fn card(self, vendor: &str, kernel_driver: Option<&str>) -> Self {
        let folder = "sys/bus/pci/devices/0000:01:00.0";
        let tree = self.file(&format!("{folder}/class"), "0x030200\n").file(&format!("{folder}/vendor"), vendor);
        if let Some(driver) = kernel_driver {
            symlink(format!("../../drivers/{driver}"), tree.path(folder).join("driver")).unwrap();
        }
        tree
    }

    fn driver(self, name: &str) -> Self {
        let manifest = format!(r#"{{"ICD": {{"library_path": "./{name}.so"}}}}"#);
        self.file(&format!("{DRIVERS}/{name}_icd.json"), &manifest).file(&format!("{DRIVERS}/{name}.so"), "")
    }

    /// An AMD card with all that it needs.
    fn radeon() -> Self {
        Self::linux().card("0x1002\n", Some("amdgpu")).file("dev/dri/renderD128", "").driver("radeon")
    }

    fn variable(mut self, name: &'static str, value: &'static str) -> Self {
        self.host.variables = Box::new(move |asked| (asked == name).then(|| value.into()));
        self
    }

    fn listing(mut self, adapter: Adapter) -> Self {
        self.adapters.push(adapter);
        self
    }

    fn cause(&self, api: Api) -> Cause {
        let cuda = CudaState::Empty(Cause::new("the driver lists none", "see `nvidia-smi`"));
        why_no_gpu(api, &Enumeration::new(vec![api], cuda, self.adapters.clone(), &Environment::default()), &self.host)
    }

    /// Checks that the problem ends with `problem`, so that no further cause follows it, and that the fix contains
    /// `fix`.
    #[track_caller]
    fn assert(&self, api: Api, problem: &str, fix: &str) {
        let cause = self.cause(api);
        assert!(cause.problem.ends_with(problem) && cause.fix.contains(fix), "{cause:?}");
    }
}

#[test]
fn an_api_that_was_not_built_in_names_its_feature() {
    let enumeration =
        Enumeration::new(vec![Api::Vulkan], CudaState::NotBuilt, vec![card("a", "01")], &Environment::default());
    let Cause { problem, fix } = why_no_gpu(Api::Cuda, &enumeration, &Tree::linux().host);
    assert_eq!(problem, "CUDA was not built in");
    assert!(fix.contains("`cuda` feature"), "{fix}");
}

#[test]
fn a_missing_loader_gets_its_systems_fix() {
    for (mut tree, file, fix) in
        [(Tree::radeon(), "libvulkan.so.1", "libvulkan1"), (Tree::of("windows"), "vulkan-1.dll", "maker's own driver")]
    {
        tree.host.load = |name, _| Err(error!(DeviceUnavailable, "no {}", name.display()));
        tree.assert(Api::Vulkan, &format!("no adapter: the Vulkan loader is missing or damaged (no {file})"), fix);
    }
}

#[test]
fn a_loader_with_no_manifest_has_no_driver() {
    let tree = Tree::linux().file("dev/dri/renderD128", "");
    tree.assert(Api::Vulkan, "no adapter: no Vulkan driver is installed", "mesa-vulkan-drivers");
}

#[test]
fn a_card_whose_maker_has_no_manifest_is_named_whatever_else_is_installed() {
    let tree = Tree::linux().card("0x10de", Some("nvidia")).file("dev/nvidia0", "").driver("lvp").driver("nouveau");
    let problem = "no Vulkan driver is installed for the NVIDIA card at 0000:01:00.0";
    let tree = tree.listing(software());
    tree.assert(Api::Vulkan, &format!("slower than the CPU backend: {problem}"), "graphics libraries");
    assert_eq!(Cause::join(why_no_more_gpus(Api::Vulkan, &tree.host)).unwrap().problem, problem);
    tree.file(".dockerenv", "").assert(Api::Vulkan, problem, "NVIDIA_DRIVER_CAPABILITIES=all");
}

#[test]
fn a_sound_install_is_blamed_for_nothing() {
    let foreign = r#"{"ICD": {"library_path": "/usr/lib32/absent.so"}}"#;
    let tree = Tree::radeon().file(&format!("{DRIVERS}/radeon_icd.i686.json"), foreign).file(".dockerenv", "");
    let tree = tree.file(&format!("{DRIVERS}/README"), "no manifest");
    assert!(why_no_more_gpus(Api::Vulkan, &tree.host).is_empty());
    tree.assert(Api::Vulkan, "no adapter: the installed drivers offer no GPU that can be used", "VK_LOADER_DEBUG");
}

#[test]
fn an_installed_manifest_whose_library_is_gone_is_named() {
    let tree = Tree::radeon();
    fs::remove_file(tree.path(DRIVERS).join("radeon.so")).unwrap();
    let fix = format!("remove {}", tree.path(DRIVERS).join("radeon_icd.json").display());
    tree.assert(Api::Vulkan, "radeon.so, which is missing", &fix);
}

#[test]
fn each_of_the_loaders_variables_that_hides_a_driver_is_named() {
    for (name, value) in [
        ("VK_LOADER_DRIVERS_DISABLE", "intel*,*RADEON*"),
        ("VK_LOADER_DRIVERS_DISABLE", "*"),
        ("VK_LOADER_DRIVERS_SELECT", "*lvp_icd.json"),
        ("VK_LOADER_DRIVERS_DISABLE", "~all~"),
        ("VK_DRIVER_FILES", ""),
        ("XDG_DATA_DIRS", "/nonexistent"),
    ] {
        let problem = format!("no adapter: {name} is {value:?}, which hides the drivers radeon_icd.json");
        Tree::radeon().variable(name, value).assert(Api::Vulkan, &problem, &format!("unset {name}"));
    }
    for (name, value) in [("VK_LOADER_DRIVERS_DISABLE", "radeon"), ("VK_LOADER_DRIVERS_SELECT", "radeon*")] {
        Tree::radeon().variable(name, value).assert(Api::Vulkan, "offer no GPU that can be used", "update");
    }
}

#[test]
fn mesas_variable_is_named_only_where_it_leaves_one_adapter() {
    let with = |value| Tree::radeon().listing(software()).variable("MESA_VK_DEVICE_SELECT", value);
    with("10005:0!").assert(Api::Vulkan, "which hides all other adapters", "unset MESA_VK_DEVICE_SELECT");
    with("10005:0").assert(Api::Vulkan, "offer no GPU that can be used", "update");
}

#[test]
fn a_container_started_without_the_gpu_gets_the_option_for_its_hosts_card() {
    let amd = || Tree::linux().card("0x1002", Some("amdgpu")).driver("radeon");
    let problem = "no adapter: this container was started without its host's GPU, the AMD card at 0000:01:00.0";
    for tree in [amd().file(".dockerenv", ""), amd().file("run/.containerenv", ""), amd().variable("container", "lxc")]
    {
        tree.assert(Api::Vulkan, problem, "--device /dev/dri");
    }
    let nvidia = Tree::linux().card("0x10de", Some("nvidia")).variable("KUBERNETES_SERVICE_HOST", "cluster");
    for api in [Api::Vulkan, Api::Cuda] {
        nvidia.assert(api, "without its host's GPU, the NVIDIA card at 0000:01:00.0", "--gpus all");
    }
    let unknown = Tree::linux().driver("radeon").file(".dockerenv", "");
    unknown.assert(Api::Vulkan, "no adapter: this container was started with no GPU", "if its host has a GPU");
}

#[test]
fn outside_a_container_a_missing_card_kernel_driver_and_render_node_are_told_apart() {
    let with = |vendor, driver| Tree::linux().card(vendor, driver).driver("radeon");
    with("0x1a03", Some("ast")).assert(Api::Vulkan, "no adapter: this machine shows no GPU", "firmware");
    with("0x1002", Some("amdgpu")).assert(Api::Cuda, "this machine shows no NVIDIA GPU", "firmware");
    with("0x1002", None).assert(Api::Vulkan, "has no kernel driver", "Secure Boot");
    with("0x1002", Some("vfio-pci")).assert(Api::Vulkan, "for virtual machines by vfio-pci", "bind it");
    with("0x1002", Some("amdgpu")).assert(Api::Vulkan, "has no render node in /dev/dri", "dmesg");
    with("0x10de", Some("nouveau")).assert(Api::Cuda, "nouveau, which has no CUDA", "NVIDIA's own kernel driver");
    with("0x10de", Some("nvidia")).assert(Api::Cuda, "the driver lists none", "nvidia-smi");
}

#[test]
fn a_device_file_that_this_user_may_not_open_names_the_group_to_join() {
    let tree = Tree::radeon().file("dev/nvidiactl", "");
    let (node, control) = (tree.path("dev/dri/renderD128"), tree.path("dev/nvidiactl"));
    let owner = fs::metadata(&node).unwrap();
    if owner.uid() == 0 {
        return rerun_without_roots_rights();
    }
    // The owner's own bits count, even for a member of the group.
    fs::set_permissions(&node, Permissions::from_mode(0o060)).unwrap();
    fs::set_permissions(&control, Permissions::from_mode(0o000)).unwrap();
    let tree = tree.file("etc/group", &format!("root:x:0:\nrender:x:{}:\n", owner.gid())).listing(software());
    let problem = format!("backend: this user has no permission to open the render node {}", node.display());
    tree.assert(Api::Vulkan, &problem, "usermod -aG render");
    tree.assert(Api::Cuda, &format!("to open the device file {}", control.display()), "administrator");
    tree.file(".dockerenv", "").assert(Api::Vulkan, &problem, &format!("--group-add {}", owner.gid()));
}

#[test]
fn other_jobs_cards_are_no_fault_while_one_card_opens() {
    let tree = Tree::linux().file("dev/nvidiactl", "").file("dev/nvidia0", "").file("dev/nvidia1", "");
    if fs::metadata(tree.path("dev")).unwrap().uid() == 0 {
        return rerun_without_roots_rights();
    }
    fs::set_permissions(tree.path("dev/nvidia0"), Permissions::from_mode(0o000)).unwrap();
    tree.assert(Api::Cuda, "the driver lists none", "nvidia-smi");
    fs::set_permissions(tree.path("dev/nvidia1"), Permissions::from_mode(0o000)).unwrap();
    tree.assert(Api::Cuda, "dev/nvidia0", "ask for the GPU");
}

/// Runs the current test again as another user, since root may open any file.
fn rerun_without_roots_rights() {
    const NOBODY: u32 = 65534;
    // The link in `/proc` is used because that user may have no access to the folder that holds this binary.
    let mut command = Command::new("/proc/self/exe");
    if let Err(fault) = crate::tests::rerun(command.env_remove("TMPDIR").uid(NOBODY).gid(NOBODY)) {
        crate::tests::skip(&format!("root cannot start a process as another user here: {fault}"));
    }
}

#[test]
fn windows_and_macos_get_causes_of_their_own() {
    let warp = Adapter { api: Api::Dx12, ..software() };
    Tree::of("windows").listing(warp).assert(Api::Dx12, "backend: no GPU has a driver for DX12", "Device Manager");
    Tree::of("windows").assert(Api::Vulkan, "no adapter: no GPU has a driver for Vulkan", "maker's own driver");
    Tree::of("windows").assert(Api::Cuda, "the driver lists none", "nvidia-smi");
    Tree::of("macos").assert(Api::Metal, "virtual machines and sandboxes", "outside them");
}
