//! Whole machines that users have: the order of their GPUs, the merging of APIs, and ids saved on them.

use super::*;

/// Each id must open its own adapter, in whatever order the drivers list them.
fn assert_ids_hold(adapters: &[Adapter]) {
    let reversed: Vec<Adapter> = adapters.iter().rev().cloned().collect();
    assert_eq!(listing(&reversed), listing(adapters));
    assert_eq!(ids(&reversed), ids(adapters));
    for entry in enumeration(adapters, &Environment::default()).entries {
        if entry.info.api != Api::Cuda || cfg!(feature = "cuda") {
            let (_, reason) = pick(&reversed, &entry.info.id).unwrap();
            assert_eq!(reason, format!("{} was asked for by name", entry.info.selector));
        }
    }
}

#[test]
fn a_laptop_prefers_its_discrete_gpu_and_keeps_the_other_when_that_is_off() {
    let (small, big) = (integrated("small", "00"), card("big", "01"));
    let warp = through(Api::Dx12, software());
    let adapters = [through(Api::Dx12, small.clone()), small, through(Api::Dx12, big.clone()), big, warp];
    assert_eq!(
        listing(&adapters),
        ["0 vulkan:0 big", "0 dx12:0 big", "1 vulkan:1 small", "1 dx12:1 small", "- dx12:2 soft"]
    );
    assert_eq!(pick(&adapters, "auto").unwrap().0, "big");
    assert_ids_hold(&adapters);
    let (saved, on_battery) = (ids(&adapters), &adapters[..2]);
    assert_eq!(pick(on_battery, "auto").unwrap().0, "small");
    assert_eq!(pick(on_battery, &saved[2]).unwrap().0, "small");
    assert_eq!(pick(on_battery, &saved[0]).unwrap_err().kind(), ErrorKind::DeviceUnavailable);
}

const BUSES: [&str; 8] = ["07", "0f", "47", "4e", "87", "90", "b7", "bd"];

/// Eight cards of one name, each through CUDA and Vulkan, listed out of order.
fn server() -> Vec<Adapter> {
    [5, 2, 7, 0, 3, 6, 1, 4].into_iter().flat_map(|at| [card("A100", BUSES[at]), cuda(at, "A100", BUSES[at])]).collect()
}

#[test]
fn eight_identical_cards_have_eight_indices_in_address_order() {
    let both = |at| [format!("{at} cuda:{at} A100"), format!("{at} vulkan:{at} A100")];
    assert_eq!(listing(&server()), (0..8).flat_map(both).collect::<Vec<_>>());
    let both = |bus| [format!("cuda/a100@0000:{bus}:00.0"), format!("vulkan/10de-2684@0000:{bus}:00.0")];
    assert_eq!(ids(&server()), BUSES.into_iter().flat_map(both).collect::<Vec<_>>());
    assert_ids_hold(&server());
}

#[test]
fn a_removed_card_moves_later_indices_down_and_no_id() {
    let (mut saved, mut adapters) = (ids(&server()), server());
    adapters.retain(|adapter| adapter.address.as_deref() != Some("0000:47:00.0"));
    for gone in saved.drain(4..6) {
        assert_eq!(pick(&adapters, &gone).unwrap_err().kind(), ErrorKind::DeviceUnavailable);
    }
    assert_eq!(ids(&adapters), saved);
    assert_eq!(listing(&adapters)[4..6], ["2 cuda:2 A100", "2 vulkan:2 A100"]);
    assert_ids_hold(&adapters);
}

#[test]
fn one_card_under_three_apis_is_one_gpu_with_three_ids() {
    let adapters = [through(Api::Dx12, card("RTX", "01")), card("RTX", "01"), cuda(0, "RTX", "01")];
    assert_eq!(listing(&adapters), ["0 cuda:0 RTX", "0 vulkan:0 RTX", "0 dx12:0 RTX"]);
    assert!(pick(&adapters, "auto").unwrap().1.contains("through CUDA"));
    assert!(pick(&adapters, "1").unwrap_err().to_string().contains("the last GPU is 0"));
    assert_ids_hold(&adapters);
}

#[test]
fn software_adapters_alone_are_not_merged_and_open_only_by_name() {
    let adapters = [software(), through(Api::Dx12, software())];
    assert_eq!(listing(&adapters), ["- vulkan:0 soft", "- dx12:0 soft"]);
    assert_eq!(["auto", "0", "dx12"].map(|selector| pick(&adapters, selector).unwrap().0), ["cpu", "cpu", "soft"]);
    assert_eq!(pick(&adapters, "gpu").unwrap_err().kind(), ErrorKind::DeviceUnavailable);
    assert_ids_hold(&adapters);
}

#[test]
fn with_no_adapter_a_saved_id_fails_and_a_list_goes_on_to_the_cpu() {
    let saved = ids(&[card("a", "01")]).remove(0);
    assert!(listing(&[]).is_empty());
    for selector in ["gpu", "vulkan", &saved] {
        assert_eq!(pick(&[], selector).unwrap_err().kind(), ErrorKind::DeviceUnavailable);
    }
    for selector in ["auto", "3", &format!("{saved},auto")] {
        assert_eq!(pick(&[], selector).unwrap().0, "cpu");
    }
}
