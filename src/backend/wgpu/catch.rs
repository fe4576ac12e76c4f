//! Catches the errors that wgpu raises during this thread's calls.
//!
//! Error scopes are the usual way, but wgpu keeps an entry for each thread that ever opened one, for as long as the
//! device lives. So on our own devices, the uncaptured-error handler passes each error to a thread-local catcher.
//! Scopes are used only on an app's device, whose handler belongs to the app.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use wgpu::Error;

struct Catcher {
    device: usize,
    caught: Option<Error>,
}

thread_local! {
    /// `ManuallyDrop` gives this no destructor, so it stays usable for a device that is dropped while its thread exits.
    static CATCHER: Cell<ManuallyDrop<Option<Catcher>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

fn replace(catcher: Option<Catcher>) -> Option<Catcher> {
    ManuallyDrop::into_inner(CATCHER.replace(ManuallyDrop::new(catcher)))
}

/// Restores the catcher of an enclosing call when dropped, even if one of the app's callbacks panics.
struct Outer(Option<Catcher>);

impl Drop for Outer {
    fn drop(&mut self) {
        replace(self.0.take());
    }
}

/// Runs `calls`, and also returns the first error that the handler of `device` passes to [`offer`] meanwhile.
pub(super) fn by_handler<T>(device: usize, calls: impl FnOnce() -> T) -> (T, Option<Error>) {
    let _outer = Outer(replace(Some(Catcher { device, caught: None })));
    (calls(), replace(None).and_then(|catcher| catcher.caught))
}

/// Passes an error to this thread's catcher. Returns the error if the thread is not catching errors of `device`.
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

/// Runs `calls` inside error scopes, and also returns an error that they caught, if any.
pub(super) fn by_scopes<T>(device: &wgpu::Device, calls: impl FnOnce() -> T) -> (T, Option<Error>) {
    use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
    let scopes = [Validation, Internal, OutOfMemory].map(|filter| device.push_error_scope(filter));
    let value = calls();
    (value, scopes.into_iter().rev().fold(None, |first, scope| first.or(pollster::block_on(scope.pop()))))
}
