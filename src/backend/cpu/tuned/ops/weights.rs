//! Finds or makes the panels of a product's weight: its elements, packed in the order that the microkernel reads them.
//!
//! The panels come from one of three places. A `Weight` is prepacked, and exists only as panels. A plain tensor gets a
//! cached packed copy on its second use as a weight. Otherwise the weight is packed into a temporary for the one op.

use super::call::{TunedOp, View};
use crate::backend::cpu::Cpu;
use crate::backend::cpu::memory::HostBuffer;
use crate::backend::cpu::tuned::conv;
use crate::backend::cpu::tuned::engine::{Engine, Workload};
use crate::backend::cpu::tuned::gather::read_index;
use crate::backend::cpu::tuned::matmul::Panels;
use crate::backend::cpu::tuned::matrix::{LINE_BYTES, Matrix};
use crate::backend::cpu::tuned::simd::MAX_LANES;
use crate::backend::{Binding, Memory, PackFormat, Packer};
use crate::error::error;
use crate::layout::{Layout, Walk};
use crate::op::{Kind, Op, Spec};
use crate::{DType, Result};

/// The position of the weight among the inputs of a product or a convolution.
pub(super) const WEIGHT: usize = 1;

/// Rearranges a matmul's weight `[.., k, n]` to the `[1, k, n]` that [`Panels::of`] takes. Gives `None` if the batch
/// has more than one distinct matrix, or if `n` is less than the widest SIMD vector.
pub(super) fn matrix_view(weight: &Layout) -> Option<Layout> {
    let rank = weight.rank().checked_sub(2)?;
    let is_one = weight.axes().take(rank).all(|(size, stride)| size == 1 || stride == 0);
    (is_one && weight.shape[rank + 1] >= MAX_LANES)
        .then(|| with_axes(weight, [(1, 0)].into_iter().chain(weight.axes().skip(rank))))
}

/// Rearranges a convolution's weight `[filters, channels, taps..]` to the `[groups, channels, taps.., filters /
/// groups]` that [`Panels::of`] takes.
pub(super) fn filters_view(weight: &Layout, groups: usize) -> Layout {
    let (filters, stride) = (weight.shape[0] / groups, weight.strides[0]);
    let group = (groups, if groups == 1 { 0 } else { filters as isize * stride });
    with_axes(weight, [group].into_iter().chain(weight.axes().skip(1)).chain([(filters, stride)]))
}

fn with_axes(weight: &Layout, axes: impl Iterator<Item = (usize, isize)>) -> Layout {
    let (shape, strides) = axes.unzip();
    Layout { shape, strides, offset: weight.offset }
}

/// Lays out the panels of a view from [`matrix_view`] or [`filters_view`]. They have no memory yet.
fn panels_of(view: &Layout, engine: Engine, dtype: DType) -> Panels {
    Panels::of(view, engine, dtype).with_spare(conv::spare_len(view))
}

/// The panels of the op's weight, if it is prepacked, and was packed from the view and dtype that this op needs.
pub(super) fn prepacked(op: &Op, inputs: &[Binding]) -> Option<Panels> {
    if !matches!(op.kind, Kind::Matmul(_) | Kind::Conv(_)) {
        return None;
    }
    let (kept, panels) = inputs.get(WEIGHT)?.memory.get::<HostBuffer>().ok()?.panels()?;
    let weight = &op.inputs[WEIGHT];
    let view = match &op.kind {
        Kind::Conv(conv) => conv.channels_last.then(|| filters_view(&weight.layout, conv.groups)),
        _ => matrix_view(&weight.layout),
    };
    (weight.dtype == panels.layout.dtype && view.as_ref() == Some(kept)).then_some(panels)
}

impl Packer for Cpu {
    fn packed_bytes(&self, weight: &Spec, groups: usize) -> Option<u64> {
        weight_panels(self.engine(), weight, groups).map(|(_, panels)| panels.bytes() as u64)
    }

    fn pack(&self, weight: &Spec, groups: usize, plain: &Binding, packed: &Memory) -> Result<()> {
        let found = weight_panels(self.engine(), weight, groups).zip(View::new(weight, plain));
        let ((view, panels), source) = found.ok_or_else(|| error!(Kernel, "cpu: this weight cannot be packed"))?;
        let packed = packed.get::<HostBuffer>()?;
        let panels = panels.at(packed.range(&(0..panels.bytes() as u64))?.0);
        // SAFETY: `View::new` has checked that the weight lies in its buffer, and `range` that the panels lie in theirs,
        // which has no other user. The panels were made for `view`, which has exactly the weight's elements.
        unsafe {
            panels.pack(self.engine(), "Weight::new", (source.buffer, weight.dtype), &view)?;
            packed.hold_panels(view, panels, weight.bytes());
        }
        Ok(())
    }

    fn unpack(&self, packed: &Memory, plain: &Memory) -> Result<()> {
        packed.get::<HostBuffer>()?.unpack_into(plain.get()?)
    }
}

/// The view and the panels of a weight `[out, in / groups, kernel..]`, or `None` if it is not worth prepacking.
fn weight_panels(engine: Engine, Spec { dtype, layout }: &Spec, groups: usize) -> Option<(Layout, Panels)> {
    // Convolutions read only F32 panels. With fewer columns than a vector has lanes, a panel would be mostly padding.
    let suits = (*dtype == DType::F32 || layout.rank() == 2)
        && !layout.is_empty()
        && layout.shape[0].is_multiple_of(groups)
        && layout.shape[0] / groups >= MAX_LANES;
    let view = suits.then(|| filters_view(layout, groups))?;
    let panels = panels_of(&view, engine, *dtype);
    Some((view, panels))
}

/// Runs `index_select` on the rows of a prepacked matrix, such as a tied embedding. Each row is a column of one panel.
/// It declines any other gather, and an index that is out of range, which the shader then reports.
pub(super) fn select_rows(engine: Engine, op: &Op, inputs: &[Binding], output: &Binding) -> Option<Result<()>> {
    let (kept, panels) = inputs[0].memory.get::<HostBuffer>().ok()?.panels()?;
    let (matrix, indices) = (&op.inputs[0].layout, View::new(&op.inputs[1], &inputs[1])?);
    let picks_rows = matches!(&op.kind, Kind::Gather(gather) if gather.axis == 0 && gather.size == panels.n)
        && matrix.rank() == 2
        && filters_view(matrix, 1) == *kept
        && indices.inner_axis(0) == (panels.k, 0);
    let output = View::new(&op.outputs[0], output).filter(|_| picks_rows)?;
    let places = Walk::new(&[&indices.layout.without(indices.layout.rank() - 1)]);
    // SAFETY: `View::new` has checked that the indices lie in their buffer, and the op that they are integers.
    let index = |row: usize| unsafe { read_index(indices.address(places.locate(row)[0]), indices.dtype) };
    let size = panels.n as i64;
    if !(0..places.len()).all(|row| (-size..size).contains(&index(row))) {
        return None;
    }
    // Each element of a column is in a cache line of its own.
    let load = Workload { op: op.name, units: places.len(), unit_cost: panels.k * LINE_BYTES, scratch: 0 };
    Some(engine.spread(load, &|units, _| {
        for row in units.flatten() {
            let to = Matrix::row_major(output.address(row * panels.k), output.dtype, panels.k);
            // SAFETY: the column is one of the panels', and has `k` elements. No other unit writes this row of the
            // output, which is dense and has the matrix's dtype.
            unsafe { panels.column(index(row).rem_euclid(size) as usize).copy_to(engine.isa, to, [1, panels.k]) }
        }
    }))
}

impl TunedOp<'_> {
    /// The panels of `view` of the weight, if they outlive this op: those of a prepacked weight, or a cached copy.
    pub fn kept_panels(&self, view: &Layout) -> Result<Option<Panels>> {
        if self.prepacked.is_some() {
            return Ok(self.prepacked);
        }
        let panels = panels_of(view, self.engine, DType::F32);
        let key =
            PackFormat { method: "panels", view: Spec { dtype: self.inputs[WEIGHT].dtype, layout: view.clone() } };
        let copy = self.packed(WEIGHT, &key, panels.bytes(), |start| self.fill(panels.at(start), view))?;
        Ok(copy.map(|start| panels.at(start)))
    }

    /// The panels of `view` of the weight. If [`Self::kept_panels`] has none, they are packed into a temporary.
    pub fn panels(&self, view: &Layout) -> Result<Panels> {
        if let Some(panels) = self.kept_panels(view)? {
            return Ok(panels);
        }
        let panels = panels_of(view, self.engine, DType::F32);
        let panels = panels.at(self.temporary(panels.bytes())?);
        self.fill(panels, view).map(|()| panels)
    }

    fn fill(&self, panels: Panels, view: &Layout) -> Result<()> {
        // SAFETY: the weight is not prepacked, or `kept_panels` would have returned early, so `View::new` found it
        // within its buffer. The view has its elements, and the panels were made for that view, in memory that no other
        // op has.
        unsafe { panels.pack(self.engine, self.name, (self.inputs[WEIGHT].buffer, self.inputs[WEIGHT].dtype), view) }
    }
}
