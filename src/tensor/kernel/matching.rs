//! Matches a launch's arguments with what its kernel declares. Nothing here touches a device.

use super::{Given, Launch};
use crate::error::{ensure, error};
use crate::kernel::user::{Parameter, Space};
use crate::layout::checked_shape;
use crate::op::Spec;
use crate::tensor::expect_device;
use crate::{DType, Result};

/// An argument's position among the kernel's parameters, and the size of its data.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub parameter: usize,
    pub bytes: u64,
}

impl Launch<'_> {
    /// One match for each argument.
    pub(super) fn match_arguments(&self) -> Result<Vec<Match>> {
        let (kernel, parameters) = (&self.kernel.0.name, &self.kernel.0.parameters);
        let declared: Vec<&str> = parameters.iter().map(|parameter| parameter.name.as_str()).collect();
        let positions = self.positions("binding", &declared, self.arguments.iter().map(|(name, _)| name))?;
        let mut matches = Vec::new();
        for (&parameter, (_, given)) in positions.iter().zip(&self.arguments) {
            matches.push(Match { parameter, bytes: self.check(&parameters[parameter], given)? });
        }
        for (position, Parameter { name, space, is_used, .. }) in parameters.iter().enumerate() {
            let (_, setters) = spelling(*space);
            let is_settled = !is_used || positions.contains(&position);
            ensure!(is_settled, InvalidArgument, "{kernel}: the binding `{name}` is missing; give it with {setters}");
        }
        Ok(matches)
    }

    /// The constants that the kernel uses, in its own order, each with the bits of its value as an `f64`.
    pub(super) fn match_constants(&self) -> Result<Vec<(usize, u64)>> {
        let (kernel, constants) = (&self.kernel.0.name, &self.kernel.0.constants);
        let declared: Vec<&str> = constants.iter().map(|constant| constant.name.as_str()).collect();
        let positions = self.positions("`override`", &declared, self.constants.iter().map(|(name, _)| name))?;
        let mut values = Vec::new();
        for (position, constant) in constants.iter().enumerate() {
            let name = &constant.name;
            let Some(given) = positions.iter().position(|&given| given == position) else {
                let is_settled = constant.has_default || !constant.is_used;
                ensure!(is_settled, InvalidArgument, "{kernel}: `{name}` has no default; give it with `constant`");
                continue;
            };
            let bits = self.constants[given].1.to_bits(&format!("{kernel}: `{name}`"), constant.dtype)?;
            let value = match constant.dtype {
                DType::F64 => f64::from_bits(bits),
                DType::F32 | DType::F16 => f32::from_bits(bits as u32).into(),
                DType::I32 => (bits as i32).into(),
                _ => (bits as u32).into(),
            };
            ensure!(value.is_finite(), InvalidArgument, "{kernel}: `{name}` is {value}, and a constant must be finite");
            values.extend(constant.is_used.then_some((position, value.to_bits())));
        }
        Ok(values)
    }

    /// The position in `declared` of each name that was given. An unknown or repeated name is an error.
    fn positions<'n>(
        &self,
        what: &str,
        declared: &[&str],
        given: impl Iterator<Item = &'n String>,
    ) -> Result<Vec<usize>> {
        let (kernel, mut positions) = (&self.kernel.0.name, Vec::new());
        for name in given {
            let position = declared.iter().position(|known| known == name).ok_or_else(|| {
                error!(InvalidArgument, "{kernel}: the kernel has no {what} `{name}`; it has {declared:?}")
            })?;
            ensure!(!positions.contains(&position), InvalidArgument, "{kernel}: the {what} `{name}` is given twice");
            positions.push(position);
        }
        Ok(positions)
    }

    /// Checks an argument against its parameter, and gives the size of its data in bytes.
    fn check(&self, parameter: &Parameter, given: &Given) -> Result<u64> {
        let (kernel, name) = (&self.kernel.0.name, &parameter.name);
        let (space, setter) = match given {
            Given::Input(_) => (Space::Read, "input"),
            Given::Output(..) => (Space::ReadWrite, "output"),
            Given::Update(_) => (Space::ReadWrite, "update"),
            Given::Uniform(_) => (Space::Uniform, "uniform"),
        };
        let (declaration, setters) = spelling(parameter.space);
        ensure!(
            space == parameter.space,
            InvalidArgument,
            "{kernel}: `{name}` is a `{declaration}`, so give it with {setters}, not `{setter}`"
        );
        let op = format!("{kernel}: `{name}`");
        let on_device =
            |tensor: &crate::Tensor| expect_device(&op, &self.device, [tensor]).map(|()| tensor.spec.clone());
        let spec = match given {
            Given::Input(tensor) => on_device(tensor)?,
            Given::Update(tensor) => on_device(tensor)?,
            Given::Output(shape, dtype) => Spec::dense(*dtype, checked_shape(&op, shape)?),
            Given::Uniform(bytes) => return parameter.check_uniform(kernel, bytes.len()).map(|()| bytes.len() as u64),
        };
        parameter.check_tensor(kernel, spec.dtype, spec.shape(), spec.bytes())?;
        Ok(spec.bytes())
    }
}

/// How WGSL declares such a variable, and which methods give it.
fn spelling(space: Space) -> (&'static str, &'static str) {
    match space {
        Space::Uniform => ("var<uniform>", "`uniform`"),
        Space::Read => ("var<storage, read>", "`input`"),
        Space::ReadWrite => ("var<storage, read_write>", "`output` or `update`"),
    }
}
