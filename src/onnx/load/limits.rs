//! The limits on a model, which `docs/limits.md` states. Each is checked before the memory that it guards is taken.

use crate::Result;
use crate::error::ensure;

/// The most that a model may have of one thing.
pub(super) struct Limit {
    most: u64,
    of: &'static str,
}

/// A limit on something that inlining functions multiplies, which is also held in proportion to the file.
pub(super) struct Expansion {
    limit: Limit,
    /// What any file may have, however small.
    free: u64,
    per_file_byte: u64,
}

/// With functions inlined, as are the values. The largest exports have about 100,000.
pub(super) const NODES: Limit = Limit { most: 1_000_000, of: "nodes" };
const VALUES: Limit = Limit { most: 2_000_000, of: "values" };
pub(super) const TENSORS: Limit = Limit { most: 1_000_000, of: "stored tensors" };
pub(super) const ATTRIBUTES: Limit = Limit { most: 256, of: "attributes on one node or function" };
/// A node has some 15.
pub(super) const PARTS: Limit = Limit { most: 5_000_000, of: "names, messages and listed integers" };
/// The outline writes a message's length in four bytes of seven bits, so this must stay below 2²⁸.
pub(super) const OUTLINE_BYTES: Limit = Limit { most: 128 << 20, of: "bytes beside its weights" };
/// A small file can make any number of calls.
const INLINED_BYTES: Limit = Limit { most: 256 << 20, of: "bytes of inlined functions" };

/// A node takes about a kilobyte to load. One that is written out takes 20 bytes or more of the file, so only calls of
/// functions can pass these.
pub(super) const EXPANDED_NODES: Expansion = Expansion { limit: NODES, free: 10_000, per_file_byte: 1 };
pub(super) const EXPANDED_VALUES: Expansion = Expansion { limit: VALUES, free: 20_000, per_file_byte: 2 };
pub(super) const EXPANDED_BYTES: Expansion = Expansion { limit: INLINED_BYTES, free: 4 << 20, per_file_byte: 256 };

/// Of subgraphs and calls of functions together. Every pass over a graph recurses this deep at most.
const MAX_NESTING: usize = 30;

/// What weights may take, however small their files are, and for each byte of those.
const FREE_WEIGHT_BYTES: u64 = 64 << 20;
const WEIGHT_BYTES_PER_FILE_BYTE: u64 = 256;

impl Limit {
    pub fn check(&self, found: u64) -> Result<()> {
        let Self { most, of } = self;
        ensure!(
            found <= *most,
            Unsupported,
            "the graph is too large: it has more than {most} {of}; export the model in parts"
        );
        Ok(())
    }
}

impl Expansion {
    pub fn check(&self, found: u64, file_bytes: u64) -> Result<()> {
        self.limit.check(found)?;
        let (most, of) = (file_bytes.saturating_mul(self.per_file_byte).saturating_add(self.free), self.limit.of);
        ensure!(
            found <= most,
            Unsupported,
            "its functions expand to more than {most} {of}, the most for a file of {file_bytes} bytes; if you trust \
             the model, write them out with `onnx.inliner`"
        );
        Ok(())
    }
}

pub(super) fn check_nesting(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_NESTING,
        Unsupported,
        "subgraphs and functions are nested more than {MAX_NESTING} deep, or a function calls itself"
    );
    Ok(())
}

/// Sparse tensors, tensors in functions, and tensors that share external data can ask for any size.
pub(super) fn check_weights(bytes: u64, file_bytes: u64) -> Result<()> {
    let most = file_bytes.saturating_mul(WEIGHT_BYTES_PER_FILE_BYTE).saturating_add(FREE_WEIGHT_BYTES);
    ensure!(
        bytes <= most,
        Unsupported,
        "the weights would take {bytes} bytes, and the most for {file_bytes} stored bytes is {most}; save each \
         weight dense, and once"
    );
    Ok(())
}
