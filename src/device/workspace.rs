//! The device's [`Workspace`], which gives a tuned path its temporaries, and caches packed copies of plain tensors that
//! are used as weights.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arrayvec::ArrayVec;

use super::{Buffer, Device};
use crate::Result;
use crate::backend::{Binding, DryRun, Memory, PackFormat, Workspace};
use crate::error::error;
use crate::op::Op;
use crate::op::tuning::Tuning;
use crate::sync::lock;

/// The most temporaries that any tuned path takes for one op.
const MAX_TEMPORARIES: usize = 4;

/// Holds a buffer's packed copy. It is empty before the copy is made, and after it is evicted.
type Slot = Mutex<Option<(PackFormat, Arc<Buffer>)>>;

/// A buffer's cached packed copy, of which there is at most one. It is made on the second request, since a weight is
/// used repeatedly and an activation usually only once.
#[derive(Default)]
pub(super) struct PackedCopy {
    was_wanted: AtomicBool,
    slot: OnceLock<Arc<Slot>>,
}

/// Every packed copy on a device, so that they can be dropped when memory is short.
#[derive(Default)]
pub(super) struct PackedCopies(Mutex<Vec<Weak<Slot>>>);

impl PackedCopies {
    fn new_slot(&self) -> Arc<Slot> {
        let (slot, mut slots) = (Arc::default(), lock(&self.0));
        // Pruning the slots of dropped buffers only when the vector would grow spreads the cost of the scan.
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push(Arc::downgrade(&slot));
        slot
    }

    /// Evicts every packed copy, and returns whether there were any. A copy that an op is reading is freed when that op
    /// ends.
    pub fn drop_all(&self) -> bool {
        let slots = lock(&self.0);
        slots.iter().filter_map(Weak::upgrade).filter(|slot| lock(slot).take().is_some()).count() > 0
    }
}

/// The workspace of one op. It keeps the op's temporaries and its packed copy alive until the op ends.
pub(super) struct OpWorkspace<'a> {
    device: &'a Device,
    inputs: &'a [&'a Buffer],
    may_pack: bool,
    temporaries: Mutex<ArrayVec<Buffer, MAX_TEMPORARIES>>,
    packed: OnceLock<Arc<Buffer>>,
}

impl<'a> OpWorkspace<'a> {
    pub fn new(device: &'a Device, inputs: &'a [&'a Buffer], may_pack: bool) -> Self {
        Self { device, inputs, may_pack, temporaries: Mutex::default(), packed: OnceLock::new() }
    }
}

impl Workspace for OpWorkspace<'_> {
    fn tuning(&self) -> &Tuning {
        &self.device.limits().tuning
    }

    fn dry_run(&self) -> Option<&dyn DryRun> {
        self.device.dry_run().map(|notes| notes as _)
    }

    fn temporary(&self, bytes: u64) -> Result<Memory> {
        let buffer = self.device.try_alloc(bytes)?;
        let memory = buffer.memory.clone();
        let held = lock(&self.temporaries).try_push(buffer);
        held.map(|()| memory).map_err(|_| error!(Kernel, "a tuned path has too many temporaries"))
    }

    fn packed(
        &self,
        input: usize,
        format: &PackFormat,
        bytes: u64,
        pack: &dyn Fn(&Memory) -> Result<()>,
    ) -> Result<Option<Memory>> {
        let copy = &self.inputs[input].packed;
        if !self.may_pack || self.packed.get().is_some() || !copy.was_wanted.swap(true, Ordering::Relaxed) {
            return Ok(None);
        }
        let slot = copy.slot.get_or_init(|| self.device.core.packed_copies.new_slot());
        let kept = lock(slot).as_ref().map(|(kept, buffer)| (kept == format).then(|| buffer.clone()));
        let buffer = match kept {
            Some(Some(buffer)) => buffer,
            // The copy has another format. Replacing it would repack on every op if two views were used alternately.
            Some(None) => return Ok(None),
            None => {
                let Some(buffer) = self.device.alloc_if_room(bytes)?.map(Arc::new) else { return Ok(None) };
                pack(&buffer.memory)?;
                lock(slot).get_or_insert_with(|| (format.clone(), buffer.clone()));
                buffer
            }
        };
        Ok(Some(self.packed.get_or_init(|| buffer).memory.clone()))
    }

    fn run(&self, op: &Op, inputs: &[Binding], output: &Binding) -> Result<()> {
        let (backend, operands) = (&self.device.core.backend, [inputs, std::slice::from_ref(output)].concat());
        // The tuned op counts as one launch, and is retried as a whole if memory runs out.
        self.device.execute(op, op.lower(self.device.limits()), &operands, None, &|dispatch| backend.launch(dispatch))
    }
}
