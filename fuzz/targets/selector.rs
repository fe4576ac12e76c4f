//! Fuzzes device selectors. This build has no GPU backend, so no driver is loaded.

#![no_main]

use wgtensor::{Api, Device, ErrorKind};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Device::builder().threads(1).open(text) {
        Ok(device) => assert_eq!(device.info().api, Api::Cpu),
        Err(error) => {
            assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::DeviceUnavailable), "{error:?}")
        }
    }
});
