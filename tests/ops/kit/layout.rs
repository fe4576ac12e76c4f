//! The memory layouts in which each op gets its inputs: contiguous, and each kind of strided view.

use wgtensor::{DType, Device, Result, Tensor};

use super::{Array, DTypeRules, Input, Num, Rng};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Contiguous,
    /// The axes are stored in another order. A vector is stored as a column of a matrix.
    Transposed,
    /// Dense, but starting at an odd element of its buffer.
    Offset,
    /// Cut from the middle of a larger array, with gaps between its rows.
    Sliced,
    /// One axis has stride 0.
    Broadcast,
    /// Some strides are negative.
    Flipped,
}

impl Layout {
    pub const ALL: [Layout; 6] =
        [Layout::Contiguous, Layout::Transposed, Layout::Offset, Layout::Sliced, Layout::Broadcast, Layout::Flipped];

    /// Uploads `array` in this layout. `Broadcast` has to change the values, so the result includes the host's copy.
    pub fn place(self, mut array: Array, device: &Device, rng: &mut Rng) -> Result<Input> {
        let (shape, rank) = (array.shape.clone(), array.rank());
        let tensor = match (self, rank) {
            (Layout::Contiguous, _) => array.upload(device)?,
            (Layout::Offset, _) | (_, 0) => {
                let flat = array.clone().reshaped(&[array.values.len()]);
                with_poison_border(&flat, &[0], rng.pick(&[1, 3]), device)?.reshape(&shape)?
            }
            (Layout::Transposed, 1) => {
                with_poison_border(&array.clone().reshaped(&[shape[0], 1]), &[1], 1, device)?.squeeze(1)?
            }
            (Layout::Transposed, _) => {
                let order = stored_order(rank, rng);
                let mut back = vec![0; rank];
                order.iter().zip(0..).for_each(|(&axis, place)| back[axis] = place);
                array.permuted(&order).upload(device)?.permute(&back)?
            }
            (Layout::Sliced, _) => {
                let mut axes = vec![rng.below(rank), rank - 1];
                axes.dedup();
                with_poison_border(&array, &axes, 1, device)?
            }
            (Layout::Broadcast, _) => {
                let axis = rng.below(rank);
                let stored = array.narrowed(axis, 0, shape[axis].min(1));
                array = stored.broadcast(&shape);
                stored.upload(device)?.broadcast_to(&shape)?
            }
            (Layout::Flipped, _) => {
                let surely = rng.below(rank);
                let axes: Vec<usize> = (0..rank).filter(|&a| a == surely || rng.one_in(2)).collect();
                let stored = array.flipped(&axes).upload(device)?;
                axes.iter().try_fold(stored, |tensor, &axis| tensor.flip(axis as isize))?
            }
        };
        Ok(Input { array, tensor })
    }
}

/// Picks an order of axes that real models produce: channels last, attention's heads after positions, all reversed, or
/// a transposed matrix.
fn stored_order(rank: usize, rng: &mut Rng) -> Vec<usize> {
    let mut order: Vec<usize> = (0..rank).collect();
    match rng.below(4) {
        0 if rank > 2 => order[1..].rotate_left(1),
        1 if rank > 2 => order.swap(rank - 3, rank - 2),
        2 => order.reverse(),
        _ => order.swap(rank - 2, rank - 1),
    }
    order
}

/// Uploads `array` as a view into a larger buffer, with `before` extra elements at the start of each of `axes` and one
/// at the end. The extra elements are NaN or an extreme integer, so reading one corrupts the result.
fn with_poison_border(array: &Array, axes: &[usize], before: usize, device: &Device) -> Result<Tensor> {
    let poison = match array.dtype {
        dtype if dtype.holds_floats() => Num::Float(f64::NAN),
        DType::Bool => Num::Int(1),
        dtype => Num::Int(dtype.range().1),
    };
    let mut shape = array.shape.clone();
    axes.iter().for_each(|&axis| shape[axis] += before + 1);
    let mut inner = Vec::new();
    let stored = Array::from_fn(array.dtype, &shape, |index| {
        index.clone_into(&mut inner);
        axes.iter().for_each(|&axis| inner[axis] = index[axis].wrapping_sub(before));
        let inside = axes.iter().all(|&axis| inner[axis] < array.shape[axis]);
        if inside { array.at(&inner) } else { poison }
    });
    axes.iter()
        .try_fold(stored.upload(device)?, |tensor, &axis| tensor.narrow(axis as isize, before, array.shape[axis]))
}
