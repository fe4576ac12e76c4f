//! Runs a matmul in the tiles of `matmul_tiles.cu`.

use super::cublas;
use super::product::Product;
use super::source::KernelFile;
use super::tile_shapes::Loads;
use super::tiles::{Operand, TiledProduct};
use crate::Result;
use crate::layout::{Layout, Shape};
use crate::op::{Epilogue, Matmul, Op, Spec};

/// Whether the fused epilogue should save more than cuBLAS's faster main loop does. The launch and the pass over the
/// result that it saves cost the same for any inner size.
pub(super) fn beats_cublas(product: &Product) -> bool {
    product.a.len <= product.bound.tuning.fused_inner
        && !cublas::applies_epilogue(product)
        && tiled(product).loads().iter().all(|loads| loads.aligned)
}

/// Computes the product, or declines its dtypes with `false`.
pub(super) fn multiply(product: &Product) -> Result<bool> {
    // SAFETY: the product describes the op's own views, and the output is dense.
    unsafe { tiled(product).run() }
}

pub(super) fn tiled<'a>(product: &Product<'a>) -> TiledProduct<'a> {
    let Product { bound, a, b, ref batch, epilogue, residual_strides } = *product;
    TiledProduct {
        bound,
        file: KernelFile::MatmulTiles,
        operands: [a, b].map(|lines| Operand::matrices(bound.input_addresses[lines.view], &lines, batch)),
        sizes: [a.count, a.len, b.count],
        batch: batch.clone(),
        row_stride: b.count,
        epilogue,
        bias_step: 0,
        residual_strides,
    }
}

/// A product of dense operands that suit these loads, for a trial launch.
pub(super) fn small_op([a, b]: [Loads; 2], [rows, inner, columns]: [usize; 3]) -> Result<Op> {
    let spec = |loads: Loads, shape: [usize; 2], is_row_major: bool| Spec {
        dtype: loads.dtype,
        layout: Layout::dense_in_order(Shape::from_iter(shape), if is_row_major { &[0, 1] } else { &[1, 0] }),
    };
    Matmul::op("matmul", &spec(a, [rows, inner], a.along), &spec(b, [inner, columns], !b.along), Epilogue::NONE)
}
