//! Remembers the results of shape arithmetic, which makes up most of the nodes of an exported model.
//!
//! A result is found by its operator and by the contents of its inputs. So the layers of a model share results within a
//! run, and a later run computes only what depends on a size that has changed. A result is forgotten after the first
//! run that does not use it.

use rustc_hash::FxHashMap;

use super::SMALL;
use super::value::RunValue;
use crate::{Device, Tensor};

/// The most results that are kept, which bounds their memory during a `Loop`. Their elements then take at most half of
/// the host's spare memory.
const MAX_RESULTS: usize = 1024;

#[derive(Default)]
pub(super) struct Memo {
    results: FxHashMap<Box<[u64]>, Remembered>,
    /// The key that is being built or looked up. It is kept to save an allocation for each node.
    key: Vec<u64>,
}

struct Remembered {
    outputs: Vec<RunValue>,
    is_used: bool,
}

/// One input of a node, as far as the node's result depends on it.
pub(super) enum Argument<'a> {
    Omitted,
    Shape(&'a Tensor),
    Elements(&'a RunValue),
}

/// Appends the dtype and the shape of a tensor to a key. No such description is a prefix of another.
pub(super) fn describe(tensor: &Tensor, key: &mut Vec<u64>) {
    key.extend([1 + tensor.dtype() as u64, tensor.rank() as u64]);
    key.extend(tensor.shape().iter().map(|&size| size as u64));
}

impl Memo {
    /// Makes a node the current one, or gives `None` if an input is not a small tensor on the host. `computation`
    /// identifies the function that it computes.
    pub fn select<'a>(
        &mut self,
        computation: usize,
        arguments: impl Iterator<Item = Option<Argument<'a>>>,
        host: &Device,
    ) -> Option<()> {
        self.key.clear();
        self.key.push(computation as u64);
        for argument in arguments {
            match argument? {
                Argument::Omitted => self.key.push(0),
                Argument::Shape(tensor) => describe(tensor, &mut self.key),
                Argument::Elements(value) => self.key.extend(value.contents(host)?),
            }
        }
        Some(())
    }

    /// The outputs of the current node, if they are remembered.
    pub fn find(&mut self) -> Option<&[RunValue]> {
        let found = self.results.get_mut(&self.key[..])?;
        found.is_used = true;
        Some(&found.outputs)
    }

    /// Remembers the outputs of the current node, if they are small and on the host.
    pub fn remember(&mut self, outputs: &[RunValue], host: &Device) {
        let len: usize = outputs.iter().map(|output| output.tensor().len()).sum();
        if self.results.len() < MAX_RESULTS && len <= SMALL && outputs.iter().all(|it| it.contents(host).is_some()) {
            self.results.insert(self.key[..].into(), Remembered { outputs: outputs.to_vec(), is_used: true });
        }
    }

    /// Forgets the results that the run has not used.
    pub fn end_run(&mut self) {
        self.results.retain(|_, result| std::mem::take(&mut result.is_used));
    }
}
