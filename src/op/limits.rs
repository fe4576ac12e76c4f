//! The limits of a device that lowering must respect, and the unit in which the cost of a launch is estimated.

use super::CooperativeMatrices;
use super::tuning::Tuning;
use crate::DType;

/// WebGPU's default limit along each axis of a grid.
pub(crate) const MAX_GROUPS: usize = 65_535;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// The most bytes that a shader sees of one buffer.
    pub max_binding_bytes: u64,
    pub max_buffer_bytes: u64,
    /// The most storage buffers for one shader. The library's shaders need up to 8. Only a device that an app supplies
    /// may have fewer, and it has at least 4.
    pub max_bindings: usize,
    pub f64: bool,
    /// Whether the hardware's F16 conversions and 16-bit stores give the same bits as the library's own code.
    pub exact_halves: bool,
    /// The most workgroup memory for one shader. Every device has [`Limits::MIN_WORKGROUP_BYTES`].
    pub workgroup_bytes: u32,
    /// The lanes of the narrowest subgroup, or 0 without subgroups.
    pub subgroup: u32,
    /// The cooperative matrices that shaders may use.
    pub matrices: Option<CooperativeMatrices>,
    /// The most work for one launch, and for one submission. The unit is about one multiply-add,
    /// and an element read from or written to memory counts as [`Limits::ELEMENT_WORK`] of them.
    pub work_budget: u64,
    /// The row of the tuning table for this device.
    pub tuning: Tuning,
}

impl Limits {
    pub const ELEMENT_WORK: u64 = 16;
    /// A little under WebGPU's default of 16 KiB, as in wgpu's downlevel limits.
    pub const MIN_WORKGROUP_BYTES: u32 = 16_352;

    /// The limits of a device that refuses nothing, and runs the plain variants.
    pub const NONE: Self = Self {
        max_binding_bytes: u64::MAX,
        max_buffer_bytes: u64::MAX,
        max_bindings: usize::MAX,
        f64: true,
        exact_halves: false,
        workgroup_bytes: u32::MAX,
        subgroup: 32,
        matrices: None,
        work_budget: u64::MAX,
        tuning: Tuning::PLAIN,
    };

    /// Whether shaders leave the conversions and the stores of F16 and BF16 to the hardware.
    pub fn converts_halves(&self) -> bool {
        self.exact_halves && self.tuning.f16
    }

    /// The tuning row for an op in `dtype`. A dtype that is not computed in f32 has only the plain variants.
    pub(super) fn tuning_for(&self, dtype: DType) -> Tuning {
        if dtype.widened() == DType::F32 { self.tuning } else { Tuning::PLAIN }
    }
}

/// The work of reading or writing this many elements.
pub(crate) fn memory_work(elements: usize) -> u64 {
    (elements as u64).saturating_mul(Limits::ELEMENT_WORK)
}
