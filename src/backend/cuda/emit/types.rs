//! Translates WGSL's types to C structs with the same layout, and writes the code that constructs and indexes their
//! values.

use naga::{Handle, Scalar, ScalarKind, Type, TypeInner, VectorSize};

use super::text::{join, operand};
use super::unit::Unit;
use crate::Result;
use crate::kernel::{MatrixType, ScalarType};

const COMPONENTS: [&str; 4] = ["x", "y", "z", "w"];
const ARRAY: &str = "template <class T, int N> struct array { T at[N]; };";

impl ScalarType {
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32 | Self::F64)
    }

    /// The type's names in C and in WGSL, and its letter in a vector's name.
    fn spellings(self) -> (&'static str, &'static str, char) {
        match self {
            Self::Bool => ("bool", "bool", 'b'),
            Self::U32 => ("unsigned", "u32", 'u'),
            Self::I32 => ("int", "i32", 'i'),
            Self::F16 => ("f16", "f16", 'h'),
            Self::F32 => ("float", "f32", 'f'),
            Self::F64 => ("double", "f64", 'd'),
        }
    }

    pub fn c(self) -> &'static str {
        self.spellings().0
    }

    /// The suffix of this type's C literals and math functions, as in `1.0f` and `sinf`.
    pub fn float_suffix(self) -> &'static str {
        if matches!(self, Self::F16 | Self::F32) { "f" } else { "" }
    }
}

/// The type of a vector, or of a scalar if `size` is 1.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    pub kind: ScalarType,
    pub size: usize,
}

impl Shape {
    pub fn scalar(self) -> Self {
        Self { size: 1, ..self }
    }

    pub fn label(self) -> String {
        let (_, wgsl, letter) = self.kind.spellings();
        match self.size {
            1 => wgsl.into(),
            size => format!("vec{size}{letter}"),
        }
    }

    /// The code for one component of `code`. A scalar is broadcast, so it is its own every component.
    pub fn component(self, code: &str, index: usize) -> String {
        match self.size {
            1 => code.into(),
            _ => format!("{}.{}", operand(code), COMPONENTS[index]),
        }
    }
}

pub(super) enum Index {
    Known(u32),
    /// Code of type `unsigned`.
    Computed(String),
}

/// Whether array elements of this type are followed by padding, as a vec3 is.
fn is_padded(element: &TypeInner) -> bool {
    matches!(element, TypeInner::Vector { size: VectorSize::Tri, .. })
}

/// The code for the value in an array's slot.
pub(super) fn in_slot(slot: String, element: &TypeInner) -> String {
    if is_padded(element) { slot + ".value" } else { slot }
}

impl Unit<'_> {
    pub fn kind(&self, scalar: Scalar) -> Result<ScalarType> {
        ScalarType::of(scalar).ok_or_else(|| {
            let letter = match scalar.kind {
                ScalarKind::Uint => 'u',
                ScalarKind::Sint | ScalarKind::AbstractInt => 'i',
                _ => 'f',
            };
            self.refuse(format_args!("the type {letter}{}", scalar.width * 8))
        })
    }

    pub fn shape(&self, inner: &TypeInner) -> Result<Shape> {
        let (scalar, size) = match *inner {
            TypeInner::Scalar(scalar) | TypeInner::Atomic(scalar) => (scalar, 1),
            TypeInner::Vector { size, scalar } => (scalar, size as usize),
            ref other => return Err(self.refuse_variant("type", other)),
        };
        let kind = self.kind(scalar)?;
        Ok(Shape { kind, size })
    }

    pub fn shape_name(&mut self, shape: Shape) -> String {
        if shape.kind == ScalarType::F16 {
            self.define_half();
        }
        if shape.size == 1 {
            return shape.kind.c().into();
        }
        // The alignment lets the compiler load a vector with one instruction.
        let alignment = match (shape.kind, shape.size) {
            (ScalarType::Bool, _) | (_, 3) => "",
            (ScalarType::F16, 2) => "__align__(4) ",
            (ScalarType::F16, _) => "__align__(8) ",
            (ScalarType::F64, _) | (_, 4) => "__align__(16) ",
            _ => "__align__(8) ",
        };
        let (name, members) = (shape.label(), COMPONENTS[..shape.size].join(", "));
        let scalar = shape.kind.c();
        self.define(&format!("struct {alignment}{name} {{ {scalar} {members}; }};"));
        name
    }

    pub fn type_name(&mut self, ty: Handle<Type>) -> Result<String> {
        let module = self.module;
        let TypeInner::Struct { members, .. } = &module.types[ty].inner else {
            return self.inner_name(&module.types[ty].inner);
        };
        let mut body = String::new();
        for (index, (member, gap)) in members.iter().zip(self.gaps(ty)).enumerate() {
            // A runtime-sized array at the end is a buffer of its own.
            if module.types[member.ty].inner.is_dynamically_sized(&module.types) {
                break;
            }
            let member_type = self.type_name(member.ty)?;
            body += &format!("    {member_type} {};\n", self.structs[ty.index()].1[index]);
            if gap > 0 {
                self.define_padding();
                body += &format!("    padding<{gap}> gap{index};\n");
            }
        }
        let name = self.structs[ty.index()].0.clone();
        self.define(&format!("struct {name} {{\n{body}}};"));
        Ok(name)
    }

    /// The name of any type but a struct.
    pub fn inner_name(&mut self, inner: &TypeInner) -> Result<String> {
        if let Some(matrix) = MatrixType::of(inner) {
            return self.fragments_name(matrix);
        }
        let (slot, count) = match *inner {
            TypeInner::Matrix { columns, rows: size, scalar } => {
                let column = TypeInner::Vector { size, scalar };
                let name = self.inner_name(&column)?;
                (self.slot_name(name, &column), columns as u32)
            }
            TypeInner::Array { base, size, .. } => {
                let name = self.type_name(base)?;
                (self.slot_name(name, &self.module.types[base].inner), self.length(size)?)
            }
            _ => return Ok(self.shape_name(self.shape(inner)?)),
        };
        self.define(ARRAY);
        Ok(format!("array<{slot}, {count}>"))
    }

    /// The type that holds an element of an array.
    pub fn slot_name(&mut self, name: String, element: &TypeInner) -> String {
        if !is_padded(element) {
            return name;
        }
        self.define_padded();
        format!("padded<{name}>")
    }

    /// Constructs a value from the code and type of each part. The code of a vector within a vector is written once for
    /// each of its components, so it must be safe to repeat.
    pub fn compose(&mut self, ty: Handle<Type>, parts: &[(String, &TypeInner)]) -> Result<String> {
        let name = self.type_name(ty)?;
        let mut items = Vec::new();
        let gaps = self.gaps(ty);
        let inner = &self.module.types[ty].inner;
        for (index, (code, part)) in parts.iter().enumerate() {
            items.push(match inner {
                TypeInner::Vector { .. } => {
                    let shape = self.shape(part)?;
                    join(shape.size, ", ", |k| shape.component(code, k))
                }
                TypeInner::Struct { .. } if gaps[index] > 0 => format!("{code}, {{}}"),
                TypeInner::Struct { .. } => code.clone(),
                _ if is_padded(part) => format!("{{{code}}}"),
                _ => code.clone(),
            });
        }
        Ok(match inner {
            TypeInner::Vector { .. } | TypeInner::Struct { .. } => {
                format!("{name}{{{}}}", items.join(", "))
            }
            _ => format!("{name}{{{{{}}}}}", items.join(", ")),
        })
    }

    pub fn member(&self, code: &str, ty: Handle<Type>, index: usize) -> String {
        format!("{}.{}", operand(code), self.structs[ty.index()].1[index])
    }

    /// Indexes a vector, a matrix or a fixed-size array. The index is clamped.
    pub fn element(&mut self, code: &str, container: &TypeInner, index: Index) -> Result<String> {
        let (count, element) = match *container {
            TypeInner::Vector { size, .. } => {
                return self.vector_element(code, container, size, index);
            }
            TypeInner::Matrix { columns, rows: size, scalar } => (columns as u32, &TypeInner::Vector { size, scalar }),
            TypeInner::Array { base, size, .. } => (self.length(size)?, &self.module.types[base].inner),
            ref other => return Err(self.refuse_variant("indexed type", other)),
        };
        let index = match index {
            Index::Known(index) => index.min(count - 1).to_string(),
            Index::Computed(index) if !self.checks_bounds => index,
            Index::Computed(index) => format!("min({index}, {}u)", count - 1),
        };
        Ok(in_slot(format!("{}.at[{index}]", operand(code)), element))
    }

    fn vector_element(&mut self, code: &str, vector: &TypeInner, size: VectorSize, index: Index) -> Result<String> {
        let last = size as usize - 1;
        Ok(match index {
            Index::Known(index) => self.shape(vector)?.component(code, last.min(index as usize)),
            Index::Computed(index) => {
                let choices = join(last, "", |k| format!("k == {k} ? v.{} : ", COMPONENTS[k]));
                let name = format!("component_of{}", last + 1);
                self.define(&format!(
                    "template <class V> __device__ inline auto& {name}(V&& v, unsigned k) {{ return {choices}v.{}; }}",
                    COMPONENTS[last]
                ));
                format!("{name}({code}, {index})")
            }
        })
    }
}
