//! What an app that aborts on a panic must survive, on any device. The `aborting_app.rs` of a suite runs one drill.
//!
//! They use only the library and `std`, since `rustc` alone builds that program.

#![allow(dead_code)] // A test binary has this for its allocator, and for the lints.

mod crowd;
mod exit;
mod fault;
pub mod heap;
mod leaks;
mod loss;
mod memory;
mod model;
mod process;

use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use wgtensor::{Device, DeviceBuilder, ErrorKind, Result};

use self::fault::Fault;

/// `arguments` are the drill's name, a selector, `short` or `full`, and the switch of a driver's fault if it takes one.
pub fn run(arguments: &[String]) -> Result<()> {
    let [name, selector, length, switch @ ..] = arguments else { panic!("too few arguments: {arguments:?}") };
    let drill = &Drill { selector: selector.clone(), is_full: length == "full" };
    let fault = || Fault::Driver(std::env::var(&switch[0]).unwrap() + switch.get(1).map_or("", String::as_str));
    match name.as_str() {
        "allocations" => memory::fail_each_allocation_of_a_model(drill, &fault()),
        "blocks" => memory::fail_a_new_block_of_memory(drill, &fault()),
        "host" => memory::fail_each_large_allocation_on_the_host(drill),
        "limit" => memory::meet_the_limit_at_each_allocation(drill),
        "overflow" => memory::refuse_shapes_that_overflow(drill),
        "loss" => loss::lose_the_device_at_each_call(drill, &fault()),
        "crowd" => crowd::share_a_device(drill),
        "reopening" => leaks::open_and_drop_devices(drill),
        "loops" => leaks::run_long_loops(drill),
        "idle-exit" => exit::exit_with_tensors_about(drill, false),
        "busy-exit" => exit::exit_with_tensors_about(drill, true),
        "shaders" => leaks::compile_many_chains(drill),
        _ => panic!("there is no drill named {name}"),
    }
}

struct Drill {
    selector: String,
    is_full: bool,
}

impl Drill {
    fn open(&self, builder: DeviceBuilder) -> Device {
        builder.open(&self.selector).unwrap()
    }

    fn is_on_the_cpu(&self) -> bool {
        self.selector == "cpu"
    }
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let fault = outcome.unwrap_err();
    assert_eq!(fault.kind(), kind, "{fault}");
    for part in parts {
        assert!(fault.to_string().contains(part), "{part:?} is not in {fault:?}");
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}
