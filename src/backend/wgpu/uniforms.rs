//! The host's image of the uniform buffer. Launches with equal parameters share a slot, which outlives their batch,
//! so a steady loop uploads no parameters at all.

use std::hash::{Hash, Hasher};

use rustc_hash::{FxHashMap, FxHasher};

/// The size of the buffer: about a thousand slots. When it is full it starts again.
pub(super) const BUFFER_BYTES: u64 = 1 << 20;
/// The most that one batch adds.
pub(super) const BATCH_BYTES: u64 = 128 << 10;

#[derive(Default)]
pub(super) struct Uniforms {
    words: Vec<u32>,
    /// How many of them the device has, or will have before the next batch runs.
    sent: usize,
    /// Where each slot starts, by a hash of its content.
    slots: FxHashMap<u64, usize>,
}

/// The start of a uniform, and the words of its slot, whose rest is zeros.
#[derive(Clone, Copy)]
pub(super) struct Content<'a> {
    params: &'a [u32],
    len: usize,
    hash: u64,
}

impl<'a> Content<'a> {
    pub fn new(params: &'a [u32], slot_bytes: usize) -> Self {
        let len = slot_bytes / 4;
        let (params, mut hasher) = (&params[..params.len().min(len)], FxHasher::default());
        (len, params).hash(&mut hasher);
        // The table takes the low bits, which are the weak ones of this hash.
        Self { params, len, hash: hasher.finish().rotate_left(32) }
    }
}

impl Uniforms {
    pub fn has_room(&self, bytes: u64) -> bool {
        self.unsent().1.len() as u64 + bytes <= BATCH_BYTES
    }

    /// The offset in bytes of a slot with this content.
    pub fn find(&self, content: Content) -> Option<u32> {
        let &start = self.slots.get(&content.hash)?;
        let (params, rest) = self.words.get(start..start + content.len)?.split_at(content.params.len());
        (params == content.params && rest.iter().all(|&word| word == 0)).then_some(4 * start as u32)
    }

    pub fn add(&mut self, content: Content) -> u32 {
        let start = self.words.len();
        self.words.extend_from_slice(content.params);
        self.words.resize(start + content.len, 0);
        self.slots.insert(content.hash, start);
        4 * start as u32
    }

    /// What the batch must upload first, and to which offset.
    pub fn unsent(&self) -> (u64, &[u8]) {
        (4 * self.sent as u64, bytemuck::cast_slice(&self.words[self.sent..]))
    }

    /// Ends a batch. A later one's upload runs after it, so that one may overwrite any slot.
    pub fn mark_sent(&mut self) {
        if 4 * self.words.len() as u64 + BATCH_BYTES > BUFFER_BYTES {
            self.words.clear();
            self.slots.clear();
        }
        self.sent = self.words.len();
    }
}
