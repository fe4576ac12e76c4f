//! Compiles a model's kernels in parallel, where a run would compile them one after another as it reached them.
//!
//! Which kernels a model needs depends on its inputs' sizes. So it makes a dry run with the sizes that it declares, as
//! it loads, or else with those of its first run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use arrayvec::ArrayVec;

use super::value::RunValue;
use super::{CompiledGraph, Run};
use crate::cache::hash_of;
use crate::onnx::ops::Cancel;
use crate::sync::lock;
use crate::{Device, Result, Tensor};

/// A smaller model has too few kernels to gain from a dry run.
const MIN_STEPS: usize = 4;
/// A dry run ends after this many steps beyond the main graph's own, by when a `Loop` has shown its kernels.
const MAX_EXTRA_STEPS: usize = 4096;

/// The hashes of the inputs' shapes for which there has been a dry run. There are two, since a decoder's prompt and its
/// tokens take different kernels. Later shapes need few that are new.
pub(super) type WarmShapes = Mutex<ArrayVec<u64, 2>>;

impl CompiledGraph {
    /// Whether [`Self::warm_up`] does anything. The CPU's kernels need no compilation to speak of.
    pub fn can_warm_up(&self) -> bool {
        !self.device.runs_on_host() && self.main.steps.len() >= MIN_STEPS
    }

    /// Compiles what a run with inputs of these shapes needs, unless that has been done. It reads none of their elements.
    pub fn warm_up(&self, inputs: &[Option<&Tensor>], cancel: Cancel) {
        if !self.can_warm_up() {
            return;
        }
        // Other threads' first runs wait here, since they would only compile the same kernels.
        let mut warm = lock(&self.warm_shapes);
        if warm.is_full() {
            return;
        }
        let shapes = inputs.iter().fold(0, |hash, input| hash_of((hash, input.map(Tensor::shape))));
        if warm.contains(&shapes) {
            return;
        }
        warm.push(shapes);
        let device = self.device.for_dry_run();
        // The dry run stops at a node that reads a result, and the run itself compiles what comes after. The run also
        // meets and reports any real failure again.
        let reached_the_end = self.dry_run(&device, inputs, cancel);
        if let Err(cause) = device.compile_noted(|| cancel.check()).and(reached_the_end) {
            log::debug!("not all of a model's kernels were compiled ahead of its run: {cause}");
        }
    }

    /// Runs a copy of the model on `device`, a handle for a dry run. The copy shares no value that is computed or moved
    /// on demand, so none of its garbage can reach a real run.
    fn dry_run(&self, device: &Device, inputs: &[Option<&Tensor>], cancel: Cancel) -> Result<()> {
        let on_handle = |tensor: &Tensor| match tensor.device() == device {
            true => tensor.on_handle(device),
            false => Ok(tensor.clone()),
        };
        let constant = |held: &RunValue| on_handle(held.tensor()).map(RunValue::new);
        let copy = Self {
            device: device.clone(),
            constants: self
                .constants
                .iter()
                .map(|held| held.as_ref().map(constant).transpose())
                .collect::<Result<_>>()?,
            memo: Arc::default(),
            ..self.clone()
        };
        let inputs = inputs.iter().map(|input| input.map(on_handle).transpose()).collect::<Result<Vec<_>>>()?;
        let (stop, mut steps) = (AtomicBool::new(false), 0);
        let options = Run::default().cancel(&stop).progress(|_, total| {
            steps += 1;
            stop.store(steps > total + MAX_EXTRA_STEPS || cancel.check().is_err(), Ordering::Relaxed);
        });
        copy.take_steps(&Vec::from_iter(inputs.iter().map(Option::as_ref)), options).map(drop)
    }
}
