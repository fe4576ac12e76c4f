//! Runs a user's kernel: gives each argument a buffer, in the order of the shader's bindings, and launches the grid.

use super::matching::Match;
use super::{Given, Launch};
use crate::device::{Argument, Waiting};
use crate::error::{ensure, error};
use crate::kernel::user::Choices;
use crate::op::MAX_GROUPS;
use crate::{DType, Device, Result, Tensor};

impl Launch<'_> {
    /// Launches a grid of workgroups, at most 65,535 along each axis, and gives the outputs in the order named.
    ///
    /// It does not wait for a GPU. A grid with a 0 in it runs nothing.
    pub fn run(mut self, workgroups: [u32; 3]) -> Result<Vec<Tensor>> {
        let (definition, device) = (self.kernel.0.clone(), self.device.clone());
        let (name, parameters) = (definition.name.as_str(), &definition.parameters);
        let (matches, constants) = (self.match_arguments()?, self.match_constants()?);
        ensure!(
            workgroups.iter().all(|&groups| groups as usize <= MAX_GROUPS),
            Unsupported,
            "{name}: the grid {workgroups:?} has more than {MAX_GROUPS} workgroups along an axis; fold it into the next"
        );
        let used = || matches.iter().map(|it| (it, &parameters[it.parameter])).filter(|(_, it)| it.is_used);
        let padding = used().map(|(it, parameter)| (it.parameter, parameter.padding_items(it.bytes)));
        let mut padded: Vec<_> = padding.filter(|&(_, items)| items > 0).collect();
        padded.sort_unstable();
        let longest = used().map(|(it, parameter)| (parameter.name.as_str(), parameter.bound_bytes(it.bytes)));
        let kernel = definition.specialized(Choices { constants, padded })?;
        let prepared = device.prepare(kernel.clone(), longest.max_by_key(|&(_, bytes)| bytes))?;

        // Inputs are evaluated first. A deferred input may be the only other holder of an updated tensor's buffer, and
        // evaluating it then saves a copy.
        for (_, given) in &mut self.arguments {
            if let Given::Input(tensor) = given {
                *tensor = if tensor.starts_its_buffer() { tensor.eval()? } else { tensor.copied(name)? };
            }
        }
        let (mut params, mut outputs, mut bound) = (Vec::new(), Vec::new(), Vec::new());
        for (&Match { parameter, bytes }, (_, given)) in matches.iter().zip(self.arguments) {
            let binding = kernel.storage.iter().position(|&index| index == parameter);
            let held = match given {
                Given::Output(shape, dtype) => {
                    outputs.push(Tensor::filled(name, &shape, 0.into(), dtype, &device)?.eval()?);
                    Held::Output(outputs.len() - 1)
                }
                Given::Uniform(data) if kernel.uniform == Some(parameter) => {
                    params = vec![0_u32; data.len().div_ceil(4)];
                    bytemuck::cast_slice_mut(&mut params)[..data.len()].copy_from_slice(&data);
                    continue;
                }
                _ if binding.is_none() => continue,
                Given::Uniform(data) => Held::Own(Tensor::upload(name, &data, &[data.len()], DType::U8, &device)?),
                Given::Input(tensor) => Held::Own(tensor),
                Given::Update(tensor) => {
                    tensor.make_writable(name, tensor.starts_its_buffer()).map(|()| Held::Update(tensor))?
                }
            };
            let bound_bytes = parameters[parameter].bound_bytes(bytes);
            let held = if bytes == 0 { Held::Own(placeholder(name, bound_bytes, &device)?) } else { held };
            bound.extend(binding.map(|binding| (binding, held, bound_bytes)));
        }
        if workgroups.contains(&0) {
            return Ok(outputs);
        }

        bound.sort_unstable_by_key(|&(binding, ..)| binding);
        let mut unclaimed: Vec<Option<&mut Tensor>> = outputs.iter_mut().map(Some).collect();
        let arguments = bound.iter_mut().zip(&kernel.shader.writable).map(|((_, held, bytes), &is_written)| {
            let tensor = match held {
                Held::Own(tensor) => tensor,
                Held::Update(tensor) => &mut **tensor,
                Held::Output(index) => unclaimed[*index].take()?,
            };
            Some(match is_written {
                true => Argument::Write(tensor.storage.exclusive()?, *bytes),
                false => Argument::Read(tensor.storage.buffer(Waiting::Allowed).ok()?, *bytes),
            })
        });
        let mut arguments: Vec<Argument> =
            arguments.collect::<Option<_>>().ok_or_else(|| error!(Kernel, "{name}: a new buffer is already shared"))?;
        device.launch(&prepared, &params, &mut arguments, workgroups)?;
        Ok(outputs)
    }
}

/// The tensor behind a storage binding.
enum Held<'a> {
    Own(Tensor),
    Update(&'a mut Tensor),
    /// A position among the outputs.
    Output(usize),
}

/// A buffer of zeros to bind in place of an empty tensor, since a binding cannot be empty.
fn placeholder(kernel: &str, bytes: u64, device: &Device) -> Result<Tensor> {
    Tensor::filled(kernel, &[bytes as usize / 4], 0.into(), DType::U32, device)?.eval()
}
