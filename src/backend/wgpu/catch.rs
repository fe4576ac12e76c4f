//! Catching the errors that wgpu raises while this thread calls it.
//!
//! wgpu keeps an entry for each thread that ever opened an error scope, for as long as its device lives. So scopes serve
//! only on an app's device, whose handler is not ours to set.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use wgpu::Error;

struct Catcher {
    device: usize,
    caught: Option<Error>,
}

thread_local! {
    /// It has no destructor, so it is still there for a device that is dropped as its thread ends.
    static CATCHER: Cell<ManuallyDrop<Option<Catcher>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn replace(catcher: Option<Catcher>) -> Option<Catcher> {
    ManuallyDrop::into_inner(CATCHER.replace(ManuallyDrop::new(catcher)))
}

/// Puts back the catcher of an outer call, also if a callback of the app's panics.
struct Outer(Option<Catcher>);

impl Drop for Outer {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}

/// The first error that the handler of the device with this key [`offer`]s during `calls`.
pub(super) fn by_handler<T>(device: usize, calls: impl FnOnce() -> T) -> (T, Option<Error>) {
    let _outer = Outer(replace(Some(Catcher { device, caught: None })));
    (calls(), replace(None).and_then(|catcher| catcher.caught))
}

/// Gives the error back unless this thread is catching those of the device.
pub(super) fn offer(device: usize, fault: Error) -> Option<Error> {
    let mut current = replace(None);
    let uncaught = match &mut current {
        Some(catcher) if catcher.device == device => {
            catcher.caught.get_or_insert(fault);
            None
        }
        _ => Some(fault),
    };
    replace(current);
    uncaught
}

pub(super) fn by_scopes<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> (T, Option<Error>) {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let value = calls();
    (value, scopes.into_iter().rev().fold(None, |first, scope| first.or(pollster::block_on(scope.pop()))))
}
