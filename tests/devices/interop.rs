//! Tests running on an app's own wgpu device (`open_wgpu`), and passing buffers between the app and tensors in both
//! directions.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};

use test_support::checks::{assert_computes, assert_fails, assert_mentions};
use test_support::child::Test;
use test_support::machine::Machine;
use test_support::{Outcome, named};
use wgtensor::ErrorKind::{DeviceLost, DeviceMismatch, DeviceUnavailable, Index, InvalidArgument, Shape, Unsupported};
use wgtensor::ndarray::s;
use wgtensor::wgpu::{self, BufferUsages, Limits};
use wgtensor::{Attention, DType, Device, DeviceBuilder, DeviceKind, Fallback, Kernel, Tensor};

use crate::shim::Fault;

pub fn tests() -> [Test; 11] {
    named![
        the_app_reads_a_tensor_with_nothing_downloaded,
        a_buffer_that_the_app_holds_is_never_reused_or_written,
        a_tensor_from_a_buffer_keeps_its_values_whatever_the_app_does_next,
        a_buffer_that_cannot_be_read_is_refused_and_harms_no_other_work,
        a_bad_index_is_reported_before_the_app_can_draw_it,
        the_apps_handler_and_callback_stay_its_own_and_destroy_loses_the_device,
        a_device_that_the_driver_loses_is_lost_here_too,
        a_downlevel_device_runs_what_fits_and_falls_back_visibly_for_the_rest,
        a_device_that_cannot_serve_is_refused_with_the_cause,
        an_async_read_returns_while_the_gpu_is_busy_even_if_it_must_fall_back,
        the_thread_that_drops_the_last_handle_destroys_the_apps_device,
    ]
}

/// Plays the app that owns the wgpu device. It keeps wgpu's default error handler, which panics, so a validation error
/// that leaks from the library fails the test.
struct App {
    device: wgpu::Device,
    queue: wgpu::Queue,
}

impl App {
    fn with_limits(required_limits: Limits) -> Outcome<Self> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle());
        let adapter = pollster::block_on(instance.request_adapter(&Default::default()))?;
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
        Ok(Self { device, queue })
    }

    fn start() -> Outcome<(Self, Device)> {
        let app = Self::with_limits(Limits::default())?;
        let device = app.share(Device::builder())?;
        Ok((app, device))
    }

    fn share(&self, builder: DeviceBuilder) -> wgtensor::Result<Device> {
        builder.open_wgpu(self.device.clone(), self.queue.clone())
    }

    fn buffer(&self, size: u64, usage: BufferUsages, mapped_at_creation: bool) -> wgpu::Buffer {
        self.device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation })
    }

    fn upload<T: bytemuck::Pod>(&self, values: &[T]) -> wgpu::Buffer {
        let buffer = self.buffer(size_of_val(values) as u64, BufferUsages::STORAGE | BufferUsages::COPY_DST, false);
        self.queue.write_buffer(&buffer, 0, bytemuck::cast_slice(values));
        buffer
    }

    fn read(&self, buffer: &wgpu::Buffer, len: u64) -> Outcome<Vec<f32>> {
        let readback = self.buffer(4 * len, BufferUsages::MAP_READ | BufferUsages::COPY_DST, false);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, 0, &readback, 0, 4 * len);
        self.queue.submit([encoder.finish()]);
        readback.map_async(wgpu::MapMode::Read, .., Result::unwrap);
        self.device.poll(wgpu::PollType::wait_indefinitely())?;
        Ok(bytemuck::pod_collect_to_vec(&readback.get_mapped_range(..)?))
    }
}

fn the_app_reads_a_tensor_with_nothing_downloaded() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let (app, device) = App::start()?;
        assert_eq!(device.info().kind, DeviceKind::Software);
        assert_mentions(device.reason(), &["app's own"]);
        assert_eq!(Device::open(&device.info().id)?.info().name, device.info().name);
        let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0, 4.0], [2, 2], &device)?.mul(10)?;
        let buffer = x.to_wgpu_buffer()?;
        assert!(buffer.usage().contains(BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::VERTEX));
        assert_eq!(app.read(&buffer, 4)?, [10.0, 20.0, 30.0, 40.0]);
        assert_eq!(x.to_wgpu_buffer()?, buffer);
        assert_eq!(app.read(&x.transpose(0, 1)?.to_wgpu_buffer()?, 4)?, [10.0, 30.0, 20.0, 40.0]);
        assert_eq!(app.read(&x.narrow(0, 1, 1)?.to_wgpu_buffer()?, 2)?, [30.0, 40.0]);
        assert_eq!(device.stats().bytes_downloaded, 0);
        assert_fails(x.to_device(&Device::cpu())?.to_wgpu_buffer(), DeviceMismatch, &["to_wgpu_buffer", "cpu"]);
        Ok(())
    })
}

fn a_buffer_that_the_app_holds_is_never_reused_or_written() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let (app, device) = App::start()?;
        let filled = |value: f32| Tensor::from_slice(&[value; 2], [2], &device);
        let (mut assigned, mut updated) = (filled(1.0)?, filled(1.0)?);
        let held = [assigned.to_wgpu_buffer()?, updated.to_wgpu_buffer()?, filled(1.0)?.to_wgpu_buffer()?];
        assigned.assign(s![..], &filled(2.0)?)?;
        let source = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;
                      @compute @workgroup_size(1) fn main() { x[0] = 3.0; }";
        Kernel::from_wgsl(source, "main")?.launch(&device).update("x", &mut updated).run([1, 1, 1])?;
        let others = (0..8).map(|_| filled(4.0)).collect::<Result<Vec<_>, _>>()?;
        assert_eq!([assigned.to_vec::<f32>()?, updated.to_vec()?], [[2.0, 2.0], [3.0, 1.0]]);
        for buffer in &held {
            assert_eq!(app.read(buffer, 2)?, [1.0, 1.0]);
        }
        drop((assigned, updated, others));
        assert_eq!((device.stats().copies_on_write, device.stats().bytes_in_use), (2, 0));
        Ok(())
    })
}

fn a_tensor_from_a_buffer_keeps_its_values_whatever_the_app_does_next() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let app = App::with_limits(Limits { max_storage_buffer_binding_size: 1 << 16, ..Limits::default() })?;
        let device = app.share(Device::builder().fallback(Fallback::Deny))?;
        // Neither length is a multiple of 4, and the second buffer is larger than one binding may be.
        for len in [3, 40_001] {
            let values = Vec::from_iter(0..len as u32);
            let buffer = app.upload(&values);
            let next = Tensor::from_wgpu_buffer(buffer.clone(), [len], DType::U32, &device)?.add(1)?;
            app.queue.write_buffer(&buffer, 0, &[9; 4]);
            app.queue.submit([]);
            buffer.destroy();
            assert!(next.to_vec::<u32>()?.into_iter().eq(1..=len as u32));
        }
        let bytes = |len, dtype| Tensor::from_wgpu_buffer(app.upload(&[0_u8, 2, 255, 7]), [len], dtype, &device);
        assert_eq!(bytes(3, DType::U8)?.to_vec::<u8>()?, [0, 2, 255]);
        assert_eq!(bytes(3, DType::Bool)?.cast(DType::I32)?.to_vec::<i32>()?, [0, 1, 1]);
        assert!(bytes(0, DType::F32)?.is_empty());
        let doubles = Tensor::from_wgpu_buffer(app.upload(&[0.1_f64]), [], DType::F64, &device)?;
        assert_eq!(doubles.to_scalar::<f64>()?, 0.1);
        assert_eq!(device.stats().bytes_uploaded, 0);
        Ok(())
    })
}

fn a_buffer_that_cannot_be_read_is_refused_and_harms_no_other_work() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let ((app, device), (other_app, _)) = (App::start()?, App::start()?);
        let queued = Tensor::from_slice(&[1.0_f32, 2.0], [2], &device)?.sum(0)?;
        let import = |buffer| Tensor::from_wgpu_buffer(buffer, [4], DType::F32, &device);
        let destroyed = app.upload(&[0.0_f32; 4]);
        destroyed.destroy();
        assert_fails(import(app.upload(&[0.0_f32; 3])), Shape, &["from_wgpu_buffer", "16 bytes", "has 12"]);
        assert_fails(import(app.buffer(16, BufferUsages::VERTEX, false)), InvalidArgument, &["STORAGE"]);
        for buffer in [destroyed, app.buffer(16, BufferUsages::STORAGE, true), other_app.upload(&[0.0_f32; 4])] {
            assert_fails(import(buffer), InvalidArgument, &["of this device, unmapped and not destroyed"]);
        }
        assert_eq!(queued.to_scalar::<f32>()?, 3.0);
        Ok(())
    })
}

fn a_bad_index_is_reported_before_the_app_can_draw_it() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let (_app, device) = App::start()?;
        let indices = Tensor::from_slice(&[1_u32], [1], &device)?.add(6)?;
        let picked = Tensor::ones([2], DType::F32, &device)?.index_select(0, &indices)?;
        assert_fails(picked.to_wgpu_buffer(), Index, &["7"]);
        Ok(())
    })
}

fn the_apps_handler_and_callback_stay_its_own_and_destroy_loses_the_device() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let (app, heard) = (App::with_limits(Limits::default())?, Arc::new(Mutex::new(Vec::new())));
        let (on_error, on_loss) = (heard.clone(), heard.clone());
        app.device.on_uncaptured_error(Arc::new(move |_| on_error.lock().unwrap().push("error")));
        app.device.set_device_lost_callback(move |_, _| on_loss.lock().unwrap().push("lost"));
        let device = app.share(Device::builder())?;
        drop(app.buffer(16, BufferUsages::empty(), false));
        assert_computes(&device);

        let (x, buffer) = (Tensor::from_slice(&[1.0_f32, 2.0], [2], &device)?, app.upload(&[0_u32]));
        let (started, queued) = (x.sum(0)?.to_vec_async::<f32>(), x.sum(0)?);
        app.device.destroy();
        assert_fails(pollster::block_on(started), DeviceLost, &[]);
        assert_fails(queued.to_vec::<f32>(), DeviceLost, &[]);
        crate::faults::assert_all_lost(&x);
        assert_fails(x.to_wgpu_buffer(), DeviceLost, &[]);
        assert_fails(Tensor::from_wgpu_buffer(buffer, [1], DType::U32, &device), DeviceLost, &[]);
        assert_fails(app.share(Device::builder()), DeviceLost, &["open_wgpu"]);
        app.device.poll(wgpu::PollType::wait_indefinitely())?;
        drop((x, queued, device));
        assert_eq!(*heard.lock().unwrap(), ["error", "lost"]);
        Ok(())
    })
}

fn a_device_that_the_driver_loses_is_lost_here_too() -> Outcome {
    Machine::SHIM.run(|| {
        let (_app, device) = App::start()?;
        let x = Tensor::from_slice(&[1.0_f32, 2.0], [2], &device)?;
        Fault::Submit.start();
        assert_fails(x.sum(0)?.to_wgpu_buffer(), DeviceLost, &[]);
        crate::faults::assert_all_lost(&x);
        Ok(())
    })
}

fn a_downlevel_device_runs_what_fits_and_falls_back_visibly_for_the_rest() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let app = App::with_limits(Limits::downlevel_defaults())?;
        let (strict, device) = (app.share(Device::builder().fallback(Fallback::Deny))?, app.share(Device::builder())?);
        let mut total = Tensor::zeros([1, 2], DType::F32, &strict)?;
        for term in 1..=10_u8 {
            total = total.add(Tensor::from_slice(&[f32::from(term); 2], [1, 2], &strict)?)?;
        }
        assert_eq!(total.transpose(0, 1)?.matmul(&total)?.max(..)?.to_scalar::<f32>()?, 55.0 * 55.0);
        assert_fails(total.cast(DType::F64).and_then(|x| x.sqrt()), Unsupported, &["F64"]);

        // Four inputs and the output need five storage buffers, and a downlevel device allows four.
        let attend = |device| {
            let x = Tensor::from_slice(&[1.0_f32, 2.0], [1, 1, 2, 1], device)?;
            let mask = Tensor::from_slice(&[false, true], [2], device)?;
            x.attention(&x, &x, Attention::default().mask(&mask))?.to_vec::<f32>()
        };
        assert_eq!((attend(&device)?, device.stats().fallbacks), (vec![2.0, 2.0], 1));
        assert_fails(attend(&strict), Unsupported, &["only 4 buffers", "Limits::default()"]);
        Ok(())
    })
}

fn a_device_that_cannot_serve_is_refused_with_the_cause() -> Outcome {
    Machine::LAVAPIPE.run(|| {
        let (webgl, app) = (App::with_limits(Limits::downlevel_webgl2_defaults())?, App::start()?.0);
        assert_fails(webgl.share(Device::builder()), Unsupported, &["max_storage_buffers_per_shader_stage is 0"]);
        assert_fails(Device::builder().open_wgpu(app.device, webgl.queue), InvalidArgument, &["another device's"]);
        Ok(())
    })?;
    Machine::LAVAPIPE.with("WGTENSOR_REQUIRE_GPU", "1").run(|| {
        let app = App::with_limits(Limits::default())?;
        assert_fails(app.share(Device::builder()), DeviceUnavailable, &["software", "WGTENSOR_REQUIRE_GPU"]);
        assert_computes(&app.share(Device::builder().allow_software(true))?);
        Ok(())
    })
}

fn an_async_read_returns_while_the_gpu_is_busy_even_if_it_must_fall_back() -> Outcome {
    Machine::SHIM.run(|| {
        let (app, device) = App::start()?;
        let x = Tensor::from_slice(&[4.0_f32], [1], &device)?;
        Fault::Stall.start();
        let (mut plain, mut fallen) =
            (pin!(x.sqrt()?.to_vec_async::<f32>()), pin!(x.cast(DType::F64)?.sqrt()?.to_vec_async::<f64>()));
        let context = &mut Context::from_waker(Waker::noop());
        assert!(plain.as_mut().poll(context).is_pending() && fallen.as_mut().poll(context).is_pending());
        // Destroying a buffer takes the wgpu lock that a blocking wait holds, as presenting a frame does. It would hang
        // if a pending read held that lock.
        app.upload(&[0_u32]).destroy();
        Fault::Stall.stop();
        assert_eq!((pollster::block_on(plain)?, pollster::block_on(fallen)?), (vec![2.0], vec![2.0]));
        assert_eq!(device.stats().fallbacks, 1);
        Ok(())
    })
}

fn the_thread_that_drops_the_last_handle_destroys_the_apps_device() -> Outcome {
    Machine::SHIM.run(|| {
        let (app, device) = App::start()?;
        let driver = Arc::downgrade(&app.queue.as_core().unwrap());
        let x = Tensor::from_slice(&[4.0_f32], [1], &device)?;
        Fault::Stall.start();
        assert!(pin!(x.sqrt()?.to_vec_async::<f32>()).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        Fault::Stall.stop();
        drop((x, device, app));
        assert_eq!(driver.strong_count(), 0);
        Ok(())
    })
}
