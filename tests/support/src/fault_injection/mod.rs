//! Failures that an app built with `panic = "abort"` must survive, on any device.
//!
//! Each scenario runs in a process of its own, the program of [`aborting`](crate::aborting). Most make each allocation,
//! submission or wait of a small model fail in turn, and check the error and that the device still works or reopens.

mod concurrency;
mod exit;
mod fault;
pub mod heap;
mod leaks;
mod loss;
mod memory;
mod model;
mod process;
mod selection;

use std::fmt::Debug;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use wgtensor::{Device, DeviceBuilder, ErrorKind, Result};

use self::fault::Fault;

/// The program's entry point. Its first argument says what to run.
pub fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (first, rest) = arguments.split_first().expect("the first argument says what to run");
    match first.as_str() {
        "build-id" => {
            print!("{}", crate::aborting::build_id());
            Ok(())
        }
        "scenario" => run(rest),
        "no-driver" => selection::no_driver(),
        "lost" => selection::lost(rest),
        next => selection::passed_over_for(next, rest),
    }
}

/// `arguments` are the scenario's name, a selector, `short` or `full`, and the location of the driver's switch file if
/// the scenario makes the driver fail.
fn run(arguments: &[String]) -> Result<()> {
    let [name, selector, length, switch @ ..] = arguments else { panic!("too few arguments: {arguments:?}") };
    let scenario = &Scenario { selector: selector.clone(), is_full: length == "full" };
    let fault = || Fault::Driver(std::env::var(&switch[0]).unwrap() + switch.get(1).map_or("", String::as_str));
    match name.as_str() {
        "allocations" => memory::fail_each_allocation_of_a_model(scenario, &fault()),
        "blocks" => memory::fail_a_new_block_of_memory(scenario, &fault()),
        "host" => memory::fail_each_large_allocation_on_the_host(scenario),
        "limit" => memory::meet_the_limit_at_each_allocation(scenario),
        "overflow" => memory::refuse_shapes_that_overflow(scenario),
        "loss" => loss::lose_the_device_at_each_call(scenario, &fault()),
        "concurrency" => concurrency::share_a_device(scenario),
        "reopening" => leaks::open_and_drop_devices(scenario),
        "loops" => leaks::run_long_loops(scenario),
        "idle-exit" => exit::exit_with_tensors_about(scenario, false),
        "busy-exit" => exit::exit_with_tensors_about(scenario, true),
        "shaders" => leaks::compile_many_chains(scenario),
        _ => panic!("there is no scenario named {name}"),
    }
}

/// The device that a scenario runs on, and whether it runs its long form.
struct Scenario {
    selector: String,
    is_full: bool,
}

impl Scenario {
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
