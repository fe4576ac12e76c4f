//! A plan: the temporaries and launches that compute one op.

use super::shader::{Def, ShaderFile, shader_file};
use super::{Limits, Op, ShaderLaunch};
use crate::DType;

static HARDWARE_HALVES: ShaderFile = shader_file!("hardware_halves.wgsl");

/// A buffer that a launch binds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Input(usize),
    Output(usize),
    Temporary(usize),
    /// Where `checked_index` reports an index that is out of range.
    Status,
}

pub(crate) struct Plan {
    /// The limits of the device that the plan is for.
    pub(super) limits: Limits,
    /// The size in bytes of each temporary buffer. Their contents are undefined at first.
    pub temporaries: Vec<u64>,
    pub launches: Vec<ShaderLaunch>,
}

impl Plan {
    pub fn temporary(&mut self, dtype: DType, elements: usize) -> Slot {
        self.temporaries.push(elements as u64 * dtype.size() as u64);
        Slot::Temporary(self.temporaries.len() - 1)
    }

    /// Appends a launch, in the variant that converts F16 and BF16 in hardware if the device does.
    pub fn push(&mut self, mut launch: ShaderLaunch) {
        if self.limits.converts_halves() && launch.variant.defs.iter().any(Def::has_halves) {
            launch = launch.define(Def::Link(&HARDWARE_HALVES)).define(Def::HardwareHalves);
        }
        self.launches.push(launch);
    }

    /// Appends the launches of another op, with these slots as its operands.
    pub fn include(&mut self, op: &Op, inputs: &[Slot], outputs: &[Slot]) {
        let mut inner = op.lower(&self.limits);
        for slot in inner.launches.iter_mut().flat_map(|launch| &mut launch.slots) {
            *slot = match *slot {
                Slot::Input(index) => inputs[index],
                Slot::Output(index) => outputs[index],
                Slot::Temporary(index) => Slot::Temporary(self.temporaries.len() + index),
                Slot::Status => Slot::Status,
            };
        }
        self.temporaries.extend(inner.temporaries);
        self.launches.extend(inner.launches);
    }
}
