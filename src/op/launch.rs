//! [`ShaderLaunch`], one launch of a plan, and the builder methods by which an op gives it a prelude, buffers and a
//! uniform.

use super::limits::MAX_GROUPS;
use super::shader::{Access, Def, Format, ShaderFile, shader_file};
use super::{Function, Slot, Spec, Variant};
use crate::DType;
use crate::layout::{MAX_RANK, Walk};

static SUBGROUPS: ShaderFile = shader_file!("subgroups.wgsl");

/// A shader variant, its buffers, its uniform and its workgroups.
///
/// The workgroups are numbered from 0 and may run in several dispatches. So the shader's `Params` starts with
/// `first_group: u32`, which it adds to its workgroup's id; the `param` methods fill the fields after that one.
#[derive(Clone)]
pub(crate) struct ShaderLaunch {
    pub variant: Variant,
    pub slots: Vec<Slot>,
    pub params: Vec<u32>,
    groups: usize,
    /// If set, the grid has two dimensions: `groups` rows along y, each of this many workgroups along x.
    row_width: Option<u32>,
    work: u64,
}

/// The workgroups of a launch that go in one dispatch.
pub(crate) struct GridSlice {
    pub first_group: u32,
    pub grid: [u32; 3],
    pub work: u64,
}

impl ShaderLaunch {
    pub fn new(file: &'static ShaderFile, entry: &'static str) -> Self {
        // These capacities are enough for any op, so the vectors never reallocate.
        let mut params = Vec::with_capacity(256);
        params.push(0);
        Self {
            variant: Variant::new(file, entry),
            slots: Vec::with_capacity(8),
            params,
            groups: 0,
            row_width: None,
            work: 0,
        }
    }

    /// Sets the number of workgroups, and their total cost in the unit of [`Limits::work_budget`](super::Limits::work_budget).
    pub fn groups(self, groups: usize, work: u64) -> Self {
        Self { groups, work, ..self }
    }

    /// Sets a grid of `rows` rows of `width` workgroups. `first_group` then counts rows, along y.
    pub fn rows(self, rows: usize, width: usize, work: u64) -> Self {
        Self { row_width: Some(width as u32), ..self.groups(rows, work) }
    }

    /// Divides the workgroups into dispatches that fit the grid's limit and the work budget, which keeps a dispatch
    /// short enough for the driver's watchdog. They are about equal, so that the last does not leave the device idle.
    pub fn dispatches(&self, work_budget: u64) -> impl Iterator<Item = GridSlice> + use<> {
        let (groups, row_width) = (self.groups, self.row_width);
        let group_work = self.work.div_ceil(groups.max(1) as u64).max(1);
        let most = (work_budget / group_work).clamp(1, MAX_GROUPS as u64) as usize;
        let most = groups.div_ceil(groups.div_ceil(most).max(1)).max(1);
        (0..groups).step_by(most).map(move |first| {
            let count = most.min(groups - first) as u32;
            let grid = row_width.map_or([count, 1, 1], |width| [width, count, 1]);
            GridSlice { first_group: first as u32, grid, work: group_work * u64::from(count) }
        })
    }

    /// Adds an item to the prelude.
    pub fn define(mut self, def: Def) -> Self {
        self.variant.defs.push(def);
        self
    }

    /// If `wanted`, links `subgroups.wgsl`, so that invocations exchange values by subgroup shuffles.
    pub fn subgroups(self, wanted: bool) -> Self {
        if wanted { self.define(Def::Link(&SUBGROUPS)) } else { self }
    }

    /// Defines `alias T`, the type that `dtype` is computed in. For a float, `Float` becomes that type too.
    pub fn element(mut self, dtype: impl Into<Format>) -> Self {
        let format = dtype.into();
        self.variant.float_is_f64 = format == DType::F64.into();
        self.define(Def::Alias("T", format.widened()))
    }

    /// Defines `const NAME: u32`.
    pub fn constant(self, name: &'static str, value: usize) -> Self {
        self.define(Def::Constant(name, value as u32))
    }

    /// Defines `const NAME: bool`.
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.define(Def::Flag(name, value))
    }

    /// Defines `fn name`, which calls a scalar function.
    pub fn function(self, name: &'static str, function: &'static Function) -> Self {
        self.define(Def::Forward(name, function.name))
    }

    /// Defines `fn name`, which casts from one dtype to another.
    pub fn cast(self, name: &'static str, from: DType, to: DType) -> Self {
        self.function(name, Function::cast(from, to))
    }

    /// Binds the next storage buffer, and defines the accessors that `access` names.
    pub fn bind(mut self, name: &'static str, slot: Slot, format: impl Into<Format>, access: Access) -> Self {
        self.slots.push(slot);
        self.define(Def::Buffer(name, format.into(), access))
    }

    /// Binds an input, and defines `fn load_name(at: u32)`.
    pub fn input(self, name: &'static str, slot: Slot, format: impl Into<Format>) -> Self {
        self.bind(name, slot, format, Access::Read)
    }

    /// As [`Self::input`], and also defines `const HAS_NAME: bool`. Without a slot, the loads give zeros.
    pub fn optional_input(self, name: &'static str, slot: Option<Slot>, format: impl Into<Format>) -> Self {
        self.bind_optional(name, slot, format, Access::Read)
    }

    /// As [`Self::optional_input`], with any kind of access.
    pub fn bind_optional(
        self,
        name: &'static str,
        slot: Option<Slot>,
        format: impl Into<Format>,
        access: Access,
    ) -> Self {
        let launch = self.define(Def::Has(name, slot.is_some()));
        match slot {
            Some(slot) => launch.bind(name, slot, format, access),
            None => launch.define(Def::Absent(name, format.into().widened())),
        }
    }

    /// Binds an output, and defines `fn load_name(at: u32)` and `fn store_name(at: u32, value)`, which rounds or wraps
    /// the value to the dtype.
    pub fn output(self, name: &'static str, slot: Slot, format: impl Into<Format>) -> Self {
        self.bind(name, slot, format, Access::Write)
    }

    /// Binds a tensor of indices, and defines `fn load_indices(at: u32)` and what `checked_index` needs.
    pub fn indices(self, slot: Slot, spec: &Spec) -> Self {
        self.input("indices", slot, spec.dtype)
            .cast("widen_index", spec.dtype, DType::I64)
            .define(Def::Alias("Index", spec.dtype.into()))
            .bind("status", Slot::Status, DType::U32, Access::Atomic)
    }

    /// Appends a `u32` field to the uniform. A negative stride wraps, and so does the shader's arithmetic on it.
    pub fn param(mut self, value: impl Word) -> Self {
        self.params.push(value.word());
        self
    }

    /// Appends a `vec4<u32>` field.
    pub fn param_vec4(mut self, values: [impl Word; 4]) -> Self {
        self.align(4);
        self.params.extend(values.map(Word::word));
        self
    }

    /// Appends a field of the type that the float `dtype` is computed in.
    pub fn param_float(mut self, dtype: DType, value: f64) -> Self {
        if dtype != DType::F64 {
            return self.param((value as f32).to_bits());
        }
        self.align(2);
        self.param(value.to_bits() as u32).param((value.to_bits() >> 32) as u32)
    }

    /// Appends a `Walk` field, or the next item of an array of them.
    pub fn param_walk(self, walk: &Walk) -> Self {
        let mut launch = self.param_vec4(walk.origin).param(walk.axes.len());
        launch.align(4);
        let end = launch.params.len() + MAX_RANK * 8;
        for &(size, strides) in &walk.axes {
            // For a position below 2^31, `position / size` is `position * multiplier >> (31 + shift)`.
            let shift = size.next_power_of_two().ilog2();
            let multiplier = (1_u64 << (31 + shift)).div_ceil(size.max(1) as u64) as u32;
            launch = launch.param(size).param(multiplier).param(shift).param_vec4(strides);
        }
        launch.params.resize(end, 0);
        launch
    }

    fn align(&mut self, words: usize) {
        self.params.resize(self.params.len().next_multiple_of(words), 0);
    }
}

/// An integer that goes into a uniform as its low 32 bits.
pub(crate) trait Word {
    fn word(self) -> u32;
}

macro_rules! words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {
            fn word(self) -> u32 {
                self as u32
            }
        }
    )*};
}
words!(u32, usize, isize);
