//! `load_safetensors` of a file or of an index, and `save_safetensors` of what loads.

#![no_main]

use wgtensor::io::{load_safetensors, save_safetensors};
use wgtensor_fuzz::{DEVICE, check_round_trip, file};

macro_rules! copy_fixture {
    ($name:literal) => {
        file($name, include_bytes!(concat!("../../tests/files/fixtures/", $name)))
    };
}

libfuzzer_sys::fuzz_target!(
    init: {
        copy_fixture!("sharded-00001-of-00002.safetensors");
        copy_fixture!("sharded-00002-of-00002.safetensors");
    },
    |data: &[u8]| {
        let is_index = data.starts_with(b"{") && !data.contains(&0);
        let path = file(if is_index { "index.json" } else { "x.safetensors" }, data);
        check_round_trip(&path, |path| load_safetensors(path, &DEVICE), |path, tensors| save_safetensors(path, tensors));
    }
);
