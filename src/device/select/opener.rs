//! Opens the device that the picker chooses, and keeps the process-wide devices behind the shared handles.

use std::sync::{LazyLock, Mutex};

use super::causes::{Cause, Host};
use super::enumeration::{Enumerator, VisibleAdapter};
use super::environment::{DEVICE, Environment, cpu_isa_or_best};
use super::picker::{Candidate, Picker};
use super::selector::Selector;
use super::{DeviceBuilder, DeviceInfo};
use crate::backend::Backend;
use crate::device::{Device, Fallback, Settings};
use crate::error::error;
use crate::sync::lock;
use crate::{Error, Result};

pub(super) struct Opener {
    environment: Environment,
    settings: Settings,
    /// The builder's options. With `None`, the opener returns shared handles.
    options: Option<DeviceBuilder>,
}

impl Opener {
    pub fn shared() -> Result<Self> {
        Self::new(Settings::default(), None)
    }

    pub fn own(options: DeviceBuilder) -> Result<Self> {
        Self::new(options.settings()?, Some(options))
    }

    fn new(mut settings: Settings, options: Option<DeviceBuilder>) -> Result<Self> {
        let mut environment = Environment::read()?;
        if let Some(allow) = options.as_ref().and_then(|options| options.allow_software) {
            environment.allow_software = allow;
        }
        settings.isa = cpu_isa_or_best();
        if environment.require_gpu {
            settings.fallback = Fallback::Deny;
        }
        Ok(Self { environment, settings, options })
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
            open: |candidate: Candidate| match (candidate, &self.options) {
                (Candidate::Cpu, None) => Ok(shared_cpu().clone()),
                (Candidate::Cpu, Some(options)) => Ok(Device::new_cpu(self.settings.clone(), options.checked)),
                (Candidate::Gpu(entry), None) => self.shared_gpu(entry),
                (Candidate::Gpu(entry), Some(options)) => self.new_gpu(entry, options),
            },
            host: Host::current(),
        }
    }

    /// Opens a private device with the default options, which fails unless the trial launch is right.
    pub fn open_for_diagnosis(entry: &VisibleAdapter, environment: &Environment) -> Result<Device> {
        let opener = Self { environment: environment.clone(), settings: Settings::default(), options: None };
        opener.new_gpu(entry, &DeviceBuilder::default())
    }

    #[cfg(feature = "wgpu-31")]
    pub fn share(&self, device: wgpu::Device, queue: &wgpu::Queue) -> Result<Device> {
        let portable = self.options.as_ref().is_some_and(|options| options.portable);
        let Environment { require_gpu, allow_software, .. } = self.environment;
        let (backend, adapter) = crate::backend::wgpu::Wgpu::share(device, queue, self.wgpu_options(portable))?;
        let info = VisibleAdapter::new(adapter, &[]).info;
        if require_gpu && !allow_software && info.kind == super::DeviceKind::Software {
            return Err(super::picker::software_is_ruled_out(&info));
        }
        Ok(chosen((self.verified(info, Box::new(backend))?, "it is the app's own wgpu device".into())))
    }

    #[cfg(feature = "wgpu")]
    fn wgpu_options(&self, portable: bool) -> crate::backend::wgpu::Options<'_> {
        let Environment { work_budget, ref tuning, .. } = self.environment;
        crate::backend::wgpu::Options { portable, work_budget, tuning }
    }

    fn shared_gpu(&self, entry: &VisibleAdapter) -> Result<Device> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut open = lock(&OPEN);
        open.retain(|device| device.check_alive().is_ok());
        if let Some(device) = open.iter().find(|device| device.info().id == entry.info.id) {
            return Ok(device.clone());
        }
        let device = self.new_gpu(entry, &DeviceBuilder::default())?;
        open.push(device.clone());
        Ok(device)
    }

    fn new_gpu(&self, entry: &VisibleAdapter, options: &DeviceBuilder) -> Result<Device> {
        self.verified(entry.info.clone(), self.gpu_backend(entry, options)?)
    }

    /// Makes a device of `backend`, if that gets the trial launch right.
    fn verified(&self, info: DeviceInfo, backend: Box<dyn Backend>) -> Result<Device> {
        let device = Device::new(info, backend, self.settings.clone());
        device.run_trial().map_err(|fault| {
            let Cause { problem, fix } = Cause::from(&fault);
            error!(DeviceUnavailable, "a trial launch failed: {problem}").with_fix(&fix).caused_by(fault)
        })?;
        Ok(device)
    }

    #[cfg_attr(not(any(feature = "wgpu", feature = "cuda")), allow(unused_variables))]
    fn gpu_backend(&self, entry: &VisibleAdapter, options: &DeviceBuilder) -> Result<Box<dyn Backend>> {
        let portable = options.portable;
        match entry.info.api {
            #[cfg(feature = "cuda")]
            super::Api::Cuda => {
                use crate::backend::cuda::{Cuda, Options};
                let cublas = options.cublas.unwrap_or(!self.environment.without_cublas);
                let Environment { work_budget, ref tuning, .. } = self.environment;
                let options = Options { portable, tf32: options.tf32, cublas, work_budget, tuning };
                Ok(Box::new(Cuda::open(&entry.adapter, options)?))
            }
            #[cfg(feature = "wgpu")]
            super::Api::Vulkan | super::Api::Metal | super::Api::Dx12 => {
                use crate::backend::wgpu::Wgpu;
                Ok(Box::new(Wgpu::open(&entry.adapter, self.wgpu_options(portable))?))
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
