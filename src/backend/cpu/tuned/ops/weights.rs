//! Finding a weight's panels: in the place of its elements, in its buffer's packed copy, or packed for one op.

use super::call::Call;
use crate::backend::cpu::memory::HostBuffer;
use crate::backend::cpu::tuned::conv;
use crate::backend::cpu::tuned::engine::Engine;
use crate::backend::cpu::tuned::matmul::Panels;
use crate::backend::cpu::tuned::simd::MAX_LANES;
use crate::backend::{Binding, Form};
use crate::layout::Layout;
use crate::op::{Kind, Op, Spec};
use crate::{DType, Result};

/// The position of the weight among the inputs of a product or a convolution.
pub(super) const WEIGHT: usize = 1;

/// `[.., k, n]` as [`Panels::of`] takes it, if it is one matrix that fills a vector.
pub(super) fn matrix_view(weight: &Layout) -> Option<Layout> {
    let rank = weight.rank().checked_sub(2)?;
    let is_one = weight.axes().take(rank).all(|(size, stride)| size == 1 || stride == 0);
    (is_one && weight.shape[rank + 1] >= MAX_LANES)
        .then(|| with_axes(weight, [(1, 0)].into_iter().chain(weight.axes().skip(rank))))
}

/// `[filters, channels, taps..]` as [`Panels::of`] takes it.
pub(super) fn filters_view(weight: &Layout, groups: usize) -> Layout {
    let (filters, step) = (weight.shape[0] / groups, weight.strides[0]);
    let group = (groups, if groups == 1 { 0 } else { filters as isize * step });
    with_axes(weight, [group].into_iter().chain(weight.axes().skip(1)).chain([(filters, step)]))
}

fn with_axes(weight: &Layout, axes: impl Iterator<Item = (usize, isize)>) -> Layout {
    let (shape, strides) = axes.unzip();
    Layout { shape, strides, offset: weight.offset }
}

/// The panels of such a view, with no memory yet.
fn panels_of(view: &Layout, engine: Engine, dtype: DType) -> Panels {
    Panels::of(view, engine, dtype).with_spare(conv::spare_len(view))
}

/// The panels of a weight that is kept in no other form, if they are the ones that the op needs.
pub(super) fn stored(op: &Op, inputs: &[Binding]) -> Option<Panels> {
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

/// A weight that is worth keeping as nothing but panels.
#[cfg(feature = "onnx")]
pub(crate) struct Packable {
    view: Layout,
    panels: Panels,
}

#[cfg(feature = "onnx")]
impl Packable {
    pub(in crate::backend::cpu) fn new(engine: Engine, weight: &Spec, role: crate::op::Role) -> Option<Self> {
        use crate::op::Role;

        let layout = &weight.layout;
        let view = match (role, layout.rank()) {
            _ if weight.dtype.widened() != DType::F32 || layout.is_empty() => return None,
            (Role::Matrix { transposed }, 2) => matrix_view(&layout.select(if transposed { [1, 0] } else { [0, 1] }))?,
            // Winograd's method and the depthwise kernel read only F32 panels.
            (Role::Filters { .. }, _) if weight.dtype != DType::F32 => return None,
            (Role::Filters { groups }, 3..=5) if layout.shape[0].is_multiple_of(groups) => filters_view(layout, groups),
            _ => return None,
        };
        let panels = panels_of(&view, engine, weight.dtype);
        (panels.n >= MAX_LANES).then_some(Self { view, panels })
    }

    pub fn bytes(&self) -> u64 {
        self.panels.bytes() as u64
    }

    /// Makes `packed`, which has no other user, stand for `plain`, all of whose elements are the weight's.
    pub(in crate::backend::cpu) fn pack(self, engine: Engine, plain: &Binding, packed: &HostBuffer) -> Result<()> {
        let (start, len) = plain.host_bytes()?;
        crate::error::ensure!(
            self.view.span().end <= len / self.panels.layout.dtype.size(),
            Kernel,
            "cpu: a weight is outside its buffer"
        );
        let panels = self.panels.at(packed.range(&(0..self.bytes()))?.0);
        // SAFETY: both lie within their buffers, and the panels were made for this view.
        unsafe {
            panels.pack(engine, "Model::load", (start, panels.layout.dtype), &self.view)?;
            packed.hold_panels(self.view, panels, len);
        }
        Ok(())
    }
}

impl Call<'_> {
    /// The panels of `view` of the weight, if they are kept from one op to the next.
    pub fn kept_panels(&self, view: &Layout) -> Result<Option<Panels>> {
        if self.stored.is_some() {
            return Ok(self.stored);
        }
        let panels = panels_of(view, self.engine, DType::F32);
        let form = Form { method: "panels", view: Spec { dtype: self.inputs[WEIGHT].dtype, layout: view.clone() } };
        let copy = self.packed(WEIGHT, &form, panels.bytes(), |start| self.fill(panels.at(start), view))?;
        Ok(copy.map(|start| panels.at(start)))
    }

    /// The panels of `view` of the weight, packed for this op if none are kept.
    pub fn panels(&self, view: &Layout) -> Result<Panels> {
        if let Some(panels) = self.kept_panels(view)? {
            return Ok(panels);
        }
        let panels = panels_of(view, self.engine, DType::F32);
        let panels = panels.at(self.temporary(panels.bytes())?);
        self.fill(panels, view).map(|()| panels)
    }

    fn fill(&self, panels: Panels, view: &Layout) -> Result<()> {
        // SAFETY: see `Call`. The view has the weight's elements, and the panels are new.
        unsafe { panels.pack(self.engine, self.name, (self.inputs[WEIGHT].buffer, self.inputs[WEIGHT].dtype), view) }
    }
}
