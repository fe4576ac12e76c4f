//! The host's copy of the uniform buffer, which holds each launch's parameters in a slot.
//!
//! Launches with equal parameters share a slot, and slots outlive their batch, so a steady loop uploads no parameters.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

/// The size of the uniform buffer, which holds about a thousand slots. When it is full, all slots are discarded.
pub(super) const BUFFER_BYTES: u64 = 1 << 20;
/// The most bytes of new slots in one batch, which is the size of the staging buffer that uploads them.
pub(super) const BATCH_BYTES: u64 = 128 << 10;

#[derive(Default)]
pub(super) struct Uniforms {
    words: Vec<u32>,
    /// How many of `words` earlier submissions have uploaded.
    sent: usize,
    /// Maps the hash of a slot's content to the slot's start in `words`.
    slots: FxHashMap<u64, usize>,
}

/// The content of a slot of `len` words: `params`, followed by zeros.
#[derive(Clone, Copy)]
pub(super) struct SlotContent<'a> {
    params: &'a [u32],
    len: usize,
    hash: u64,
}

impl<'a> SlotContent<'a> {
    pub fn new(params: &'a [u32], slot_bytes: usize) -> Self {
        let len = slot_bytes / 4;
        let (params, mut hasher) = (&params[..params.len().min(len)], FxHasher::default());
        (len, params).hash(&mut hasher);
        // The hash table indexes by the low bits, which are the weak ones of FxHash.
        Self { params, len, hash: hasher.finish().rotate_left(32) }
    }
}

impl Uniforms {
    pub fn has_room(&self, bytes: u64) -> bool {
        self.unsent().1.len() as u64 + bytes <= BATCH_BYTES
    }

    /// The offset in bytes of a slot with this content.
    pub fn find(&self, content: SlotContent) -> Option<u32> {
        let &start = self.slots.get(&content.hash)?;
        let (params, rest) = self.words.get(start..start + content.len)?.split_at(content.params.len());
        (params == content.params && rest.iter().all(|&word| word == 0)).then_some(4 * start as u32)
    }

    pub fn add(&mut self, content: SlotContent) -> u32 {
        let start = self.words.len();
        self.words.extend_from_slice(content.params);
        self.words.resize(start + content.len, 0);
        self.slots.insert(content.hash, start);
        4 * start as u32
    }

    /// The byte offset and the content of the new slots, which the batch must upload before its launches.
    pub fn unsent(&self) -> (u64, &[u8]) {
        (4 * self.sent as u64, bytemuck::cast_slice(&self.words[self.sent..]))
    }

    /// Ends a batch, and discards all slots if the next batch might not fit. That is safe because the next batch's
    /// upload runs after this batch's launches.
    pub fn mark_sent(&mut self) {
        if 4 * self.words.len() as u64 + BATCH_BYTES > BUFFER_BYTES {
            self.words.clear();
            self.slots.clear();
        }
        self.sent = self.words.len();
    }
}
