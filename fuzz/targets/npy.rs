//! `load_npy`, and `save_npy` of what loads.

#![no_main]

use wgtensor::io::{load_npy, save_npy};
use wgtensor_fuzz::{DEVICE, check_round_trip, file};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    check_round_trip(&file("x.npy", data), |path| load_npy(path, &DEVICE), |path, tensor| save_npy(path, tensor));
});
