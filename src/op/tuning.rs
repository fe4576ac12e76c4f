//! The table that picks among the shader variants, for each class of adapter.
//!
//! `benches/tune.rs` includes this file, so it names nothing else of the crate.

/// Changes cells of the device's row, as in `large=wide64,f16=off`.
pub(crate) const VARIABLE: &str = "WGTENSOR_TUNING";

/// The rows are in the form that [`VARIABLE`] takes, and that `cargo bench --bench tune` prints.
/// The first two are reasoned, and were never measured. The last is from lavapipe, but for `small`: there a faster kernel
/// takes a second more to compile, and saves a fraction of a millisecond.
#[rustfmt::skip]
const TABLE: [&str; 3] = [
    "large=wide128,    medium=tiles,      small=tiles, skinny=shuffled16, batched=blocks,     gemv=gemv-subgroups, decode=subgroups, rows=subgroups, f16=on, groups=256, part=512, team=256",
    "large=wide64,     medium=tiles,      small=tiles, skinny=shuffled16, batched=blocks,     gemv=gemv-subgroups, decode=subgroups, rows=subgroups, f16=on, groups=64,  part=512, team=256",
    "large=shuffled32, medium=shuffled32, small=tiles, skinny=shuffled16, batched=shuffled16, gemv=gemv-subgroups, decode=subgroups, rows=subgroups, f16=on, groups=4,   part=512, team=8",
];

/// Which row of the table an adapter takes.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Class {
    Discrete,
    Integrated,
    Software,
}

/// What an adapter has, of what variants need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Features {
    /// The lanes of its narrowest subgroup, or 0 without subgroups.
    pub subgroup: u32,
    pub f16: bool,
}

/// One row of the table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tuning {
    /// For each [`Form`].
    kernels: [Kernel; 6],
    /// For attention with few queries: `decode.wgsl`.
    pub decode: Style,
    /// For chains, softmax, norms and reductions along dense rows: the two `fours` shaders.
    pub rows: Style,
    /// Whether F16 operands are loaded as `f16`, and so widened by the hardware.
    pub f16: bool,
    /// About the workgroups that keep the device busy. A product with fewer is cut along its inner axis.
    pub groups: usize,
    /// The fewest inner positions that pay for being such a part.
    pub part: usize,
    /// The largest team that is worth its barriers.
    pub team: usize,
}

/// A way to multiply. Each takes any sizes and strides.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kernel {
    /// `tiles.wgsl`.
    Tiles,
    /// `wide_tiles.wgsl`, with a tile of this side.
    Wide(usize),
    /// `register_tiles.wgsl`, with this many members. More than one need subgroups.
    Registers(u32),
    /// A team for each result.
    Dots,
    /// `gemv.wgsl`.
    Gemv { subgroups: bool },
}

/// Whether a special shader is used, and how its teams exchange values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    Plain,
    Barriers,
    Subgroups,
}

/// The kinds of product that the table tells apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Large,
    Medium,
    Small,
    Skinny,
    Batched,
    Gemv,
}

impl Form {
    /// Their columns' names.
    pub const NAMES: [&str; 6] = ["large", "medium", "small", "skinny", "batched", "gemv"];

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

const KERNELS: [(&str, Kernel); 9] = [
    ("tiles", Kernel::Tiles),
    ("wide64", Kernel::Wide(64)),
    ("wide128", Kernel::Wide(128)),
    ("blocks", Kernel::Registers(1)),
    ("shuffled16", Kernel::Registers(4)),
    ("shuffled32", Kernel::Registers(8)),
    ("dots", Kernel::Dots),
    ("gemv", Kernel::Gemv { subgroups: false }),
    ("gemv-subgroups", Kernel::Gemv { subgroups: true }),
];
const STYLES: [(&str, Style); 3] =
    [("plain", Style::Plain), ("barriers", Style::Barriers), ("subgroups", Style::Subgroups)];
const OTHER_COLUMNS: [(&str, &[&str]); 4] = [
    ("f16", &["off", "on"]),
    ("groups", &["4", "16", "64", "256", "512"]),
    ("part", &["128", "512", "2048"]),
    ("team", &["1", "8", "32", "256"]),
];

/// Each column's name, and the values that it may have.
pub(crate) fn columns() -> Vec<(&'static str, Vec<&'static str>)> {
    let kernels = Form::NAMES.map(|form| (form, KERNELS.map(|(name, _)| name).to_vec()));
    let styles = ["decode", "rows"].map(|column| (column, STYLES.map(|(name, _)| name).to_vec()));
    kernels.into_iter().chain(styles).chain(OTHER_COLUMNS.map(|(name, values)| (name, values.to_vec()))).collect()
}

impl Tuning {
    /// It needs no optional feature. For the CPU, CUDA, `portable(true)`, and dtypes that are not computed in f32.
    pub const PLAIN: Self = Self {
        kernels: [Kernel::Tiles, Kernel::Tiles, Kernel::Tiles, Kernel::Tiles, Kernel::Tiles, Kernel::Dots],
        decode: Style::Plain,
        rows: Style::Plain,
        f16: false,
        groups: 256,
        part: 2048,
        team: 256,
    };

    /// The row of an adapter, with `changes` made to it.
    pub fn of(class: Class, features: Features, changes: &str) -> Result<Self, String> {
        let tuning = Self::PLAIN.with(TABLE[class as usize])?.within(features).with(changes)?;
        if tuning != tuning.within(features) {
            return Err(format!("it needs subgroups or f16 that the adapter lacks ({features:?}); take that cell out"));
        }
        Ok(tuning)
    }

    /// With the cells that a list such as `large=wide64,f16=off` names changed.
    pub fn with(mut self, changes: &str) -> Result<Self, String> {
        let columns = columns();
        for change in changes.split(',').map(str::trim).filter(|change| !change.is_empty()) {
            let (name, value) = change.split_once('=').unwrap_or((change, ""));
            let Some(column) = columns.iter().position(|column| column.0 == name) else {
                let names: Vec<&str> = columns.iter().map(|column| column.0).collect();
                return Err(format!("the table has no column {name:?}; name one of {}", names.join(", ")));
            };
            let values = &columns[column].1;
            let choice = values.iter().position(|&known| known == value);
            let choice = choice.ok_or_else(|| format!("{name} cannot be {value:?}; use {}", values.join(", ")))?;
            let number = value.parse().unwrap_or(1);
            match name {
                "decode" => self.decode = STYLES[choice].1,
                "rows" => self.rows = STYLES[choice].1,
                "f16" => self.f16 = value == "on",
                "groups" => self.groups = number,
                "part" => self.part = number,
                "team" => self.team = number,
                _ => self.kernels[column] = KERNELS[choice].1,
            }
        }
        Ok(self)
    }

    /// With the nearest choice in place of each that the adapter cannot run.
    fn within(self, features: Features) -> Self {
        let has_subgroups = features.subgroup >= 4;
        let kernels = self.kernels.map(|kernel| match kernel {
            Kernel::Registers(2..) if !has_subgroups => Kernel::Tiles,
            Kernel::Registers(members @ 2..) if members > features.subgroup => Kernel::Registers(4),
            Kernel::Gemv { subgroups } => Kernel::Gemv { subgroups: subgroups && has_subgroups },
            other => other,
        });
        let [decode, rows] = [self.decode, self.rows]
            .map(|style| if style == Style::Subgroups && !has_subgroups { Style::Barriers } else { style });
        Self { kernels, decode, rows, f16: self.f16 && features.f16, ..self }
    }

    pub fn kernel(&self, form: Form) -> Kernel {
        self.kernels[form as usize]
    }

    /// How many parts to cut an inner axis into, for `jobs` that go `per_group` to a workgroup.
    pub fn parts(&self, jobs: usize, per_group: usize, inner: usize) -> usize {
        (self.groups * per_group).div_ceil(jobs).min(inner / self.part).max(1)
    }
}
