//! The tuning table: which shader variants and block sizes each class of adapter uses.
//!
//! A row is a `Tuning`, and lowering reads it from `Limits`. A row also has a text form, a list of
//! `column=value` cells, which [`VARIABLE`] takes and `Display` prints.

mod attention;
mod cell;
mod cuda;
mod products;
pub mod workloads;

use std::fmt;

use self::attention::AttentionTuning;
use self::cell::Cell;
pub(crate) use self::cell::{ColumnSpec, cells_of};
pub(crate) use self::cuda::CudaTuning;
#[cfg(feature = "cuda")]
pub(crate) use self::cuda::MatrixUnits;
use self::products::{BLOCKS, GEMV_SUBGROUPS, PRODUCT_SHADERS, SHUFFLED16, SHUFFLED32, TILES, WIDE128};
pub(crate) use self::products::{ProductShader, ShapeClass};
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

/// Whether an op uses its plain shader or a specialised one, and how the teams of the latter exchange values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TeamVariant {
    Plain,
    Barriers,
    Subgroups,
}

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
    /// Chosen by reasoning, except where a comment says that it was measured.
    const DISCRETE: Self = Self {
        products: [WIDE128, WIDE128, WIDE128, WIDE128, BLOCKS, GEMV_SUBGROUPS],
        // These two, and the tiles that `WIDE128` picks from, were measured on an H200.
        matrix_columns: 64,
        slabs: 2,
        attention: AttentionTuning::DISCRETE,
        rows: TeamVariant::Subgroups,
        f16: true,
        min_split_len: 512,
        ..Self::PLAIN
    };
    /// Chosen by reasoning, and not measured.
    const INTEGRATED: Self =
        Self { attention: AttentionTuning::INTEGRATED, matrix_columns: 32, slabs: 1, groups: 64, ..Self::DISCRETE };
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
            Cell::new("rows", &mut self.rows, TEAM_VARIANTS, VECTORS),
            Cell::number("share", &mut self.share, [2, 4, 8, 16], ROWS),
            Cell::new("f16", &mut self.f16, [("off", false), ("on", true)], HALF_LOADS),
            Cell::number("groups", &mut self.groups, [4, 16, 64, 256, 512], SPLIT_K),
            Cell::number("part", &mut self.min_split_len, [128, 512, 2048], SPLIT_K),
            Cell::number("team", &mut self.team, [1, 8, 32, 256], ROWS),
        ]);
        cells.extend(self.attention.cells());
        cells.extend(self.cuda.iter_mut().flat_map(CudaTuning::cells));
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
