//! Opens the device that the picker chooses, and keeps the process-wide devices behind the shared handles.

use std::sync::{LazyLock, Mutex};

use super::causes::{Cause, Host};
use super::enumeration::{Enumerator, VisibleAdapter};
use super::environment::{DEVICE, Environment, cpu_isa_or_best};
use super::picker::{Candidate, Picker};
use super::selector::Selector;
use super::{DeviceBuilder, DeviceInfo};
use crate::backend::Backend;
use crate::backend::adapter::{GpuOptions, Replay};
use crate::device::row::RowOptions;
use crate::device::{Device, Fallback, Settings};
use crate::error::error;
use crate::sync::lock;
use crate::{Error, Result};

pub(super) struct Opener {
    environment: Environment,
    settings: Settings,
    options: DeviceBuilder,
    /// Whether the opener returns handles on the process-wide devices, which have the default options.
    is_shared: bool,
}

impl Opener {
    pub fn shared() -> Result<Self> {
        Ok(Self { is_shared: true, ..Self::own(DeviceBuilder::default())? })
    }

    pub fn own(options: DeviceBuilder) -> Result<Self> {
        let (mut settings, mut environment) = (options.settings()?, Environment::read()?);
        environment.allow_software = options.allow_software.unwrap_or(environment.allow_software);
        settings.isa = cpu_isa_or_best();
        if environment.require_gpu {
            settings.fallback = Fallback::Deny;
        }
        Ok(Self { environment, settings, options, is_shared: false })
    }

    pub fn auto(&self) -> Result<Device> {
        let Some(text) = &self.environment.device else {
            return self.first_of(&[Selector::Auto]);
        };
        let device = self
            .first_of(&Selector::parse_list(DEVICE, text)?)
            .map_err(|fault| Error::new(fault.kind(), format!("{DEVICE} is {text:?}, and {fault}")))?;
        Ok(device.with_reason(format!("{DEVICE} is {text:?}: {}", device.reason())))
    }

    pub fn open(&self, selector: &str) -> Result<Device> {
        self.first_of(&Selector::parse_list("open", selector)?)
    }

    pub fn first_of(&self, selectors: &[Selector]) -> Result<Device> {
        self.picker().first_of(selectors).map(chosen)
    }

    pub fn every_gpu(&self) -> Result<Vec<Device>> {
        Ok(self.picker().every_gpu()?.into_iter().map(chosen).collect())
    }

    fn picker(&self) -> Picker<'_, impl Fn(Candidate) -> Result<Device>> {
        Picker {
            adapters: Enumerator::new(&self.environment),
            open: |candidate: Candidate| match candidate {
                Candidate::Cpu if self.is_shared => Ok(shared_cpu().clone()),
                Candidate::Cpu => Ok(Device::new_cpu(self.settings.clone(), self.options.checked)),
                Candidate::Gpu(entry) if self.is_shared => self.shared_gpu(entry),
                Candidate::Gpu(entry) => self.new_gpu(entry),
            },
            host: Host::current(),
        }
    }

    /// Opens a private device with the default options, which fails unless the trial launch is right.
    pub fn open_for_diagnosis(entry: &VisibleAdapter, environment: &Environment) -> Result<Device> {
        let (settings, options) = Default::default();
        Self { environment: environment.clone(), settings, options, is_shared: false }.new_gpu(entry)
    }

    #[cfg(feature = "wgpu-31")]
    pub fn share(&self, device: wgpu::Device, queue: &wgpu::Queue) -> Result<Device> {
        let Environment { require_gpu, allow_software, .. } = self.environment;
        let (backend, adapter) = crate::backend::wgpu::Wgpu::share(device, queue, self.gpu_options())?;
        let info = VisibleAdapter::new(adapter, &[]).info;
        if require_gpu && !allow_software && info.kind == super::DeviceKind::Software {
            return Err(super::picker::software_is_ruled_out(&info));
        }
        Ok(chosen((self.verified(info, Box::new(backend))?, "it is the app's own wgpu device".into())))
    }

    #[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(dead_code))]
    fn gpu_options(&self) -> GpuOptions<'_> {
        let DeviceBuilder { portable, tf32, bf16, cublas, replays_all, .. } = self.options;
        let Environment { work_budget, ref tuning, without_cublas, without_graphs, .. } = self.environment;
        let replay = match (replays_all, without_graphs) {
            (true, _) => Replay::Eager,
            (false, true) => Replay::Never,
            (false, false) => Replay::Repeated,
        };
        GpuOptions { portable, work_budget, tuning, tf32, bf16, cublas: cublas.unwrap_or(!without_cublas), replay }
    }

    fn shared_gpu(&self, entry: &VisibleAdapter) -> Result<Device> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|device| device.check_alive().is_ok());
        if let Some(device) = open.iter().find(|device| device.info().id == entry.info.id) {
            return Ok(device.clone());
        }
        let device = self.new_gpu(entry)?;
        open.push(device.clone());
        Ok(device)
    }

    fn new_gpu(&self, entry: &VisibleAdapter) -> Result<Device> {
        self.verified(entry.info.clone(), self.gpu_backend(entry)?)
    }

    /// Makes a device of `backend`, if that gets the trial launch right.
    fn verified(&self, info: DeviceInfo, backend: Box<dyn Backend>) -> Result<Device> {
        let row = RowOptions {
            pinned: self.environment.tuning.clone(),
            portable: self.options.portable,
            // The library's unit tests expect the default rows, whatever the developer has stored.
            loads_stored: !self.environment.without_stored_tuning && !cfg!(test),
            rounds_inputs: self.options.tf32 || self.options.bf16,
        };
        let device = Device::new(info, backend, Settings { row, ..self.settings.clone() });
        device.run_trial().map_err(|fault| {
            let Cause { problem, fix } = Cause::from(&fault);
            error!(DeviceUnavailable, "a trial launch failed: {problem}").with_fix(&fix).caused_by(fault)
        })?;
        let row = device.load_row();
        log::debug!("{device}: {row}");
        Ok(device)
    }

    fn gpu_backend(&self, entry: &VisibleAdapter) -> Result<Box<dyn Backend>> {
        match entry.info.api {
            #[cfg(feature = "cuda")]
            super::Api::Cuda => Ok(Box::new(crate::backend::cuda::Cuda::open(&entry.adapter, self.gpu_options())?)),
            #[cfg(feature = "wgpu")]
            super::Api::Vulkan | super::Api::Metal | super::Api::Dx12 => {
                Ok(Box::new(crate::backend::wgpu::Wgpu::open(&entry.adapter, self.gpu_options())?))
            }
            api => Err(error!(DeviceUnavailable, "{api} was not built in")),
        }
    }
}

fn chosen((device, reason): (Device, String)) -> Device {
    log::debug!("using {device}: {reason}");
    device.with_reason(reason)
}

pub(super) fn shared_cpu() -> &'static Device {
    static CPU: LazyLock<Device> =
        LazyLock::new(|| Device::new_cpu(Settings { isa: cpu_isa_or_best(), ..Settings::default() }, false));
    &CPU
}
