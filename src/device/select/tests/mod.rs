//! Tests the enumeration and the picker on mock machines.

mod machines;

use super::causes::{Cause, Host};
use super::cuda::CudaState;
use super::enumeration::{Enumeration, Enumerator};
use super::environment::Environment;
use super::picker::{Candidate, Picker};
use super::selector::Selector;
use super::{Api, DeviceKind};
use crate::backend::adapter::Adapter;
use crate::error::error;
use crate::{ErrorKind, Result};

pub(super) fn card(name: &str, address: &str) -> Adapter {
    Adapter {
        slot: 0,
        api: Api::Vulkan,
        kind: DeviceKind::Discrete,
        name: name.into(),
        driver: "native".into(),
        driver_version: "1.0".into(),
        layered: false,
        model: (0x10de, 0x2684),
        address: (!address.is_empty()).then(|| format!("0000:{address}:00.0")),
        memory: None,
    }
}

fn integrated(name: &str, address: &str) -> Adapter {
    Adapter { kind: DeviceKind::Integrated, model: (0x8086, 0x46a6), ..card(name, address) }
}

pub(super) fn software() -> Adapter {
    Adapter { kind: DeviceKind::Software, model: (0x10005, 0), driver: "llvmpipe".into(), ..card("soft", "") }
}

fn dozen(name: &str) -> Adapter {
    Adapter { driver: "Dozen".into(), layered: true, ..card(name, "") }
}

fn through(api: Api, adapter: Adapter) -> Adapter {
    Adapter { api, ..adapter }
}

fn enumeration(adapters: &[Adapter], environment: &Environment) -> Enumeration {
    let cuda = match adapters.iter().any(|adapter| adapter.api == Api::Cuda) {
        true => CudaState::Working,
        false => CudaState::Failed(Cause::new("its driver is missing", "install it")),
    };
    Enumeration::new(vec![Api::Vulkan, Api::Dx12], cuda, adapters.to_vec(), environment)
}

/// Each entry as `index selector name`.
fn listing_in(adapters: &[Adapter], environment: &Environment) -> Vec<String> {
    let infos = enumeration(adapters, environment).entries.into_iter().map(|entry| entry.info);
    let index = |index: Option<usize>| index.map_or("-".into(), |index| index.to_string());
    infos.map(|info| format!("{} {} {}", index(info.index), info.selector, info.name)).collect()
}

fn listing(adapters: &[Adapter]) -> Vec<String> {
    listing_in(adapters, &Environment::default())
}

fn ids(adapters: &[Adapter]) -> Vec<String> {
    let entries = enumeration(adapters, &Environment::default()).entries;
    entries.into_iter().map(|entry| entry.info.id).collect()
}

/// The name of what opens, and the reason. An adapter named `broken` does not open.
fn pick_in(adapters: &[Adapter], environment: &Environment, text: &str) -> Result<(String, String)> {
    let picker = Picker {
        adapters: Enumerator::mock(environment, enumeration(adapters, environment)),
        open: |candidate: Candidate| match candidate {
            Candidate::Cpu => Ok("cpu".to_owned()),
            Candidate::Gpu(entry) if entry.info.name == "broken" => Err(error!(DeviceLost, "it hung")),
            Candidate::Gpu(entry) => Ok(entry.info.name.clone()),
        },
        host: Host::empty("windows", "".as_ref()),
    };
    picker.first_of(&Selector::parse_list("open", text)?)
}

fn pick(adapters: &[Adapter], text: &str) -> Result<(String, String)> {
    pick_in(adapters, &Environment::default(), text)
}

#[test]
fn a_card_under_its_own_driver_and_under_dozen_has_one_index() {
    let adapters = [dozen("layered"), card("own", "01")];
    assert_eq!(listing(&adapters), ["0 vulkan:0 own", "0 vulkan:1 layered"]);
    assert_eq!(pick(&adapters, "auto").unwrap().0, "own");
}

#[test]
fn like_cards_at_two_addresses_have_two_indices_in_address_order() {
    assert_eq!(listing(&[card("b", "41"), card("a", "0a")]), ["0 vulkan:0 a", "1 vulkan:1 b"]);
}

#[test]
fn like_cards_from_one_driver_with_no_address_have_two_indices_and_two_ids() {
    let adapters = [card("twin", ""), card("twin", "")];
    assert_eq!(listing(&adapters), ["0 vulkan:0 twin", "1 vulkan:1 twin"]);
    assert_eq!(ids(&adapters), ["vulkan/10de-2684", "vulkan/10de-2684+1"]);
}

#[test]
fn twins_that_dx12_gives_one_address_are_two_cards_under_every_api() {
    let twin = through(Api::Dx12, card("twin", "01"));
    let adapters = [twin.clone(), twin, dozen("c"), dozen("d"), card("a", "01"), card("b", "02")];
    assert_eq!(
        listing(&adapters),
        ["0 vulkan:0 a", "0 dx12:0 twin", "0 vulkan:2 c", "1 vulkan:1 b", "1 dx12:1 twin", "1 vulkan:3 d"]
    );
}

#[test]
fn discrete_comes_before_integrated_and_software_has_no_index() {
    let adapters = [software(), integrated("small", "00"), card("big", "01")];
    assert_eq!(listing(&adapters), ["0 vulkan:0 big", "1 vulkan:1 small", "- vulkan:2 soft"]);
    let allowing = Environment { allow_software: true, ..Environment::default() };
    assert_eq!(listing_in(&adapters, &allowing)[2], "2 vulkan:2 soft");
}

#[test]
fn an_id_outlives_other_cards_and_a_driver_update_but_not_its_own_card() {
    let id = ids(&[card("a", "01"), card("b", "02")]).remove(1);
    let updated = Adapter { driver_version: "2.0".into(), ..card("renamed", "02") };
    assert_eq!(pick(&[card("b", "02")], &id).unwrap().0, "b");
    assert_eq!(pick(&[card("new", "00"), card("a", "01"), updated], &id).unwrap().0, "renamed");
    let fault = pick(&[card("a", "01"), card("c", "03")], &id).unwrap_err();
    assert_eq!(fault.kind(), ErrorKind::DeviceUnavailable);
    assert!(fault.to_string().contains(&id), "{fault}");
}

#[test]
fn visible_devices_are_renumbered_through_every_api() {
    let mut adapters = vec![card("a", "01"), card("b", "02"), card("c", "03")];
    adapters.extend(adapters.clone().into_iter().map(|adapter| through(Api::Dx12, adapter)));
    let hiding = Environment { visible: Some(vec![2, 7, 0]), ..Environment::default() };
    assert_eq!(listing_in(&adapters, &hiding), ["0 vulkan:0 c", "0 dx12:0 c", "1 vulkan:1 a", "1 dx12:1 a"]);
    for hidden in ["2", "dx12:2", &ids(&adapters)[2]] {
        let fault = pick_in(&adapters, &hiding, hidden).unwrap_err().to_string();
        assert!(fault.contains("WGTENSOR_VISIBLE_DEVICES hides 1"), "{fault}");
    }
}

#[test]
fn auto_tries_a_cards_other_apis_then_other_cards_then_the_cpu_and_says_so() {
    let adapters = [card("broken", "01"), integrated("small", "00"), through(Api::Dx12, card("big", "01"))];
    for (count, expected) in [(3, "big"), (2, "small"), (1, "cpu")] {
        let (name, reason) = pick(&adapters[..count], "auto").unwrap();
        assert_eq!(name, expected);
        assert!(reason.contains("vulkan:0 (broken) failed: it hung"), "{reason}");
    }
}

#[test]
fn a_device_asked_for_by_name_is_never_substituted() {
    let adapters = [card("broken", "01"), card("fine", "02")];
    for selector in ["0", "gpu", "gpu:0", "vulkan", &ids(&adapters)[0]] {
        let fault = pick(&adapters, selector).unwrap_err();
        assert_eq!(fault.kind(), ErrorKind::DeviceUnavailable);
        assert!(fault.to_string().contains("it hung"), "{fault}");
    }
}

#[test]
fn with_no_gpu_the_reason_names_each_api() {
    let (name, reason) = pick(&[software()], "auto").unwrap();
    assert_eq!(name, "cpu");
    assert!(reason.contains("Vulkan has only the software adapter soft"), "{reason}");
    assert!(reason.contains("DX12 has no adapter"), "{reason}");
}

#[test]
fn the_cpu_by_name_needs_no_enumeration() {
    let environment = Environment { require_gpu: true, ..Environment::default() };
    let picker = Picker {
        adapters: Enumerator::new(&environment),
        open: |candidate: Candidate| Ok(matches!(candidate, Candidate::Cpu)),
        host: Host::empty("windows", "".as_ref()),
    };
    let selectors = Selector::parse_list("open", "cpu,cuda:0,gpu").unwrap();
    assert!(picker.first_of(&selectors).unwrap().0);
    assert!(!picker.adapters.has_loaded_a_driver());
}

fn cuda(ordinal: usize, name: &str, address: &str) -> Adapter {
    Adapter { slot: ordinal, api: Api::Cuda, model: (0, 0), ..card(name, address) }
}

#[test]
fn cudas_cards_come_first_and_have_the_same_indices_without_the_other_drivers() {
    let other_maker = Adapter { model: (0x1002, 0x744c), ..card("amd", "01") };
    let cudas = [cuda(0, "b", "41"), cuda(1, "a", "21")];
    let all = [&[other_maker, card("a", "21"), card("b", "41")], &cudas[..]].concat();
    assert_eq!(listing(&all), ["0 cuda:1 a", "0 vulkan:0 a", "1 cuda:0 b", "1 vulkan:1 b", "2 vulkan:2 amd"]);
    assert_eq!(listing(&cudas), ["0 cuda:1 a", "1 cuda:0 b"]);
}

fn cuda_shows(list: &str) -> Environment {
    Environment { cuda_visible: Some(list.into()), ..Environment::default() }
}

#[test]
fn a_card_has_one_index_with_cuda_first_and_keeps_cudas_own_number() {
    let adapters = [
        card("slow", "01"),
        card("fast", "02"),
        through(Api::Dx12, card("fast", "02")),
        cuda(0, "fast", "02"),
        cuda(1, "slow", "01"),
    ];
    assert_eq!(
        listing(&adapters),
        ["0 cuda:1 slow", "0 vulkan:0 slow", "1 cuda:0 fast", "1 vulkan:1 fast", "1 dx12:0 fast"]
    );
}

#[test]
fn cuda_and_dozen_reach_one_card_under_wsl() {
    let adapters = [dozen("D3D12 (RTX 3060 Ti)"), dozen("D3D12 (RTX 3060)"), cuda(0, "RTX 3060", "01")];
    assert_eq!(
        listing(&adapters),
        ["0 cuda:0 RTX 3060", "0 vulkan:0 D3D12 (RTX 3060)", "1 vulkan:1 D3D12 (RTX 3060 Ti)"]
    );
}

#[test]
fn the_reason_says_why_cuda_was_passed_over() {
    let (name, reason) = pick(&[cuda(0, "broken", "01"), card("fine", "01")], "auto").unwrap();
    assert_eq!(name, "fine");
    assert!(reason.contains("cuda:0 (broken) failed: it hung"), "{reason}");
    for adapters in [&[card("fine", "01")][..], &[]] {
        let (_, reason) = pick(adapters, "auto").unwrap();
        assert!(reason.contains("CUDA was passed over (its driver is missing; install it)"), "{reason}");
    }
}

#[test]
fn a_card_that_cuda_hides_is_hidden_from_every_api_and_other_makers_cards_are_not() {
    let twin = through(Api::Dx12, card("twin", "01"));
    let adapters =
        [card("twin", "01"), card("twin", "02"), twin.clone(), twin, integrated("small", "00"), cuda(0, "twin", "02")];
    assert_eq!(listing_in(&adapters, &cuda_shows("1")), ["0 cuda:0 twin", "0 vulkan:0 twin", "1 vulkan:1 small"]);
    let fault = pick_in(&adapters, &cuda_shows("1"), "vulkan/10de-2684@0000:01:00.0").unwrap_err();
    assert!(fault.to_string().contains("CUDA_VISIBLE_DEVICES hides 1"), "{fault}");
}

#[test]
fn without_cudas_driver_a_card_is_shown_only_if_the_list_surely_names_it() {
    let twins = [card("a", "01"), card("b", "02")];
    let unlike = [card("a", "01"), Adapter { model: (0x10de, 1), ..card("b", "02") }];
    let both = &["0 vulkan:0 a", "1 vulkan:1 b"][..];
    for (adapters, list, expected) in [
        (&twins, "", &[][..]),
        (&twins, "-1", &[]),
        (&twins, "1", &["0 vulkan:0 b"]),
        (&twins, "0,7,1", &["0 vulkan:0 a"]),
        (&twins, "GPU-8932f937", &[]),
        (&twins, "GPU-8932f937,GPU-11d2e0a4", both),
        (&unlike, "1", &[]),
        (&unlike, "1,0", both),
    ] {
        assert_eq!(listing_in(adapters, &cuda_shows(list)), expected, "{list:?}");
    }
    let in_pci_order = Environment { cuda_in_pci_order: true, ..cuda_shows("1") };
    assert_eq!(listing_in(&unlike, &in_pci_order), ["0 vulkan:0 b"]);
}
