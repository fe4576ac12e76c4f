//! Operators that select elements by their values. For all but `TopK` the values decide the shape of the result, so they
//! are read on the host.

use super::arguments::{axis_among, dimensions, expect_shape, signed, size_from};
use super::tables::{table, volume};
use super::{INDICES, OpCall, Operator, SAME, Schema, WITH_INDICES};
use crate::error::ensure;
use crate::onnx::attributes::Attributes;
use crate::scalar::Number;
use crate::{DType, Result, Scalar, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("Compress", 2..=2, SAME, compress),
    ("NonMaxSuppression", 2..=5, INDICES, non_max_suppression),
    ("NonZero", 1..=1, INDICES, |_, _| Ok(Operator::new(non_zero))),
    ("TopK", 1..=2, WITH_INDICES, top_k),
    ("Unique", 1..=1, WITH_INDICES, unique),
];

fn top_k(attributes: &Attributes, opset: u32) -> Result<Operator> {
    let (axis, largest) = (attributes.int_or("axis", -1)?, attributes.flag_or("largest", true)?);
    // With `sorted` set to 0 any order is allowed, so the result is always sorted.
    attributes.int("sorted")?;
    let fixed = (opset < 10).then(|| attributes.required("k", Attributes::int)).transpose()?;
    let operator = Operator::many(move |call| {
        let x = call.input(0)?;
        let (axis, k) = (axis_among(x.rank(), axis)? as isize, fixed.map_or_else(|| call.int(1), Ok)?);
        let k = size_from(0, "k", k)?;
        let (values, indices) = if largest { x.topk(k, axis)? } else { x.sort(axis, false)? };
        Ok(vec![values.narrow(axis, 0, k)?, indices.narrow(axis, 0, k)?.cast(DType::I64)?])
    });
    Ok(operator.host_inputs(&[1]).at_most_inputs(if opset < 10 { 1 } else { 2 }))
}

fn non_zero(call: &OpCall) -> Result<Tensor> {
    let x = call.input(0)?;
    let is_set = x.cast(DType::Bool)?.to_vec::<bool>()?;
    let count = is_set.iter().filter(|&&is_set| is_set).count();
    let coordinates = |axis: usize| {
        let (stride, size) = (volume(&x.shape()[axis + 1..]), x.shape()[axis]);
        let positions = is_set.iter().enumerate().filter(|&(_, &is_set)| is_set);
        positions.map(move |(position, _)| (position / stride % size) as i64)
    };
    Tensor::from_elements("non_zero", &[x.rank(), count], call.device, (0..x.rank()).flat_map(coordinates))
}

/// The tensor and the axis that an operator works along. With no axis, it works on the flattened tensor.
fn along_or_flat(x: &Tensor, axis: Option<i64>) -> Result<(Tensor, usize)> {
    axis.map_or_else(|| Ok((x.reshape([x.len()])?, 0)), |axis| Ok((x.clone(), axis_among(x.rank(), axis)?)))
}

fn compress(attributes: &Attributes, _: u32) -> Result<Operator> {
    let axis = attributes.int("axis")?;
    let operator = Operator::new(move |call| {
        let ((x, axis), condition) = (along_or_flat(call.input(0)?, axis)?, call.input(1)?);
        expect_shape("condition", condition, &[condition.len()])?;
        let is_kept = condition.to_vec::<bool>()?;
        let kept = Vec::from_iter((0..is_kept.len().min(x.shape()[axis]) as u32).filter(|&at| is_kept[at as usize]));
        x.index_select(axis as isize, &Tensor::from_slice(&kept, [kept.len()], call.device)?)
    });
    Ok(operator.host_inputs(&[1]))
}

/// An integer that sorts as the number does. Both zeros have the same one, and so have all NaNs, which come last.
fn sort_key(number: Scalar) -> i64 {
    match number.0 {
        Number::Integer(value) => value as i64,
        Number::Float(value) if value.is_nan() => i64::MAX,
        Number::Float(value) => value.abs().to_bits().cast_signed() * if value < 0.0 { -1 } else { 1 },
    }
}

/// The outputs are the distinct slices, where each first occurs, which of them each slice is, and how often each occurs.
fn unique(attributes: &Attributes, _: u32) -> Result<Operator> {
    let (axis, is_sorted) = (attributes.int("axis")?, attributes.flag_or("sorted", true)?);
    Ok(Operator::many(move |call| {
        let (x, axis) = along_or_flat(call.input(0)?, axis)?;
        let axes = signed([axis].into_iter().chain((0..x.rank()).filter(|&other| other != axis)));
        let (count, keys) = (x.shape()[axis], Vec::from_iter(x.permute(axes)?.to_scalars()?.map(sort_key)));
        let slice = |&at: &i64| &keys[at as usize * (keys.len() / count)..][..keys.len() / count];
        // The sort is stable, so each group of equal slices starts with the first of them.
        let mut order = Vec::from_iter(0..count as i64);
        order.sort_by_key(slice);
        let mut groups = Vec::from_iter(order.chunk_by(|a, b| slice(a) == slice(b)));
        if !is_sorted {
            groups.sort_unstable_by_key(|group| group[0]);
        }
        let mut inverse = vec![0; count];
        for (number, group) in (0_i64..).zip(&groups) {
            group.iter().for_each(|&at| inverse[at as usize] = number);
        }
        let firsts = table(groups.len(), call.device, |number| groups[number][0])?;
        let counts = table(groups.len(), call.device, |number| groups[number].len() as i64)?;
        Ok(vec![
            x.index_select(axis as isize, &firsts)?,
            firsts,
            Tensor::from_vec(inverse, [count], call.device)?,
            counts,
        ])
    }))
}

/// A box, as its least and greatest coordinate along each of the two axes.
#[derive(Clone, Copy)]
struct Rectangle([[f32; 2]; 2]);

impl Rectangle {
    fn new(numbers: &[f32], is_centred: bool) -> Self {
        Self([0, 1].map(|axis| match (numbers[axis], numbers[axis + 2]) {
            (centre, size) if is_centred => [centre - size / 2.0, centre + size / 2.0],
            (corner, opposite) => [corner.min(opposite), corner.max(opposite)],
        }))
    }

    fn shared_area(self, other: Self) -> f32 {
        self.0.iter().zip(other.0).map(|(a, b)| (a[1].min(b[1]) - a[0].max(b[0])).max(0.0)).product()
    }

    /// The intersection over union. If both boxes are empty it is NaN, which exceeds no threshold.
    fn overlap(self, other: Self) -> f32 {
        let shared = self.shared_area(other);
        shared / (self.shared_area(self) + other.shared_area(other) - shared)
    }
}

fn non_max_suppression(attributes: &Attributes, _: u32) -> Result<Operator> {
    let is_centred = attributes.flag_or("center_point_box", false)?;
    let operator = Operator::new(move |call| {
        let (boxes, scores) = (call.input(0)?, call.input(1)?);
        let [batches, classes, count] = dimensions(scores, "scores of [batch, classes, boxes]")?;
        expect_shape("boxes", boxes, &[batches, count, 4])?;
        let option = |index| call.optional_number(index).map(|given| given.map(|number| number.to_f64()));
        let (most, most_overlap) = (option(2)?.unwrap_or(0.0) as usize, option(3)?.unwrap_or(0.0) as f32);
        let least_score = option(4)?;
        ensure!((0.0..=1.0).contains(&most_overlap), InvalidArgument, "`iou_threshold` is {most_overlap}, not 0 to 1");

        let (boxes, scores) = (boxes.to_vec::<f32>()?, scores.to_vec::<f32>()?);
        // This holds flat positions in `scores`, and not triples, so that it never takes more memory than they do.
        let mut selected: Vec<u32> = Vec::new();
        for (line, scores) in scores.chunks(count.max(1)).enumerate() {
            let batch = line / classes;
            let passes = |&index: &usize| least_score.is_none_or(|least| f64::from(scores[index]) > least);
            let mut candidates: Vec<usize> = (0..count).filter(passes).collect();
            candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            let mut kept: Vec<Rectangle> = Vec::new();
            for index in candidates {
                if kept.len() == most {
                    break;
                }
                let candidate = Rectangle::new(&boxes[4 * (batch * count + index)..], is_centred);
                if !kept.iter().any(|better| better.overlap(candidate) > most_overlap) {
                    kept.push(candidate);
                    selected.push((line * count + index) as u32);
                }
            }
        }
        let triple = |at: usize| [at / count / classes, at / count % classes, at % count].map(|index| index as i64);
        let triples = selected.iter().flat_map(|&at| triple(at as usize));
        Tensor::from_elements("non_max_suppression", &[selected.len(), 3], call.device, triples)
    });
    Ok(operator.host_inputs(&[0, 1, 2, 3, 4]).grows())
}
