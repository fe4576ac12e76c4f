//! Assertions and a logger that the tests of devices share.

use std::fmt::Debug;
use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};
use wgtensor::{Device, ErrorKind, Tensor};

/// Asserts that a simple op on the device gives the right answer.
#[track_caller]
pub fn assert_computes(device: &Device) {
    let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], [3], device).unwrap();
    assert_eq!(x.add(&x).unwrap().to_vec::<f32>().unwrap(), [2.0, 4.0, 6.0]);
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: wgtensor::Result<T>, kind: ErrorKind, parts: &[&str]) {
    let fault = outcome.unwrap_err();
    assert_eq!(fault.kind(), kind, "{fault}");
    assert_mentions(&fault.to_string(), parts);
}

/// A logger that keeps what the library logs. Only a child process can install it, since the harness has its own.
pub struct Logged(Mutex<Vec<(Level, String)>>);

impl Logged {
    pub fn from_now_on() -> &'static Self {
        static LOGGED: Logged = Logged(Mutex::new(Vec::new()));
        log::set_logger(&LOGGED).unwrap();
        log::set_max_level(LevelFilter::Trace);
        &LOGGED
    }

    /// The messages at `level` or above, since the last call.
    pub fn take(&self, level: Level) -> Vec<String> {
        let records = std::mem::take(&mut *self.0.lock().unwrap()).into_iter();
        records.filter(|record| record.0 <= level).map(|record| record.1).collect()
    }
}

impl Log for Logged {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with("wgtensor")
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let message = record.args().to_string();
            self.0.lock().unwrap().push((record.level(), message));
        }
    }

    fn flush(&self) {}
}
