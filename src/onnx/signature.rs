//! A model's declared inputs and outputs, and the check of a run's inputs against them.

use std::collections::HashMap;

use super::{Dim, ValueInfo};
use crate::error::ensure;
use crate::{Device, Error, ErrorKind, Result, Tensor};

pub(super) struct Signature {
    /// The main block's inputs. The first `replaceable` are weights that a run may replace, and the rest are required.
    inputs: Vec<ValueInfo>,
    replaceable: usize,
    positions: HashMap<String, usize>,
    pub outputs: Vec<ValueInfo>,
}

impl Signature {
    pub fn new(inputs: Vec<ValueInfo>, replaceable: usize, outputs: Vec<ValueInfo>) -> Self {
        let positions = inputs.iter().enumerate().map(|(position, input)| (input.name.clone(), position)).collect();
        Self { inputs, replaceable, positions, outputs }
    }

    pub fn required(&self) -> &[ValueInfo] {
        &self.inputs[self.replaceable..]
    }

    /// Tensors with no particular elements, in the order of [`Self::bind`], if every required input has fixed sizes.
    pub fn placeholders(&self, device: &Device) -> Option<Vec<Option<Tensor>>> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
        let placeholder = |input: &ValueInfo| {
            let shape = input.shape.as_ref()?.iter().map(fixed).collect::<Option<Vec<_>>>()?;
            Tensor::unwritten(&input.name, &shape, input.dtype, device).ok().map(Some)
        };
        std::iter::repeat_n(Some(None), self.replaceable).chain(self.required().iter().map(placeholder)).collect()
    }

    /// Checks the given tensors, and returns them in the order of the main block's inputs. An input that is `None`
    /// takes its default.
    pub fn bind<'a>(&self, given: &[(&str, &'a Tensor)], device: &Device) -> Result<Vec<Option<&'a Tensor>>> {
        let mut bound = vec![None; self.inputs.len()];
        for &(name, tensor) in given {
            let Some(&position) = self.positions.get(name) else {
                return Err(self.refuse(format!("there is no input `{name}`")));
            };
            ensure!(bound[position].replace(tensor).is_none(), InvalidArgument, "the input `{name}` is given twice");
            check(&self.inputs[position], tensor, device)?;
        }
        let missing = self.inputs.iter().zip(&bound).skip(self.replaceable).find(|(_, tensor)| tensor.is_none());
        missing.map_or(Ok(()), |(input, _)| Err(self.refuse(format!("the input `{}` is missing", input.name))))?;
        Ok(bound)
    }

    /// Adds the likely cause to a run's `Shape` error, if two inputs disagree on a named size. Such inputs are not
    /// refused up front, because exporters often give one name to sizes that may differ.
    pub fn explain(&self, failure: Error, bound: &[Option<&Tensor>]) -> Error {
        if failure.kind() != ErrorKind::Shape {
            return failure;
        }
        let mut sizes = HashMap::new();
        for (input, tensor) in self.inputs.iter().zip(bound) {
            for (dim, &size) in input.shape.iter().flatten().zip(tensor.map_or(&[][..], Tensor::shape)) {
                let Dim::Named(name) = dim else { continue };
                let (first, first_size) = *sizes.entry(name).or_insert((input, size));
                if size != first_size {
                    let sizes = format!("`{name}` is {first_size} in one and {size} in the other");
                    return failure.within(format_args!("the model expects {first} and {input}, and {sizes}"));
                }
            }
        }
        failure
    }

    fn refuse(&self, problem: String) -> Error {
        let inputs: Vec<String> = self.required().iter().map(ValueInfo::to_string).collect();
        let inputs = if inputs.is_empty() { "no inputs".to_owned() } else { inputs.join(", ") };
        Error::new(ErrorKind::InvalidArgument, format!("{problem}; the model expects {inputs}"))
    }
}

fn check(input: &ValueInfo, tensor: &Tensor, device: &Device) -> Result<()> {
    let (name, dtype, shape) = (&input.name, tensor.dtype(), tensor.shape());
    ensure!(
        dtype == input.dtype,
        DType,
        "the input `{name}` is {dtype}, and the model expects {input}; cast it, as in `x.cast(DType::{})`",
        input.dtype
    );
    let fits = |dims: &Vec<Dim>| {
        let differs = |(dim, size): (&Dim, &usize)| matches!(dim, Dim::Fixed(fixed) if fixed != size);
        dims.len() == shape.len() && !dims.iter().zip(shape).any(differs)
    };
    ensure!(
        input.shape.as_ref().is_none_or(fits),
        Shape,
        "the input `{name}` has the shape {shape:?}, and the model expects {input}"
    );
    ensure!(
        tensor.device() == device,
        DeviceMismatch,
        "the input `{name}` is on {}, and the model on {device}{}; move it, as in `x.to_device(model.device())`",
        tensor.device(),
        if tensor.device().info().id == device.info().id { ", opened a second time by a builder" } else { "" }
    );
    Ok(())
}
