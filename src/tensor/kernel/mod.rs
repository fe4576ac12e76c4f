//! Users' own kernels: the public [`Kernel`], and the [`Launch`] that gathers its arguments.

mod matching;
mod run;

use std::sync::Arc;

use super::Tensor;
use crate::kernel::user::Definition;
use crate::{DType, Device, Result, Scalar};

/// A compute shader in WGSL, which runs on every [`Device`]. Clones are cheap, and share what has been compiled.
///
/// ```
/// use wgtensor::{DType, Device, Kernel, Tensor};
///
/// let source = "
///     @group(0) @binding(0) var<uniform> factor: f32;
///     @group(0) @binding(1) var<storage> x: array<f32>;
///     @group(0) @binding(2) var<storage, read_write> y: array<f32>;
///
///     @compute @workgroup_size(64)
///     fn scale(@builtin(global_invocation_id) id: vec3<u32>) {
///         if id.x < arrayLength(&x) { y[id.x] = factor * x[id.x]; }
///     }";
/// let device = Device::auto()?;
/// let x = Tensor::from_slice(&[1.0_f32, 2.0, 3.0], [3], &device)?;
/// let outputs = Kernel::from_wgsl(source, "scale")?
///     .launch(&device)
///     .uniform("factor", &2.0_f32)
///     .input("x", &x)
///     .output("y", x.shape(), DType::F32)
///     .run([1, 1, 1])?;
/// assert_eq!(outputs[0].to_vec::<f32>()?, [2.0, 4.0, 6.0]);
/// # Ok::<(), wgtensor::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Definition>);

impl Kernel {
    /// The `@compute` function `entry_point` of `source`. Each device compiles it at its first launch there.
    ///
    /// WGSL that is not valid, or that uses anything but buffers, is an
    /// [`ErrorKind::Kernel`](crate::ErrorKind::Kernel) error that shows the place.
    pub fn from_wgsl(source: &str, entry_point: &str) -> Result<Kernel> {
        Ok(Self(Arc::new(Definition::parse(source, entry_point)?)))
    }

    /// Starts to describe one run on `device`.
    pub fn launch<'a>(&self, device: &Device) -> Launch<'a> {
        Launch { kernel: self.clone(), device: device.clone(), arguments: Vec::new(), constants: Vec::new() }
    }
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Kernel({})", self.0.name)
    }
}

/// The arguments of one run of a [`Kernel`], each by its name in the WGSL. Any error comes from [`Self::run`].
///
/// A binding that the entry point does not use may be given or left out.
#[must_use = "nothing is launched until `run`"]
pub struct Launch<'a> {
    kernel: Kernel,
    device: Device,
    arguments: Vec<(String, Given<'a>)>,
    constants: Vec<(String, Scalar)>,
}

enum Given<'a> {
    Input(Tensor),
    Output(Vec<usize>, DType),
    Update(&'a mut Tensor),
    Uniform(Vec<u8>),
}

impl<'a> Launch<'a> {
    fn with(mut self, name: &str, given: Given<'a>) -> Self {
        self.arguments.push((name.into(), given));
        self
    }

    /// Binds a tensor to a `var<storage, read>`, with its elements in row-major order. A view is copied first.
    pub fn input(self, name: &str, tensor: &Tensor) -> Self {
        self.with(name, Given::Input(tensor.clone()))
    }

    /// A new tensor for a `var<storage, read_write>`. It starts as zeros, and [`Self::run`] returns it.
    pub fn output(self, name: &str, shape: impl AsRef<[usize]>, dtype: DType) -> Self {
        self.with(name, Given::Output(shape.as_ref().into(), dtype))
    }

    /// A tensor that a `var<storage, read_write>` changes in place.
    ///
    /// As with [`Tensor::assign`], it is copied first if it is a view or something else holds its buffer.
    /// An error that is found before the kernel starts leaves it unchanged; a later one may not.
    pub fn update(self, name: &str, tensor: &'a mut Tensor) -> Self {
        self.with(name, Given::Update(tensor))
    }

    /// The value of a `var<uniform>`, laid out as WGSL lays out its type, padding included.
    pub fn uniform<T: bytemuck::Pod>(self, name: &str, value: &T) -> Self {
        self.with(name, Given::Uniform(bytemuck::bytes_of(value).into()))
    }

    /// The value of an `override`. Each new set of values compiles the kernel again, so a value that changes often
    /// belongs in a uniform.
    pub fn constant(mut self, name: &str, value: impl Into<Scalar>) -> Self {
        self.constants.push((name.into(), value.into()));
        self
    }
}

impl std::fmt::Debug for Launch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Launch({} on {})", self.kernel.0.name, self.device)
    }
}
