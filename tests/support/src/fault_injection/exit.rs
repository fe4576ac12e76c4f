//! Exiting while a device is open, which it is in most programs. Some drivers crash then.

use std::cell::RefCell;
use std::pin::pin;
use std::task::{Context, Waker};
use std::thread;

use wgtensor::{DType, Device, Result, Tensor};

use super::Scenario;

/// One tensor is left in a thread-local, and another thread is dropping a device's last handle.
pub fn exit_with_tensors_about(scenario: &Scenario, with_work_in_flight: bool) -> Result<()> {
    thread_local!(static KEPT: RefCell<Option<Tensor>> = const { RefCell::new(None) });
    let ones = |device| Tensor::ones([64, 64], DType::F32, &device)?.eval();
    KEPT.set(Some(ones(Device::open(&scenario.selector)?)?));
    let last_handle = ones(scenario.open(Device::builder()))?;
    if with_work_in_flight {
        // This leaves the driver at work, and a thread waiting for it.
        let read = last_handle.matmul(&last_handle)?.to_vec_async::<f32>();
        drop(pin!(read).poll(&mut Context::from_waker(Waker::noop())));
        let x = last_handle.clone();
        thread::spawn(move || while x.matmul(&x).and_then(|y| y.to_vec::<f32>()).is_ok() {});
    }
    thread::spawn(move || drop(last_handle));
    std::process::exit(0)
}
