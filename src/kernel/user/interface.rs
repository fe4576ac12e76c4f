//! The buffers and constants that a kernel takes, and the rules for which tensors may be bound to a buffer.

use naga::{AddressSpace, ArraySize, Handle, Module, Scalar, Type, TypeInner};

use crate::error::ensure;
use crate::kernel::leaf_types;
use crate::{DType, Result};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Space {
    Uniform,
    Read,
    ReadWrite,
}

/// A variable with a `@binding`.
pub(crate) struct Parameter {
    pub name: String,
    pub space: Space,
    /// Whether the entry point reaches it.
    pub is_used: bool,
    /// The type as WGSL spells it.
    ty: String,
    /// The distinct dtypes of the scalars in the type.
    dtypes: Vec<DType>,
    /// The size of the type, without the runtime-sized array at its end if it has one.
    pub fixed_bytes: u64,
    /// The stride in bytes of that runtime-sized array.
    pub stride: Option<u64>,
    has_vec3_items: bool,
}

/// An `override`.
pub(crate) struct Constant {
    pub name: String,
    /// The key under which naga takes its value: its `@id`, or else its name.
    pub key: String,
    pub dtype: DType,
    pub has_default: bool,
    pub is_used: bool,
}

/// Every parameter and constant that the module declares, all marked as unused.
pub(super) fn declared(module: &Module) -> (Vec<Parameter>, Vec<Constant>) {
    let parameters = module.global_variables.iter().filter_map(|(_, variable)| Parameter::new(module, variable));
    let constants = module.overrides.iter().filter_map(|(_, constant)| {
        let name = constant.name.clone()?;
        Some(Constant {
            key: constant.id.map_or_else(|| name.clone(), |id| id.to_string()),
            name,
            dtype: dtype_of(module.types[constant.ty].inner.scalar()?)?,
            has_default: constant.init.is_some(),
            is_used: false,
        })
    });
    (parameters.collect(), constants.collect())
}

/// Marks those that remain in `module`, which has been narrowed to what the entry point reaches.
pub(super) fn mark_used(module: &Module, parameters: &mut [Parameter], constants: &mut [Constant]) {
    for Parameter { name, is_used, .. } in parameters {
        *is_used = module.global_variables.iter().any(|(_, variable)| variable.name.as_ref() == Some(name));
    }
    for Constant { name, is_used, .. } in constants {
        *is_used = module.overrides.iter().any(|(_, constant)| constant.name.as_ref() == Some(name));
    }
}

fn dtype_of(scalar: Scalar) -> Option<DType> {
    Some(match scalar {
        Scalar::BOOL => DType::Bool,
        Scalar::U32 => DType::U32,
        Scalar::I32 => DType::I32,
        Scalar::F16 => DType::F16,
        Scalar::F32 => DType::F32,
        Scalar::F64 => DType::F64,
        _ => return None,
    })
}

impl Parameter {
    fn new(module: &Module, variable: &naga::GlobalVariable) -> Option<Self> {
        use naga::common::wgsl::TypeContext;
        let space = match variable.space {
            AddressSpace::Uniform => Space::Uniform,
            AddressSpace::Storage { access } if access.contains(naga::StorageAccess::STORE) => Space::ReadWrite,
            AddressSpace::Storage { .. } => Space::Read,
            _ => return None,
        };
        let inner = |ty: Handle<Type>| &module.types[ty].inner;
        let (start, last) = match inner(variable.ty) {
            TypeInner::Struct { members, .. } => members.last().map(|member| (member.offset, member.ty))?,
            _ => (0, variable.ty),
        };
        let (fixed_bytes, stride) = match *inner(last) {
            TypeInner::Array { size: ArraySize::Dynamic, stride, .. } => (start, Some(stride.into())),
            _ => (inner(variable.ty).size(module.to_ctx()), None),
        };
        let is_vec3 = |ty| matches!(inner(ty), TypeInner::Vector { size: naga::VectorSize::Tri, .. });
        let mut dtypes = Vec::new();
        for leaf in leaf_types(&module.types, variable.ty) {
            let scalar = if let TypeInner::Atomic(scalar) = *leaf { Some(scalar) } else { leaf.scalar() };
            dtypes.extend(scalar.and_then(dtype_of).filter(|dtype| !dtypes.contains(dtype)));
        }
        Some(Self {
            name: variable.name.clone()?,
            space,
            is_used: false,
            ty: module.to_ctx().type_to_string(variable.ty),
            dtypes,
            fixed_bytes: fixed_bytes.into(),
            stride,
            has_vec3_items: matches!(*inner(variable.ty), TypeInner::Array { base, .. } if is_vec3(base)),
        })
    }

    /// Whether a tensor of `dtype` may be bound. Words of `u32` can also hold the dtypes that WGSL lacks, packed.
    fn takes(&self, dtype: DType) -> bool {
        match (&self.dtypes[..], dtype) {
            // A kernel could write a byte other than 0 or 1, which is not a valid Bool.
            (_, DType::Bool) if self.space == Space::ReadWrite => false,
            ([DType::U32], DType::U8 | DType::I8 | DType::Bool | DType::F16 | DType::BF16) => true,
            ([DType::U32], DType::I64) => self.stride.unwrap_or(self.fixed_bytes).is_multiple_of(8),
            // No one dtype is right for a struct of several types, so its bytes or words will do.
            ([_, _, ..], DType::U8 | DType::U32) => true,
            (dtypes, _) => dtypes.contains(&dtype),
        }
    }

    /// Fails unless a dense tensor of this dtype, shape and size is a value of the variable's type.
    pub fn check_tensor(&self, kernel: &str, dtype: DType, shape: &[usize], bytes: u64) -> Result<()> {
        let Self { name, ty, dtypes, fixed_bytes, .. } = self;
        ensure!(
            self.takes(dtype),
            DType,
            "{kernel}: `{name}` has the type {ty}, which holds {dtypes:?}, and its tensor is {dtype}; cast the tensor"
        );
        ensure!(
            !(self.has_vec3_items && matches!(shape, [_, .., 3])),
            Shape,
            "{kernel}: `{name}` has the type {ty}, where a vec3 takes the room of 4 scalars, and its tensor has the \
             shape {shape:?}; pad the last axis to 4"
        );
        let given = || format!("its tensor, {dtype} {shape:?}, has {bytes}");
        let Some(stride) = self.stride else {
            let fits = bytes == *fixed_bytes;
            ensure!(fits, Shape, "{kernel}: `{name}` has the type {ty}, of {fixed_bytes} bytes, and {}", given());
            return Ok(());
        };
        let items = bytes.checked_sub(*fixed_bytes).filter(|&items| items > 0 || *fixed_bytes == 0);
        ensure!(
            items.is_some_and(|items| items.is_multiple_of(stride)),
            Shape,
            "{kernel}: `{name}` has the type {ty}, which takes {}a whole number of items of {stride} bytes, and {}",
            if *fixed_bytes > 0 { format!("{fixed_bytes} bytes and then ") } else { String::new() },
            given()
        );
        Ok(())
    }

    /// Fails unless a host value of this size can be the uniform.
    pub fn check_uniform(&self, kernel: &str, bytes: usize) -> Result<()> {
        let Self { name, ty, fixed_bytes, .. } = self;
        ensure!(
            bytes as u64 == *fixed_bytes,
            Shape,
            "{kernel}: `{name}` has the type {ty}, of {fixed_bytes} bytes with WGSL's padding, and its value has \
             {bytes}; give the Rust type the same fields and padding"
        );
        Ok(())
    }

    /// The size of the binding for `bytes` of data. Drivers bind whole words, and never an empty array.
    pub fn bound_bytes(&self, bytes: u64) -> u64 {
        bytes.max(self.stride.unwrap_or(0)).next_multiple_of(4)
    }

    /// How many items the binding has beyond those of the data.
    pub fn padding_items(&self, bytes: u64) -> u32 {
        self.stride.map_or(0, |stride| ((self.bound_bytes(bytes) - bytes) / stride) as u32)
    }
}
