//! A value during a run, which may be on the host, on the model's device, or on both.

use std::sync::{Arc, OnceLock};

use super::{SMALL, memo};
use crate::error::error;
use crate::{Device, Result, Tensor};

/// What a value of the graph holds.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(RunValue),
    Sequence(Arc<[RunValue]>),
    /// An optional that is empty.
    Nothing,
}

impl Item {
    pub fn tensor(&self) -> Result<&RunValue> {
        match self {
            Self::Tensor(value) => Ok(value),
            Self::Sequence(_) => Err(error!(DType, "a sequence is given where a tensor is needed")),
            Self::Nothing => Err(error!(DType, "an empty optional is given where a tensor is needed")),
        }
    }

    pub fn into_tensor(self) -> Result<RunValue> {
        self.tensor().cloned()
    }
}

/// A tensor. Clones share both copies, so a value is moved between the host and the device at most once.
#[derive(Clone)]
pub(super) struct RunValue(Arc<Copies>);

struct Copies {
    first: Tensor,
    /// The copy on the other of the two devices, which is made when it is first needed.
    second: OnceLock<Tensor>,
    /// See [`RunValue::contents`].
    contents: OnceLock<Option<Vec<u64>>>,
}

impl RunValue {
    /// `tensor` must be on the host or on the model's device.
    pub fn new(tensor: Tensor) -> Self {
        Self(Arc::new(Copies { first: tensor, second: OnceLock::new(), contents: OnceLock::new() }))
    }

    /// The tensor, on the device on which it was made.
    pub fn tensor(&self) -> &Tensor {
        &self.0.first
    }

    /// The tensor, if it was made on the host.
    pub fn known(&self, host: &Device) -> Option<&Tensor> {
        (self.tensor().device() == host).then(|| self.tensor())
    }

    /// The dtype, the shape and the elements as words, if the tensor is small and was made on the host.
    pub fn contents(&self, host: &Device) -> Option<&[u64]> {
        let tensor = self.known(host).filter(|tensor| tensor.len() <= SMALL)?;
        let encode = || {
            let (mut words, bytes) = (Vec::new(), tensor.to_bytes().ok()?);
            memo::describe(tensor, &mut words);
            words.extend(bytes.chunks(8).map(|word| word.iter().fold(0, |high, &low| high << 8 | u64::from(low))));
            Some(words)
        };
        self.0.contents.get_or_init(encode).as_deref()
    }

    /// The tensor on `device`, which is the host or the model's.
    pub fn on(&self, device: &Device) -> Result<&Tensor> {
        if self.tensor().device() == device {
            return Ok(self.tensor());
        }
        if let Some(copy) = self.0.second.get() {
            return Ok(copy);
        }
        let copy = self.tensor().to_device(device)?;
        Ok(self.0.second.get_or_init(|| copy))
    }
}
