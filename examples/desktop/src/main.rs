//! A reaction and diffusion simulation in a window, drawn straight from a tensor's buffer.
//!
//! ```sh
//! cargo run --release --manifest-path examples/desktop/Cargo.toml
//! ```

mod app;
mod field_painter;
mod gpu;
mod menu;
mod simulation;
mod ui_painter;

use std::process::ExitCode;

use winit::application::ApplicationHandler;
use winit::event::WindowEvent;
use winit::event_loop::{ActiveEventLoop, EventLoop};
use winit::window::WindowId;

use crate::app::App;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Adapts [`App`] to winit's event loop. It holds `None` until the window system is ready, and an error once the app
/// has failed.
struct Shell(Result<Option<App>>);

impl ApplicationHandler for Shell {
    fn resumed(&mut self, event_loop: &ActiveEventLoop) {
        if let Ok(None) = self.0 {
            self.0 = App::open(event_loop).map(Some);
        }
    }

    fn window_event(&mut self, event_loop: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        if event == WindowEvent::CloseRequested {
            event_loop.exit();
        } else if let Ok(Some(app)) = &mut self.0
            && let Err(error) = app.handle(&event)
        {
            self.0 = Err(error);
        }
    }

    fn about_to_wait(&mut self, event_loop: &ActiveEventLoop) {
        if self.0.is_err() {
            event_loop.exit();
        }
    }

    /// Drops the app, because its window must be destroyed before the event loop is.
    fn exiting(&mut self, _: &ActiveEventLoop) {
        if let Ok(app) = &mut self.0 {
            *app = None;
        }
    }
}

fn run() -> Result<()> {
    let mut shell = Shell(Ok(None));
    EventLoop::new()?.run_app(&mut shell)?;
    shell.0.map(drop)
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
