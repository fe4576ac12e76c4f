//! A backend that wraps another, usually a checked CPU, so that a test can change its limits, edit its shaders or fail
//! its launches.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::threads::Threads;
use crate::backend::cpu::{Cpu, Mode};
use crate::backend::{Auditor, Backend, Dispatch, Executable, Memory, Readback};
use crate::kernel::Shader;
use crate::op::{Conv, Limits, Op};
use crate::{Device, Result};

pub(crate) type Compiled = Arc<Mutex<Vec<Arc<Shader>>>>;
type OnCompile = dyn Fn(&Arc<Shader>) -> Arc<Shader> + Send + Sync;

pub(crate) struct TestDevice {
    inner: Box<dyn Backend>,
    limits: Limits,
    on_compile: Box<OnCompile>,
    on_launch: Box<dyn Fn() -> Result<()> + Send + Sync>,
    runs: bool,
    orders_as_wgpu: bool,
}

impl TestDevice {
    pub fn on(inner: Box<dyn Backend>) -> Self {
        Self {
            limits: *inner.limits(),
            inner,
            on_compile: Box::new(Arc::clone),
            on_launch: Box::new(|| Ok(())),
            runs: true,
            orders_as_wgpu: false,
        }
    }

    pub fn checked() -> Self {
        Self::on(Box::new(Cpu::new(Threads::Caller, Mode::Checked)))
    }

    /// A device that only lowers ops. It compiles and runs nothing, so a large op takes no time.
    pub fn idle() -> Self {
        Self { runs: false, ..Self::on(Box::new(Cpu::new(Threads::Caller, Mode::Untuned))) }
    }

    /// A device that interprets every shader, as a tuned CPU does for an op that has no tuned path.
    pub fn interpreting(isa: Isa) -> Self {
        Self::on(Box::new(Cpu::new(Threads::Caller, Mode::Tuned).with_isa(isa)))
    }

    /// `before` runs ahead of each launch, and may fail it.
    pub fn on_launch(self, before: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { on_launch: Box::new(before), ..self }
    }

    /// Gives results the orders in memory that wgpu gives them. Otherwise they are all row-major.
    pub fn ordering_as_wgpu(self) -> Self {
        Self { orders_as_wgpu: true, ..self }
    }

    pub fn limits(mut self, change: impl FnOnce(&mut Limits)) -> Self {
        change(&mut self.limits);
        self
    }

    /// `swap` sees each shader, and gives the one to compile in its place.
    pub fn on_compile(self, swap: impl Fn(&Arc<Shader>) -> Arc<Shader> + Send + Sync + 'static) -> Self {
        Self { on_compile: Box::new(swap), ..self }
    }

    /// Opens the device, with a list to which it adds each shader that it compiles.
    pub fn open_recording(self) -> (Device, Compiled) {
        let compiled = Compiled::default();
        let list = compiled.clone();
        let record = move |shader: &Arc<Shader>| {
            list.lock().unwrap().push(shader.clone());
            shader.clone()
        };
        (self.on_compile(record).open(), compiled)
    }

    pub fn open(self) -> Device {
        Device::with_backend(Box::new(self))
    }
}

impl Backend for TestDevice {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn keeps_memory_order(&self) -> bool {
        self.orders_as_wgpu
    }

    fn prefers_channels_last(&self, convolution: &Op) -> bool {
        self.orders_as_wgpu && Conv::suits_channels_last(convolution)
    }

    fn alloc(&self, bytes: u64) -> Result<Memory> {
        self.inner.alloc(bytes)
    }

    fn write(&self, memory: &Memory, data: &[u8]) -> Result<()> {
        self.inner.write(memory, data)
    }

    fn read(&self, memory: &Memory, bytes: Range<u64>) -> Result<Box<dyn Readback>> {
        self.inner.read(memory, bytes)
    }

    fn compile(&self, shader: &Arc<Shader>) -> Result<Executable> {
        let shader = (self.on_compile)(shader);
        if self.runs { self.inner.compile(&shader) } else { Ok(Executable::new(shader)) }
    }

    fn launch(&self, dispatch: &Dispatch) -> Result<()> {
        for Range { start, end } in dispatch.bindings.iter().map(|binding| binding.bytes.clone()) {
            assert!(
                start % 256 == 0 && end % 16 == 0 && end - start <= self.limits.max_binding_bytes,
                "bound {start}..{end}"
            );
        }
        (self.on_launch)()?;
        if self.runs { self.inner.launch(dispatch) } else { Ok(()) }
    }

    fn synchronize(&self) -> Result<()> {
        self.inner.synchronize()
    }

    fn auditor(&self) -> Option<&dyn Auditor> {
        self.inner.auditor()
    }
}
