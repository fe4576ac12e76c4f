//! A dry run, on a handle for [`Purpose::Compile`]: it notes the kernels that ops would launch, so that they can all be
//! compiled at once.
//!
//! The ops allocate their results as usual, and leave garbage in them. So a dry run cannot read a tensor, and it shows
//! in no trace and in no counter but that of compilations.

use std::sync::Mutex;

use rustc_hash::FxHashMap;

use super::{Device, Purpose};
use crate::Result;
use crate::backend::{Binding, Compilation, DryRun};
use crate::cache::hash_of;
use crate::op::{Op, Plan, Variant};
use crate::sync::{in_parallel, lock};

/// Identifies what some ops launched. Ops with equal footprints do exactly the same work.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Footprint(u64);

/// What the ops of a dry run have noted so far.
#[derive(Default)]
pub(super) struct Notes {
    footprint: Mutex<Footprint>,
    /// The kernels that have not been compiled since they were noted, by their hashes.
    kernels: Mutex<FxHashMap<u64, Kernel>>,
}

enum Kernel {
    Tuned(Compilation),
    Shader { op: &'static str, variant: Variant, is_in_place: bool },
}

impl DryRun for Notes {
    fn note_launch(&self, launch: u64) {
        let mut footprint = lock(&self.footprint);
        footprint.0 = hash_of((footprint.0, launch));
    }

    fn note_kernel(&self, kernel: u64, compilation: Compilation) {
        lock(&self.kernels).insert(kernel, Kernel::Tuned(compilation));
    }
}

impl Notes {
    /// Takes the place of running an op's plan. `operands` are its inputs and then its outputs.
    pub fn note_plan(&self, op: &Op, plan: Plan, operands: &[Binding]) {
        let (inputs, outputs) = operands.split_at(op.inputs.len());
        let is_in_place = inputs.iter().any(|input| outputs.iter().any(|output| output.memory.is(input.memory)));
        for launch in plan.launches {
            let groups: u64 = launch.dispatches(u64::MAX).map(|slice| u64::from(slice.grid[0] * slice.grid[1])).sum();
            let kernel = hash_of((&launch.variant, is_in_place));
            self.note_launch(hash_of((kernel, &launch.params, groups)));
            lock(&self.kernels).insert(kernel, Kernel::Shader { op: op.name, variant: launch.variant, is_in_place });
        }
    }
}

impl Device {
    /// Another handle on this device, whose ops make a dry run.
    pub(crate) fn for_dry_run(&self) -> Self {
        self.forcing(self.limits().tuning, Purpose::Compile)
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.dry_run().is_some()
    }

    #[inline]
    pub(super) fn dry_run(&self) -> Option<&Notes> {
        self.forced.as_ref().filter(|_| self.is_for(Purpose::Compile)).map(|forced| &forced.notes)
    }

    /// The footprint of this handle's dry run so far.
    pub(crate) fn footprint(&self) -> Footprint {
        self.dry_run().map(|notes| *lock(&notes.footprint)).unwrap_or_default()
    }

    /// Compiles the kernels that this handle's dry run has noted, in parallel. Each compilation starts only if `proceed`
    /// succeeds.
    pub(crate) fn compile_noted(&self, proceed: impl Fn() -> Result<()> + Sync) -> Result<()> {
        let Some(notes) = self.dry_run() else { return Ok(()) };
        let mut kernels = Vec::from_iter(std::mem::take(&mut *lock(&notes.kernels)).into_values());
        // The tuned kernels take longest, so they start first.
        kernels.sort_by_key(|kernel| matches!(kernel, Kernel::Shader { .. }));
        let compile = |kernel: &Kernel| match (proceed()?, kernel) {
            ((), Kernel::Tuned(compilation)) => compilation(&*self.core.backend),
            ((), Kernel::Shader { op, variant, is_in_place }) => {
                let program = self.program(op, variant)?;
                if *is_in_place { self.core.backend.compile_for_in_place(&program) } else { Ok(()) }
            }
        };
        in_parallel(&kernels, compile).into_iter().collect()
    }
}
