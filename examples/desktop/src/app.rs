//! The frame loop: it advances the simulation, draws the simulation's buffer, and draws the controls over that.

use std::sync::Arc;
use std::time::Instant;

use wgtensor::Device;
use winit::dpi::LogicalSize;
use winit::event::WindowEvent;
use winit::event_loop::ActiveEventLoop;
use winit::window::Window;

use crate::Result;
use crate::field_painter::FieldPainter;
use crate::gpu::Gpu;
use crate::menu::Menu;
use crate::simulation::{HEIGHT, Simulation, WIDTH};
use crate::ui_painter::UiPainter;

pub struct App {
    simulation: Simulation,
    menu: Menu,
    /// The last thing that went wrong.
    problem: Option<String>,
    frames: u64,
    last_frame: Instant,
    /// The time per frame, smoothed over the last few frames.
    frame_ms: f64,
    field_painter: FieldPainter,
    ui_painter: UiPainter,
    ui: egui_winit::State,
    gpu: Gpu,
    window: Arc<Window>,
}

impl App {
    pub fn open(event_loop: &ActiveEventLoop) -> Result<Self> {
        let size = LogicalSize::new(2 * WIDTH as u32, 2 * HEIGHT as u32);
        let window = Arc::new(
            event_loop.create_window(Window::default_attributes().with_title("wgtensor").with_inner_size(size))?,
        );
        let gpu = Gpu::open(window.clone())?;
        let shared = Device::builder().open_wgpu(gpu.device.clone(), gpu.queue.clone())?;
        let mut app = Self {
            simulation: Simulation::new(0, &shared)?,
            menu: Menu::new(shared),
            problem: None,
            frames: 0,
            last_frame: Instant::now(),
            frame_ms: 0.0,
            field_painter: FieldPainter::new(&gpu),
            ui_painter: UiPainter::new(&gpu),
            ui: egui_winit::State::new(egui::Context::default(), egui::ViewportId::ROOT, &window, None, None, None),
            gpu,
            window,
        };
        if let Some(choice) = Menu::saved_choice() {
            app.choose(choice);
        }
        Ok(app)
    }

    pub fn handle(&mut self, event: &WindowEvent) -> Result<()> {
        let _ = self.ui.on_window_event(&self.window, event);
        match event {
            WindowEvent::Resized(size) => self.gpu.resize([size.width, size.height]),
            WindowEvent::RedrawRequested => self.frame()?,
            _ => {}
        }
        self.window.request_redraw();
        Ok(())
    }

    /// Moves the simulation to the chosen device. If that device does not open, as when its card was removed, the
    /// current one stays in use.
    fn choose(&mut self, choice: String) {
        self.problem = match self.menu.open(&choice).and_then(|device| self.simulation.move_to(&device)) {
            Ok(()) => self.menu.remember(choice).err().map(|error| format!("the choice was not saved: {error}")),
            Err(error) => Some(error.to_string()),
        };
    }

    /// On the window's own device `to_device` does nothing, so the picture never leaves the GPU.
    fn next_picture(&mut self) -> wgtensor::Result<wgpu::Buffer> {
        self.simulation.advance()?;
        self.simulation.picture()?.to_device(&self.menu.shared)?.to_wgpu_buffer()
    }

    fn frame(&mut self) -> Result<()> {
        let picture = self.next_picture().or_else(|error| {
            self.problem = Some(error.to_string());
            self.menu.reset();
            self.simulation = Simulation::new(self.frames, &self.menu.shared)?;
            self.next_picture()
        })?;
        let ms = std::mem::replace(&mut self.last_frame, Instant::now()).elapsed().as_secs_f64() * 1e3;
        self.frames += 1;
        self.frame_ms += (ms - self.frame_ms) / self.frames.min(20) as f64;

        let (context, input) = (self.ui.egui_ctx().clone(), self.ui.take_egui_input(&self.window));
        let mut output = context.run_ui(input, |ui| {
            let window = egui::Window::new("Gray-Scott").resizable(false).collapsible(false);
            window.show(ui.ctx(), |ui| self.controls(ui));
        });
        self.ui.handle_platform_output(&self.window, output.platform_output);
        self.ui_painter.update(&self.gpu, &mut output.textures_delta);
        let primitives = context.tessellate(output.shapes, output.pixels_per_point);
        self.gpu.frame(|gpu, pass| {
            self.field_painter.draw(gpu, pass, &picture);
            self.ui_painter.draw(gpu, pass, primitives, output.pixels_per_point);
        })
    }

    fn controls(&mut self, ui: &mut egui::Ui) {
        let is_shared = self.simulation.device() == &self.menu.shared;
        let path = if is_shared { "drawn straight from the tensor's buffer" } else { "copied to the window's device" };
        ui.label(format!("{:.1} ms a frame, {path}", self.frame_ms));
        ui.horizontal(|ui| {
            if ui.button("Restart").clicked() {
                match Simulation::new(self.frames, self.simulation.device()) {
                    Ok(simulation) => self.simulation = simulation,
                    Err(error) => self.problem = Some(error.to_string()),
                }
            }
            if let Some(choice) = self.menu.show(ui) {
                self.choose(choice);
            }
        });
        if let Some(problem) = &self.problem {
            ui.colored_label(ui.visuals().error_fg_color, problem);
        }
    }
}
