//! Serves one model from several devices: each device has a copy, and the next request goes to a free one.

mod map;
mod replicas;
mod slots;
mod starvation;
mod thread_id;

pub use self::replicas::{Lease, Replicas};
use super::Device;
use crate::Result;
use crate::error::ensure;

/// The devices to put a model on.
///
/// ```
/// use wgtensor::{Device, DevicePool, Tensor};
///
/// let weights = Tensor::randn([4, 2], 1, &Device::cpu())?; // loaded once
/// let items = [[1.0_f32, 2.0, 3.0, 4.0]; 100];
///
/// let pool = DevicePool::all()?; // every GPU, or the CPU
/// let replicas = pool.replicate(|device| weights.to_device(device))?;
/// let results = replicas.map(&items, |weights, device, item| {
///     Tensor::from_slice(item, [4], device)?.matmul(weights)?.to_vec::<f32>()
/// });
/// # assert!(results.iter().all(|result| result.as_ref().is_ok_and(|values| values.len() == 2)));
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DevicePool {
    devices: Vec<Device>,
}

impl DevicePool {
    /// Every GPU that works, each once and through its best API; or the CPU if there is none.
    ///
    /// A GPU that does not work is left out, and the others' [`Device::reason`] says so. The handles are the shared
    /// ones of [`Device::by_index`]; for options, use [`DeviceBuilder::open_all`](crate::DeviceBuilder::open_all).
    pub fn all() -> Result<Self> {
        Self::new(super::select::every_gpu()?)
    }

    /// A pool of these devices, which may have different backends. A device that is listed twice serves two items at a
    /// time.
    pub fn new(devices: Vec<Device>) -> Result<Self> {
        ensure!(
            !devices.is_empty(),
            InvalidArgument,
            "DevicePool::new: the list of devices is empty; give at least one, or use `DevicePool::all()`"
        );
        Ok(Self { devices })
    }

    /// The pool's devices, of which there is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// Makes a copy of a model for each device, in their order. An error names the device that it came from.
    pub fn replicate<M>(&self, mut copy: impl FnMut(&Device) -> Result<M>) -> Result<Replicas<M>> {
        let model = |device| copy(device).map_err(|fault| fault.within(format_args!("replicate, on {device}")));
        let models = self.devices.iter().map(model).collect::<Result<_>>()?;
        Ok(Replicas::new(self.devices.clone(), models))
    }
}
