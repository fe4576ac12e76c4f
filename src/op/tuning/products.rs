//! The columns of the tuning table that pick a shader for each shape of matmul or convolution.

/// A shader that multiplies matrices. Each one takes any sizes and strides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ProductShader {
    /// `tiles.wgsl`.
    Tiles,
    /// `wide_tiles.wgsl` or `matrix_tiles.wgsl`, with a tile of at most this many columns.
    Wide(usize),
    /// `register_tiles.wgsl`, with this many lanes to a tile. More than one lane needs subgroups.
    Registers(u32),
    /// A team computes each result as a dot product.
    Dots,
    /// `gemv.wgsl`.
    Gemv { subgroups: bool },
}

/// The shapes of product that the table tells apart. Each has a column, which names its shader.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ShapeClass {
    /// At least 2²⁰ results, and no side under 128.
    Large,
    /// Any shape that is in no other class.
    Medium,
    /// Fewer than 2²⁰ multiply-adds.
    Small,
    /// A side of 32 or less.
    Skinny,
    /// At least 16 matrices, with no side past 32.
    Batched,
    /// A side of 4 or less.
    Gemv,
}

impl ShapeClass {
    /// The name of each class's column.
    pub const NAMES: [&str; 6] = ["large", "medium", "small", "skinny", "batched", "gemv"];

    /// The class of a batch of `matrices` products of these sizes.
    pub fn of(matrices: usize, [rows, inner, columns]: [usize; 3]) -> Self {
        let results = matrices * rows * columns;
        match (rows.min(columns), rows.max(columns)) {
            (..=4, _) => Self::Gemv,
            (_, ..=32) if matrices >= 16 => Self::Batched,
            _ if results.saturating_mul(inner) < 1 << 20 => Self::Small,
            (..=32, _) => Self::Skinny,
            (128.., _) if results >= 1 << 20 => Self::Large,
            _ => Self::Medium,
        }
    }
}

pub(super) const TILES: ProductShader = ProductShader::Tiles;
pub(super) const WIDE128: ProductShader = ProductShader::Wide(128);
pub(super) const BLOCKS: ProductShader = ProductShader::Registers(1);
pub(super) const SHUFFLED16: ProductShader = ProductShader::Registers(4);
pub(super) const SHUFFLED32: ProductShader = ProductShader::Registers(8);
pub(super) const GEMV_SUBGROUPS: ProductShader = ProductShader::Gemv { subgroups: true };

pub(super) const PRODUCT_SHADERS: [(&str, ProductShader); 10] = [
    ("tiles", TILES),
    ("wide32", ProductShader::Wide(32)),
    ("wide64", ProductShader::Wide(64)),
    ("wide128", WIDE128),
    ("blocks", BLOCKS),
    ("shuffled16", SHUFFLED16),
    ("shuffled32", SHUFFLED32),
    ("dots", ProductShader::Dots),
    ("gemv", ProductShader::Gemv { subgroups: false }),
    ("gemv-subgroups", GEMV_SUBGROUPS),
];
