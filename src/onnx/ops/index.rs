//! Gathers and scatters.

use super::arguments::{axis_among, expect_rank_from, expect_shape, size_from};
use super::tables::{along, positions, table, volume};
use super::{Operator, SAME, Schema};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::{DType, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Gather", 2..=2, SAME, gather),
    ("GatherElements", 2..=2, SAME, gather_elements),
    ("GatherND", 2..=2, SAME, gather_nd),
    ("ReverseSequence", 2..=2, SAME, reverse_sequence),
    ("Scatter", 3..=3, SAME, scatter_elements),
    ("ScatterElements", 3..=3, SAME, scatter_elements),
    ("ScatterND", 3..=3, SAME, scatter_nd),
    ("TensorScatter", 2..=3, SAME, tensor_scatter),
];

fn gather(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.int_or("axis", 0)?;
    Ok(Operator::new(move |call| {
        let (x, indices) = (call.input(0)?, call.input(1)?);
        let axis = axis_among(x.rank(), axis)?;
        // A single valid index that the host already knows needs no launch: the result is a view.
        let known = call.known_number(1)?.filter(|index| index.is_integer());
        match known.and_then(|index| axis_among(x.shape()[axis], index.to_f64() as i64).ok()) {
            Some(position) => {
                let shape = [&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat();
                x.narrow(axis as isize, position, 1)?.reshape(shape)
            }
            None => x.index_select(axis as isize, indices),
        }
    }))
}

fn gather_elements(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.int_or("axis", 0)?;
    Ok(Operator::new(move |call| {
        let x = call.input(0)?;
        x.gather(axis_among(x.rank(), axis)? as isize, call.input(1)?)
    }))
}

fn gather_nd(attributes: &Attributes, _: u32) -> Result<Operator> {
    let batch_axes = size_from(0, "batch_dims", attributes.int_or("batch_dims", 0)?)?;
    Ok(Operator::new(move |call| {
        let Slices { matrix, rows, shape } = Slices::new(call.input(0)?, call.input(1)?, batch_axes)?;
        matrix.index_select(0, &rows)?.reshape(shape)
    }))
}

fn reduction(attributes: &Attributes) -> Result<Option<&'static str>> {
    let folds = [
        ("none", None),
        ("add", Some("add")),
        ("mul", Some("mul")),
        ("max", Some("maximum")),
        ("min", Some("minimum")),
    ];
    attributes.choice("reduction", &folds)
}

fn scatter_elements(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (axis, fold) = (attributes.int_or("axis", 0)?, reduction(attributes)?);
    Ok(Operator::new(move |call| {
        let (x, indices, updates) = (call.input(0)?, call.input(1)?, call.input(2)?);
        expect_shape("updates", updates, indices.shape())?;
        x.scatter_by(fold, axis_among(x.rank(), axis)? as isize, indices, updates)
    }))
}

fn scatter_nd(attributes: &Attributes, _: u32) -> Result<Operator> {
    let fold = reduction(attributes)?;
    Ok(Operator::new(move |call| {
        let (x, updates) = (call.input(0)?, call.input(2)?);
        let Slices { matrix, rows, shape } = Slices::new(x, call.input(1)?, 0)?;
        expect_shape("updates", updates, &shape)?;
        let (count, width) = (rows.len(), matrix.shape()[1]);
        let updates = updates.reshape([count, width])?;
        let result = if fold.is_some() || width == 1 || count == 0 {
            matrix.scatter_by(fold, 0, &rows.unsqueeze(1)?.broadcast_to([count, width])?, &updates)?
        } else {
            // A scatter has to sort its indices, so it is cheaper to scatter a single column, which says for each row
            // which update it takes, and then to gather the rows.
            let untouched = Tensor::full([matrix.shape()[0]], -1, DType::I64, call.device)?;
            let sources = untouched.scatter(0, &rows, &positions(count, call.device)?)?;
            sources.ge(0)?.unsqueeze(1)?.where_cond(updates.index_select(0, &sources)?, matrix)?
        };
        result.reshape(x.shape())
    }))
}

/// Reverses the first steps of each sequence of a batch, as many as its length.
fn reverse_sequence(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axes = [attributes.int_or("batch_axis", 1)?, attributes.int_or("time_axis", 0)?];
    ensure!(axes == [0, 1] || axes == [1, 0], Format, "`batch_axis` and `time_axis` are {axes:?}, not 0 and 1");
    let [batch_axis, time_axis] = axes.map(|axis| axis as usize);
    Ok(Operator::new(move |call| {
        let (x, lengths) = (call.input(0)?, call.input(1)?);
        expect_rank_from(2, x)?;
        expect_shape("sequence_lens", lengths, &[x.shape()[batch_axis]])?;
        let steps = along(&positions(x.shape()[time_axis], call.device)?, time_axis, x.rank())?;
        let mirrored = along(lengths, batch_axis, x.rank())?.sub(1)?.sub(&steps)?;
        x.gather(time_axis as isize, &mirrored.ge(0)?.where_cond(&mirrored, steps)?.broadcast_to(x.shape())?)
    }))
}

/// Writes consecutive positions of a cache, from a start that each entry of the batch has for itself.
fn tensor_scatter(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.int_or("axis", -2)?;
    let is_circular = attributes.choice("mode", &[("linear", false), ("circular", true)])?;
    Ok(Operator::new(move |call| {
        let (cache, update) = (call.input(0)?, call.input(1)?);
        let (rank, axis) = (cache.rank(), axis_among(cache.rank(), axis)?);
        ensure!(axis > 0, Shape, "`axis` must not be the batch's axis, 0");
        let (capacity, mut shape) = (cache.shape()[axis], cache.shape().to_vec());
        shape[axis] = update.shape().get(axis).map_or(0, |&len| len.min(capacity));
        expect_shape("update", update, &shape)?;
        if update.is_empty() {
            return Ok(cache.clone());
        }
        let starts = match call.optional(2) {
            Some(starts) => expect_shape("write_indices", starts, &shape[..1]).map(|()| starts.clone())?,
            None => Tensor::zeros([shape[0]], DType::I64, call.device)?,
        };
        // A scatter has to sort its indices, so only the positions are scattered, and the elements are then gathered.
        let sources = positions(shape[axis], call.device)?.broadcast_to([shape[0], shape[axis]])?;
        let mut targets = starts.unsqueeze(1)?.add(&sources)?;
        if is_circular {
            targets = targets.rem(capacity)?;
        }
        let sources =
            Tensor::full([shape[0], capacity], -1, DType::I64, call.device)?.scatter(1, &targets, &sources)?;
        let spread = Vec::from_iter((0..rank).map(|at| if at == 0 || at == axis { cache.shape()[at] } else { 1 }));
        let sources = sources.reshape(spread)?.broadcast_to(cache.shape())?;
        sources.ge(0)?.where_cond(update.gather(axis as isize, &sources)?, cache)
    }))
}

/// The slices that the index tuples of `GatherND` or `ScatterND` name, restated as rows of a matrix.
struct Slices {
    /// The data, reshaped to one row for each slice that a tuple can name.
    matrix: Tensor,
    /// A vector with the row that each tuple names.
    rows: Tensor,
    /// The shape of `GatherND`'s result, and of `ScatterND`'s updates.
    shape: Vec<usize>,
}

impl Slices {
    fn new(x: &Tensor, tuples: &Tensor, batch_axes: usize) -> Result<Self> {
        expect_rank_from(batch_axes + 1, tuples)?;
        let (places, len) = (&tuples.shape()[..tuples.rank() - 1], tuples.shape()[tuples.rank() - 1]);
        ensure!(
            batch_axes + len <= x.rank() && places[..batch_axes] == x.shape()[..batch_axes],
            Shape,
            "indices of shape {:?} do not fit {:?} with {batch_axes} batch axes",
            tuples.shape(),
            x.shape()
        );
        let (indexed, inner) = x.shape().split_at(batch_axes + len);
        let (batches, each) = (volume(&places[..batch_axes]), volume(&places[batch_axes..]));
        let (tuples, batch_stride) = (tuples.reshape([batches, each, len])?, volume(&indexed[batch_axes..]));
        let starts = table(batches, x.device(), |batch| (batch * batch_stride) as i32)?;
        let mut rows = starts.unsqueeze(1)?.broadcast_to([batches, each])?;
        for (part, axis) in (batch_axes..indexed.len()).enumerate() {
            let positions = checked_positions(&tuples.narrow(2, part, 1)?.squeeze(2)?, indexed[axis])?;
            rows = rows.add(positions.mul(volume(&indexed[axis + 1..]))?)?;
        }
        let matrix = x.reshape([volume(indexed), volume(inner)])?;
        Ok(Self { matrix, rows: rows.reshape([batches * each])?, shape: [places, inner].concat() })
    }
}

/// Resolves indices into an axis of `size`, which may be negative, to I32 positions. An index that is out of range
/// gives an `Index` error.
fn checked_positions(indices: &Tensor, size: usize) -> Result<Tensor> {
    // Gathering from a broadcast zero checks each index against this axis, without a table as long as the axis.
    let zeros = Tensor::from_slice(&[0_i32], [], indices.device())?.broadcast_to([size])?.index_select(0, indices)?;
    let indices = indices.cast(DType::I32)?;
    // A GPU reports the failed check only later. The clamp keeps a second error, from the row index, from hiding it.
    indices.lt(0)?.where_cond(indices.add(size)?, &indices)?.clamp(0, size.saturating_sub(1))?.add(zeros)
}
