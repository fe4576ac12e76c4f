//! The limits on a model's size, which `docs/limits.md` states. They keep a small or damaged file from taking unbounded
//! memory, and each is checked before the memory that it guards is allocated. The numbers were chosen by reasoning, to
//! be well above what real exports need.

use crate::Result;
use crate::error::ensure;

/// The most that a model may have of one thing.
pub(super) struct Limit {
    most: u64,
    of: &'static str,
}

/// A limit on something that inlining functions multiplies. Beside the absolute limit, it must stay in proportion to
/// the size of the file.
pub(super) struct Expansion {
    limit: Limit,
    /// The amount that is allowed for any file, however small.
    free: u64,
    per_file_byte: u64,
}

/// Nodes and values are counted with functions inlined. The largest exports have about 100,000 nodes.
pub(super) const NODES: Limit = Limit { most: 1_000_000, of: "nodes" };
const VALUES: Limit = Limit { most: 2_000_000, of: "values" };
pub(super) const TENSORS: Limit = Limit { most: 1_000_000, of: "stored tensors" };
pub(super) const ATTRIBUTES: Limit = Limit { most: 256, of: "attributes on one node or function" };
/// A typical node has about 15 of these.
pub(super) const PARTS: Limit = Limit { most: 5_000_000, of: "names, messages and listed integers" };
/// The outline writes a message's length as a varint of four bytes, so this must stay below 2²⁸.
pub(super) const OUTLINE_BYTES: Limit = Limit { most: 128 << 20, of: "bytes beside its weights" };
/// A small file can call a function any number of times, and each call copies the function.
const INLINED_BYTES: Limit = Limit { most: 256 << 20, of: "bytes of inlined functions" };

/// A node takes about a kilobyte of memory to load. A node that is written out takes at least 20 bytes of the file, so
/// only function calls can exceed these three limits.
pub(super) const EXPANDED_NODES: Expansion = Expansion { limit: NODES, free: 10_000, per_file_byte: 1 };
pub(super) const EXPANDED_VALUES: Expansion = Expansion { limit: VALUES, free: 20_000, per_file_byte: 2 };
pub(super) const EXPANDED_BYTES: Expansion = Expansion { limit: INLINED_BYTES, free: 4 << 20, per_file_byte: 256 };

/// The deepest nesting of subgraphs and function calls together. It bounds the recursion of every pass over a graph.
const MAX_NESTING: usize = 30;

/// The weights may take this much memory whatever their files' size, and this much more for each byte of the files.
const FREE_WEIGHT_BYTES: u64 = 64 << 20;
const WEIGHT_BYTES_PER_FILE_BYTE: u64 = 256;

impl Limit {
    pub fn check(&self, found: u64) -> Result<()> {
        let Self { most, of } = self;
        ensure!(
            found <= *most,
            Unsupported,
            "the graph is too large: it has more than {most} {of}; split it with `onnx.utils.extract_model`"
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

/// Sparse tensors, tensors in functions, and tensors that share external data can all take far more memory than file.
pub(super) fn check_weights(bytes: u64, file_bytes: u64) -> Result<()> {
    let most = file_bytes.saturating_mul(WEIGHT_BYTES_PER_FILE_BYTE).saturating_add(FREE_WEIGHT_BYTES);
    ensure!(
        bytes <= most,
        Unsupported,
        "the weights would take {bytes} bytes, and the most for {file_bytes} stored bytes is {most}; if you trust \
         the model, save it again with the `onnx` package, with each weight dense and stored separately"
    );
    Ok(())
}
