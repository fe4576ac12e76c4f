//! The memory that a tuned path borrows from its device: temporaries, and packed copies of weights.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use arrayvec::ArrayVec;

use super::{Buffer, Device};
use crate::Result;
use crate::backend::{Binding, Form, Memory, Workspace};
use crate::error::error;
use crate::op::Op;
use crate::sync::lock;

/// No tuned path needs more at once.
const MAX_TEMPORARIES: usize = 4;

type Slot = Mutex<Option<(Form, Arc<Buffer>)>>;

/// A buffer's one packed copy. It is made on the second request, which is what tells a weight from an activation.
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
        if slots.len() == slots.capacity() {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push(Arc::downgrade(&slot));
        slot
    }

    /// Whether there were any. One that an op is reading goes when that op ends.
    pub fn drop_all(&self) -> bool {
        let slots = lock(&self.0);
        slots.iter().filter_map(Weak::upgrade).filter(|slot| lock(slot).take().is_some()).count() > 0
    }
}

/// Holds what one op has borrowed, until it ends.
pub(super) struct Loans<'a> {
    device: &'a Device,
    inputs: &'a [&'a Buffer],
    may_pack: bool,
    temporaries: Mutex<ArrayVec<Buffer, MAX_TEMPORARIES>>,
    packed: OnceLock<Arc<Buffer>>,
}

impl<'a> Loans<'a> {
    pub fn new(device: &'a Device, inputs: &'a [&'a Buffer], may_pack: bool) -> Self {
        Self { device, inputs, may_pack, temporaries: Mutex::default(), packed: OnceLock::new() }
    }
}

impl Workspace for Loans<'_> {
    fn temporary(&self, bytes: u64) -> Result<Memory> {
        let buffer = self.device.try_alloc(bytes)?;
        let memory = buffer.memory.clone();
        let held = lock(&self.temporaries).try_push(buffer);
        held.map(|()| memory).map_err(|_| error!(Kernel, "a tuned path has too many temporaries"))
    }

    fn packed(
        &self,
        input: usize,
        form: &Form,
        bytes: u64,
        pack: &dyn Fn(&Memory) -> Result<()>,
    ) -> Result<Option<Memory>> {
        let copy = &self.inputs[input].packed;
        if !self.may_pack || self.packed.get().is_some() || !copy.was_wanted.swap(true, Ordering::Relaxed) {
            return Ok(None);
        }
        let slot = copy.slot.get_or_init(|| self.device.core.packed_copies.new_slot());
        let kept = lock(slot).as_ref().map(|(kept, buffer)| (kept == form).then(|| buffer.clone()));
        let buffer = match kept {
            Some(Some(buffer)) => buffer,
            // Two views that took turns would otherwise be packed again every time.
            Some(None) => return Ok(None),
            None => {
                let Some(buffer) = self.device.alloc_if_room(bytes)?.map(Arc::new) else { return Ok(None) };
                pack(&buffer.memory)?;
                lock(slot).get_or_insert_with(|| (form.clone(), buffer.clone()));
                buffer
            }
        };
        Ok(Some(self.packed.get_or_init(|| buffer).memory.clone()))
    }

    fn run(&self, op: &Op, inputs: &[Binding], output: &Binding) -> Result<()> {
        let (backend, operands) = (&self.device.core.backend, [inputs, std::slice::from_ref(output)].concat());
        // The tuned op counts as one launch, and is retried as a whole if memory runs out.
        self.device.execute(op, op.lower(backend.limits()), &operands, None, &|dispatch| backend.launch(dispatch))
    }
}
