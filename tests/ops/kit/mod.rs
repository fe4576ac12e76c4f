//! The harness of the op tests: host arrays for the references, random inputs in every layout, and the comparison of
//! results. [`conform`] is the entry point, and `case.rs` explains it.

mod array;
mod case;
mod compare;
mod cover;
mod layout;
mod num;
mod values;

pub use array::{Array, common_shape, for_each_index};
pub use case::{Case, Input, conform, conform_as, conform_in};
pub use compare::{Expected, Sum, Want, assert_values, assert_within, compare, refuses};
pub use layout::Layout;
pub use num::{DTypeRules, Num};
pub use values::{Rng, Values, edges};

use wgtensor::{DType, Device, Element, Result, Tensor};

pub use wgtensor::check::contract::{Contract, DTYPES};

/// Lengths on both sides of the vector, tile and workgroup sizes that kernels use.
pub const TILE_EDGES: [usize; 21] =
    [3, 4, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097];

/// The shapes for an op that treats every element alike: scalar, empty, of rank 8, and around each of [`TILE_EDGES`].
pub fn any_shapes() -> Vec<Vec<usize>> {
    let mut shapes =
        vec![vec![7, 5, 3], vec![], vec![1], vec![0], vec![2, 0, 3], vec![33, 65], vec![2, 1, 3, 2, 2, 1, 2, 3]];
    shapes.extend(TILE_EDGES.map(|n| if n < 1000 { vec![3, n] } else { vec![n] }));
    shapes
}

/// A tensor of rank 1.
pub fn vector<T: Element>(values: &[T], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()], device)
}

/// An F32 tensor of ones.
pub fn ones(shape: &[usize], device: &Device) -> Result<Tensor> {
    Tensor::ones(shape, DType::F32, device)
}
