//! The geometry of a window that slides over 1 to 3 spatial axes, for convolution and pooling.

use super::shader::{ShaderFile, shader_file};
use super::{ShaderLaunch, Spec};
use crate::Result;
use crate::error::{ensure, error};
use crate::layout::MAX_ELEMENTS;

pub(super) static SLIDING: ShaderFile = shader_file!("sliding.wgsl");

/// A sliding window along one spatial axis. Tap `t` of output `o` reads input `o * stride + t * dilation - padding[0]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowAxis {
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the input, and after it.
    pub padding: [usize; 2],
}

impl WindowAxis {
    /// The window of an axis along which each output reads the input at its own position.
    pub const STILL: Self = Self { kernel: 1, stride: 1, dilation: 1, padding: [0, 0] };

    /// Checks the options, and gives the number of input positions from the first tap to the last.
    pub(super) fn extent(self, op: &str) -> Result<usize> {
        let Self { kernel, stride, dilation, padding } = self;
        ensure!(kernel > 0, Shape, "{op}: the kernel has size 0 along an axis; it must be at least 1");
        ensure!(
            stride > 0 && dilation > 0,
            InvalidArgument,
            "{op}: the stride {stride} and the dilation {dilation} must be at least 1"
        );
        let extent = (kernel - 1).saturating_mul(dilation).saturating_add(1);
        // Sums of these must fit the `i32` coordinates of the shaders.
        ensure!(
            [extent, stride, dilation, padding[0], padding[1]].iter().all(|&value| value <= MAX_ELEMENTS / 4),
            InvalidArgument,
            "{op}: the kernel {kernel}, stride {stride}, dilation {dilation} and padding {padding:?} must stay within {} positions",
            MAX_ELEMENTS / 4
        );
        Ok(extent)
    }

    /// The number of outputs for an input of `size` positions. With `ceil`, the last window may overhang the padding.
    pub fn output_size(self, op: &str, size: usize, ceil: bool) -> Result<usize> {
        let extent = self.extent(op)?;
        let padded = size + self.padding[0] + self.padding[1];
        ensure!(
            padded <= MAX_ELEMENTS,
            Unsupported,
            "{op}: the padded size {padded} is past {MAX_ELEMENTS}; split the input"
        );
        let slack = (padded + if ceil { self.stride - 1 } else { 0 }).checked_sub(extent).ok_or_else(|| {
            error!(Shape, "{op}: the kernel spans {extent} positions, and the padded input has {padded}; add padding or use a smaller kernel")
        })?;
        let last = slack / self.stride;
        // A window must not start in the padding at the end.
        Ok(if ceil && last * self.stride >= size + self.padding[0] { last } else { last + 1 })
    }
}

impl ShaderLaunch {
    /// Defines `const SPATIAL_RANK`, and appends a `WindowGeometry` field. `x` and `output` are
    /// `[batch, channels, spatial..]`.
    pub(super) fn param_geometry(self, window_axes: &[WindowAxis], x: &Spec, output: &Spec) -> Self {
        // The shader always has three axes. Those that the op lacks come first, with size 1.
        let along = |missing: isize, value: &dyn Fn(usize) -> isize| {
            std::array::from_fn::<_, 4, _>(|at| {
                (at + window_axes.len()).checked_sub(3).filter(|_| at < 3).map_or(missing, value)
            })
        };
        self.constant("SPATIAL_RANK", window_axes.len())
            .param_vec4(along(1, &|axis| x.shape()[2 + axis] as isize))
            .param_vec4(along(1, &|axis| output.shape()[2 + axis] as isize))
            .param_vec4(along(1, &|axis| window_axes[axis].kernel as isize))
            .param_vec4(along(1, &|axis| window_axes[axis].stride as isize))
            .param_vec4(along(1, &|axis| window_axes[axis].dilation as isize))
            .param_vec4(along(0, &|axis| window_axes[axis].padding[0] as isize))
            .param_vec4(along(0, &|axis| window_axes[axis].padding[1] as isize))
            .param_vec4(along(0, &|axis| x.layout.strides[2 + axis]))
            .param_vec4([x.layout.offset as isize, x.layout.strides[0], x.layout.strides[1], x.shape()[1] as isize])
    }
}
