//! The tuning table: which shader variants and block sizes each class of adapter uses.
//!
//! A row is a `Tuning`, and lowering reads it from `Limits`. A row also has a text form, a list of
//! `column=value` cells, which [`VARIABLE`] takes and `Display` prints.

mod attention;
pub mod workloads;

use std::fmt;

use self::attention::AttentionTuning;
use self::workloads::*;
use super::CooperativeMatrices;

/// The environment variable that changes cells of a device's row, as in `large=wide64,f16=off`.
pub const VARIABLE: &str = "WGTENSOR_TUNING";

/// Which row of the table an adapter takes.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(all(feature = "wgpu", feature = "cuda")), allow(dead_code))]
pub enum Class {
    /// A discrete GPU, through wgpu.
    Discrete,
    /// An integrated GPU, through wgpu.
    Integrated,
    /// A driver that runs on the CPU, such as lavapipe.
    Software,
    /// Any GPU, through CUDA.
    Cuda,
}

impl Class {
    fn row(self) -> Tuning {
        match self {
            Self::Discrete => Tuning::DISCRETE,
            Self::Integrated => Tuning::INTEGRATED,
            Self::Software => Tuning::SOFTWARE,
            Self::Cuda => Tuning::CUDA,
        }
    }

    /// The name and the candidate values of each column that this class of adapter reads.
    #[cfg(test)]
    pub fn columns(self) -> Vec<(&'static str, Vec<String>)> {
        self.row().columns().into_iter().map(|column| (column.name, column.candidates)).collect()
    }
}

/// The optional features of an adapter that some variants need.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Features {
    /// The number of lanes in its narrowest subgroup, or 0 without subgroups.
    pub subgroup: u32,
    pub f16: bool,
    pub matrices: Option<CooperativeMatrices>,
}

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    /// The shader for each [`ShapeClass`], in that order.
    products: [ProductShader; 6],
    /// The most columns of results for one subgroup in `matrix_tiles.wgsl`, or 0 to use no cooperative matrices there.
    /// Its column is `matrices`.
    pub matrix_columns: usize,
    /// The slabs that a wide tile or a tile of matrices holds where they fit. With two, each step has only one barrier.
    pub slabs: usize,
    pub attention: AttentionTuning,
    /// Whether chains, softmax, norms and reductions along dense rows use the shaders that load vec4s.
    pub rows: TeamVariant,
    /// The vec4s of a row that one invocation of those shaders takes, where there are enough rows to fill the device.
    pub share: usize,
    /// Whether the hardware converts F16 and BF16, where it is known to do so exactly.
    pub f16: bool,
    /// About how many workgroups keep the device busy. A product with fewer uses split-K.
    pub groups: usize,
    /// The shortest split of the inner axis that pays for the extra sum. Its column is `part`.
    pub min_split_len: usize,
    /// The largest team that is worth its barriers.
    pub team: usize,
    /// The columns for the kernels in `kernels/`. Only CUDA's row has them.
    pub cuda: Option<CudaTuning>,
    /// The features of the adapter that the row was made for, which bound later changes to it.
    pub features: Option<Features>,
}

/// The choices of CUDA's tuned paths that affect only speed. Limits that protect accuracy are constants of those paths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CudaTuning {
    /// The newest instruction with which the tile kernels may use the matrix units.
    pub matrix_units: MatrixUnits,
    /// The longest side of a tile of matmul or convolution.
    pub max_tile: usize,
    /// The most blocks for each multiprocessor that split-K may make of a tiled product.
    pub tile_blocks: usize,
    /// The longest inner axis at which our tiles take a product from cuBLAS, if that would need a second launch.
    pub fused_inner: usize,
    /// A product with a side no longer than this is a GEMV.
    pub gemv_vectors: usize,
    /// How many blocks of a GEMV keep a multiprocessor busy. A product with fewer uses split-K.
    pub gemv_blocks: usize,
    /// The threads in a block of `gemv_along.cu`.
    pub gemv_threads: usize,
    /// The 16-byte loads of a line that one thread of `gemv_along.cu` makes, where there are enough lines to fill the GPU.
    pub gemv_share: usize,
    /// The shortest split of the inner axis that pays for the extra sum.
    pub min_split_len: usize,
    /// The most splits that a product makes for speed. Up to 64, their sum takes only one more launch.
    pub max_splits: usize,
    /// The most cuBLAS calls for a batch that has no single stride. Past this, one launch of our kernel is cheaper.
    pub cublas_calls: usize,
    /// The most queries for `attention_decode.cu`. With so few, most of a tile of queries would be padding.
    pub decode_queries: usize,
    /// The most keys that attention never splits among blocks. A split has at least a quarter as many.
    pub unsplit_keys: usize,
    /// The blocks for each multiprocessor among which attention with few queries splits its keys.
    pub decode_blocks: usize,
    /// The newest instruction with which attention may use the matrix units.
    pub attention_units: MatrixUnits,
    /// The most rows of queries in a tile of attention.
    pub attention_rows: usize,
    /// How many tiles of keys and values a block of attention keeps in shared memory, if they fit.
    pub attention_stages: usize,
    /// The threads in a block of the kernels for softmax, norms and reductions.
    pub row_threads: usize,
    /// The elements of a row that one thread of those kernels takes, where there are enough rows to fill the GPU.
    pub row_share: usize,
}

/// An instruction for CUDA's matrix units. A GPU that lacks one takes the one before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MatrixUnits {
    Off,
    Mma,
    Wgmma,
}

const MATRIX_UNITS: [(&str, MatrixUnits); 3] =
    [("off", MatrixUnits::Off), ("mma", MatrixUnits::Mma), ("wgmma", MatrixUnits::Wgmma)];

impl CudaTuning {
    /// Chosen by reasoning, and not measured.
    pub const DEFAULT: Self = Self {
        matrix_units: MatrixUnits::Mma,
        max_tile: 256,
        tile_blocks: 2,
        fused_inner: 512,
        gemv_vectors: 4,
        gemv_blocks: 4,
        gemv_threads: 128,
        gemv_share: 16,
        min_split_len: 256,
        max_splits: 64,
        cublas_calls: 32,
        decode_queries: 4,
        unsplit_keys: 512,
        decode_blocks: 4,
        attention_units: MatrixUnits::Mma,
        attention_rows: 128,
        attention_stages: 2,
        row_threads: 256,
        row_share: 32,
    };
}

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

/// Whether an op uses its plain shader or a specialised one, and how the teams of the latter exchange values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TeamVariant {
    Plain,
    Barriers,
    Subgroups,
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

const TILES: ProductShader = ProductShader::Tiles;
const WIDE128: ProductShader = ProductShader::Wide(128);
const BLOCKS: ProductShader = ProductShader::Registers(1);
const SHUFFLED16: ProductShader = ProductShader::Registers(4);
const SHUFFLED32: ProductShader = ProductShader::Registers(8);
const GEMV_SUBGROUPS: ProductShader = ProductShader::Gemv { subgroups: true };

const PRODUCT_SHADERS: [(&str, ProductShader); 10] = [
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
const TEAM_VARIANTS: [(&str, TeamVariant); 3] =
    [("plain", TeamVariant::Plain), ("barriers", TeamVariant::Barriers), ("subgroups", TeamVariant::Subgroups)];

impl Tuning {
    /// The row that needs no optional feature: for the CPU, `portable(true)`, and dtypes that are not computed in f32.
    pub const PLAIN: Self = Self {
        products: [TILES, TILES, TILES, TILES, TILES, ProductShader::Dots],
        matrix_columns: 0,
        slabs: 1,
        attention: AttentionTuning::PLAIN,
        rows: TeamVariant::Plain,
        share: 8,
        f16: false,
        groups: 256,
        min_split_len: 2048,
        team: 256,
        cuda: None,
        features: None,
    };
    /// Chosen by reasoning, and not measured.
    const DISCRETE: Self = Self {
        products: [WIDE128, WIDE128, WIDE128, WIDE128, BLOCKS, GEMV_SUBGROUPS],
        matrix_columns: 32,
        slabs: 2,
        attention: AttentionTuning::DISCRETE,
        rows: TeamVariant::Subgroups,
        f16: true,
        min_split_len: 512,
        ..Self::PLAIN
    };
    /// Chosen by reasoning, and not measured.
    const INTEGRATED: Self = Self { attention: AttentionTuning::INTEGRATED, slabs: 1, groups: 64, ..Self::DISCRETE };
    /// From `wgtensor tune` on lavapipe, except for small products. The fastest shader for those takes a
    /// second longer to compile, and saves a fraction of a millisecond.
    const SOFTWARE: Self = Self {
        products: [SHUFFLED32, SHUFFLED32, TILES, SHUFFLED16, SHUFFLED16, GEMV_SUBGROUPS],
        matrix_columns: 0,
        attention: AttentionTuning::SOFTWARE,
        groups: 4,
        team: 8,
        ..Self::DISCRETE
    };
    /// CUDA runs a translated shader only where its tuned paths decline an op, as they do every chain.
    const CUDA: Self = Self { rows: TeamVariant::Subgroups, f16: true, cuda: Some(CudaTuning::DEFAULT), ..Self::PLAIN };

    /// The row of an adapter, with `changes` made to it. A change that needs a feature the adapter lacks is an error.
    pub fn of(class: Class, features: Features, changes: &str) -> Result<Self, String> {
        Self { features: Some(features), ..class.row().within(features) }.changed(changes)
    }

    /// As [`Self::with`], but a change that needs a feature which the row's adapter lacks is an error.
    pub fn changed(self, changes: &str) -> Result<Self, String> {
        let tuning = self.with(changes)?;
        if let Some(features) = self.features.filter(|&features| tuning != tuning.within(features)) {
            return Err(format!("it needs a feature that the adapter lacks ({features:?}); take that cell out"));
        }
        Ok(tuning)
    }

    /// Changes the cells that a list such as `large=wide64,f16=off` names.
    ///
    /// One list serves every device of a process, so a row without CUDA's columns checks those cells and ignores them.
    pub fn with(self, changes: &str) -> Result<Self, String> {
        let mut row = Self { cuda: self.cuda.or(Self::CUDA.cuda), ..self };
        for (name, value) in cells_of(changes) {
            let mut cells = row.cells();
            let Some(cell) = cells.iter_mut().find(|cell| cell.column == name) else {
                let names = Vec::from_iter(cells.iter().map(|cell| cell.column));
                return Err(format!("the table has no column {name:?}; name one of {}", names.join(", ")));
            };
            let choice = cell.candidates.iter().position(|candidate| candidate == value);
            let choice =
                choice.ok_or_else(|| format!("{name} cannot be {value:?}; use {}", cell.candidates.join(", ")))?;
            (cell.choose)(choice);
        }
        Ok(Self { cuda: self.cuda.and(row.cuda), ..row })
    }

    /// The row's columns, each with the value that it has here.
    pub fn columns(mut self) -> Vec<ColumnSpec> {
        let spec = |Cell { column, value, candidates, workloads, .. }| ColumnSpec {
            name: column,
            value,
            candidates,
            workloads,
        };
        self.cells().into_iter().map(spec).collect()
    }

    /// The row's cells. This is the one list of the columns' names, candidates and [`workloads`], for parsing,
    /// printing and tuning.
    fn cells(&mut self) -> Vec<Cell<'_>> {
        let shapes = ShapeClass::NAMES.into_iter().zip([LARGE, MEDIUM, SMALL, SKINNY, BATCHED, GEMV]);
        let product = |((column, workloads), shader)| Cell::new(column, shader, PRODUCT_SHADERS, workloads);
        let mut cells = Vec::from_iter(shapes.zip(&mut self.products).map(product));
        cells.extend([
            Cell::new("matrices", &mut self.matrix_columns, [("off", 0), ("32", 32), ("64", 64)], HALF_TILES),
            Cell::number("slabs", &mut self.slabs, [1, 2], LARGE),
            Cell::new("rows", &mut self.rows, TEAM_VARIANTS, ROWS),
            Cell::number("share", &mut self.share, [2, 4, 8, 16], ROWS),
            Cell::new("f16", &mut self.f16, [("off", false), ("on", true)], HALF_LOADS),
            Cell::number("groups", &mut self.groups, [4, 16, 64, 256, 512], SPLIT_K),
            Cell::number("part", &mut self.min_split_len, [128, 512, 2048], SPLIT_K),
            Cell::number("team", &mut self.team, [1, 8, 32, 256], ROWS),
        ]);
        cells.extend(self.attention.cells());
        if let Some(cuda) = &mut self.cuda {
            cells.extend([
                Cell::new("cuda-matrix-units", &mut cuda.matrix_units, MATRIX_UNITS, HALF_TILES),
                Cell::number("cuda-tile", &mut cuda.max_tile, [64, 128, 256], TILES_OF_CUDA),
                Cell::number("cuda-tile-blocks", &mut cuda.tile_blocks, [1, 2, 4], SMALL_CONVS),
                Cell::number("cuda-fused-inner", &mut cuda.fused_inner, [0, 512, 2048], ACTIVATED),
                Cell::number("cuda-gemv-vectors", &mut cuda.gemv_vectors, [1, 4], GEMV),
                Cell::number("cuda-gemv-blocks", &mut cuda.gemv_blocks, [1, 4, 16], GEMV),
                Cell::number("cuda-gemv-threads", &mut cuda.gemv_threads, [64, 128, 256], GEMV),
                Cell::number("cuda-gemv-share", &mut cuda.gemv_share, [4, 8, 16, 32], GEMV),
                Cell::number("cuda-split", &mut cuda.min_split_len, [256, 512, 2048], SPLIT_K),
                Cell::number("cuda-max-splits", &mut cuda.max_splits, [16, 64, 256, 1024], SPLIT_K),
                Cell::number("cuda-cublas-calls", &mut cuda.cublas_calls, [1, 8, 32, 128], BATCHED),
                Cell::number("cuda-decode-queries", &mut cuda.decode_queries, [1, 4, 16], DECODE),
                Cell::number("cuda-unsplit-keys", &mut cuda.unsplit_keys, [256, 512, 1024], DECODE),
                Cell::number("cuda-decode-blocks", &mut cuda.decode_blocks, [1, 2, 4, 8], DECODE),
                Cell::new("cuda-attention-units", &mut cuda.attention_units, MATRIX_UNITS, CUDA_ATTENTION),
                Cell::number("cuda-attention-rows", &mut cuda.attention_rows, [64, 128], CUDA_ATTENTION),
                Cell::number("cuda-attention-stages", &mut cuda.attention_stages, [1, 2], CUDA_ATTENTION),
                Cell::number("cuda-row-threads", &mut cuda.row_threads, [128, 256, 512], ROWS),
                Cell::number("cuda-row-share", &mut cuda.row_share, [8, 16, 32], ROWS),
            ]);
        }
        cells
    }

    /// Replaces each choice that the adapter cannot run with the nearest one that it can.
    fn within(self, features: Features) -> Self {
        let has_subgroups = features.subgroup >= 4;
        let products = self.products.map(|shader| match shader {
            ProductShader::Registers(2..) if !has_subgroups => TILES,
            ProductShader::Registers(lanes @ 2..) if lanes > features.subgroup => SHUFFLED16,
            ProductShader::Gemv { subgroups } => ProductShader::Gemv { subgroups: subgroups && has_subgroups },
            other => other,
        });
        let rows = match self.rows {
            TeamVariant::Subgroups if !has_subgroups => TeamVariant::Barriers,
            other => other,
        };
        let matrix_columns = if features.matrices.is_some() { self.matrix_columns } else { 0 };
        Self {
            products,
            matrix_columns,
            attention: self.attention.within(features),
            rows,
            f16: self.f16 && features.f16,
            ..self
        }
    }

    pub fn product_shader(&self, class: ShapeClass) -> ProductShader {
        self.products[class as usize]
    }

    /// How many splits of an inner axis keep the device busy, when each split has `jobs` tiles or teams, and a
    /// workgroup runs `per_group` of those.
    pub fn splits(&self, jobs: usize, per_group: usize, inner: usize) -> usize {
        (self.groups * per_group).div_ceil(jobs).min(inner / self.min_split_len).max(1)
    }
}

/// Prints every cell, in the form that [`Tuning::with`] parses.
impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cells = Vec::from_iter({ *self }.cells().iter().map(|cell| format!("{}={}", cell.column, cell.value)));
        f.write_str(&cells.join(","))
    }
}

/// The column and the value of each cell in a list such as `large=wide64,f16=off`.
pub fn cells_of(list: &str) -> impl Iterator<Item = (&str, &str)> {
    let cells = list.split(',').map(str::trim).filter(|cell| !cell.is_empty());
    cells.map(|cell| cell.split_once('=').unwrap_or((cell, "")))
}

/// A column of the table, and its value in one row.
pub struct ColumnSpec {
    pub name: &'static str,
    pub value: String,
    pub candidates: Vec<String>,
    pub workloads: &'static [Workload],
}

/// One field of a row, seen as text.
struct Cell<'a> {
    column: &'static str,
    value: String,
    candidates: Vec<String>,
    /// What the candidates are timed on.
    workloads: &'static [Workload],
    /// Sets the field to the candidate at an index.
    choose: Box<dyn FnMut(usize) + 'a>,
}

impl<'a> Cell<'a> {
    fn new<T: Copy + PartialEq, const N: usize>(
        column: &'static str,
        field: &'a mut T,
        candidates: [(impl ToString, T); N],
        workloads: &'static [Workload],
    ) -> Self {
        let (candidates, values): (Vec<_>, Vec<_>) =
            candidates.map(|(name, it)| (name.to_string(), it)).into_iter().unzip();
        let value = values.iter().position(|it| it == field).map(|at| candidates[at].clone()).unwrap_or_default();
        Self { column, value, candidates, workloads, choose: Box::new(move |at| *field = values[at]) }
    }

    fn number<const N: usize>(
        column: &'static str,
        field: &'a mut usize,
        candidates: [usize; N],
        workloads: &'static [Workload],
    ) -> Self {
        Self::new(column, field, candidates.map(|number| (number, number)), workloads)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FEATURES: Features = Features { subgroup: 32, f16: true, matrices: Some(CooperativeMatrices::of_halves(16)) };

    #[test]
    fn a_row_prints_and_parses_back_with_any_candidate_in_it() {
        for class in [Class::Discrete, Class::Integrated, Class::Software, Class::Cuda] {
            let columns = class.columns();
            // Parsing starts from a row with other values, so that a cell which is not printed would show.
            let firsts = Vec::from_iter(columns.iter().map(|(column, values)| format!("{column}={}", values[0])));
            let other = class.row().with(&firsts.join(",")).unwrap();
            for (column, values) in &columns {
                for cell in values.iter().map(|value| format!("{column}={value}")) {
                    let row = Tuning::of(class, FEATURES, &cell).unwrap();
                    assert!(row.to_string().split(',').any(|printed| printed == cell), "{row} lacks {cell}");
                    assert_eq!(other.with(&row.to_string()), Ok(Tuning { features: None, ..row }));
                }
            }
        }
    }

    #[test]
    fn only_cudas_row_has_cudas_columns() {
        let row = |class| Tuning::of(class, FEATURES, "cuda-tile=64").unwrap();
        assert_eq!(row(Class::Cuda).cuda.unwrap().max_tile, 64);
        assert_eq!(row(Class::Discrete), Tuning::of(Class::Discrete, FEATURES, "").unwrap());
        assert!(Class::Discrete.columns().iter().all(|column| !column.0.starts_with("cuda")));
        assert_eq!(Tuning::PLAIN.with("cuda-tile=32").unwrap_err(), "cuda-tile cannot be \"32\"; use 64, 128, 256");
    }
}
