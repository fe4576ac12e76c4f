//! A chain of fused elementwise ops: a short straight-line program that computes one output element from one element of
//! each input.

use arrayvec::ArrayVec;

use crate::DType;
use crate::op::Function;

/// One value of a chain. Arguments are the positions of earlier steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step {
    Load { input: u8, dtype: DType },
    Constant { slot: u8, dtype: DType },
    Call { function: &'static Function, arguments: [Option<u8>; 3], dtype: DType },
    Cast { argument: u8, dtype: DType },
    Select { condition: u8, on_true: u8, on_false: u8, dtype: DType },
}

/// A list of steps, of which the last is the result.
#[derive(Clone, Debug, Default)]
pub(crate) struct Chain {
    pub steps: Vec<Step>,
    /// The chain's numbers, as [`Scalar::to_bits`](crate::Scalar) gives them. They travel in the uniform, so a new
    /// value needs no new shader.
    pub constants: Vec<u64>,
    /// Whether the output ends its buffer, so that a shader may overwrite the padding after it, up to 16 bytes.
    pub owns_last_word: bool,
}

impl Chain {
    /// WebGPU's default is 8 storage buffers, and the output takes one.
    pub const MAX_INPUTS: usize = 7;
    pub const MAX_CONSTANTS: usize = 16;
    /// Longer chains save little more memory traffic, and take longer to compile. Chosen by reasoning.
    pub const MAX_STEPS: usize = 40;

    pub fn copy(dtype: DType) -> Self {
        Self { steps: vec![Step::Load { input: 0, dtype }], ..Self::default() }
    }

    /// Adds `step` unless an equal one is already there, and gives its position.
    pub fn push(&mut self, step: Step) -> u8 {
        let position = self.steps.iter().position(|other| *other == step).unwrap_or_else(|| {
            self.steps.push(step);
            self.steps.len() - 1
        });
        position as u8
    }

    pub fn push_constant(&mut self, bits: u64, dtype: DType) -> u8 {
        self.constants.push(bits);
        self.push(Step::Constant { slot: self.constants.len() as u8 - 1, dtype })
    }

    pub fn push_call(&mut self, function: &'static Function, positions: &[u8]) -> u8 {
        let dtype = if function.gives_bool { DType::Bool } else { self.steps[usize::from(positions[0])].dtype() };
        self.push(Step::Call { function, arguments: std::array::from_fn(|k| positions.get(k).copied()), dtype })
    }

    /// Casts the value at `argument` to `dtype` if it has another, and gives the position of the result.
    pub(in crate::op) fn push_cast(&mut self, argument: u8, dtype: DType) -> u8 {
        let is_needed = self.steps[usize::from(argument)].dtype() != dtype;
        if is_needed { self.push(Step::Cast { argument, dtype }) } else { argument }
    }

    /// Appends `other`, which must satisfy [`Self::fits`], and gives the position of its result. Input `k` of `other`
    /// becomes input `inputs[k]` of this chain.
    pub fn append(&mut self, other: &Self, inputs: &[u8]) -> u8 {
        let mut moved = ArrayVec::<u8, { Self::MAX_STEPS }>::new();
        for &step in &other.steps {
            let at = |position: u8| moved[usize::from(position)];
            let position = match step {
                Step::Load { input, dtype } => self.push(Step::Load { input: inputs[usize::from(input)], dtype }),
                Step::Constant { slot, dtype } => self.push_constant(other.constants[usize::from(slot)], dtype),
                Step::Call { function, arguments, dtype } => {
                    self.push(Step::Call { function, arguments: arguments.map(|argument| argument.map(at)), dtype })
                }
                Step::Cast { argument, dtype } => self.push(Step::Cast { argument: at(argument), dtype }),
                Step::Select { condition, on_true, on_false, dtype } => self.push(Step::Select {
                    condition: at(condition),
                    on_true: at(on_true),
                    on_false: at(on_false),
                    dtype,
                }),
            };
            moved.push(position);
        }
        moved.last().copied().unwrap_or_default()
    }

    /// Whether one shader can run the chain with this many inputs. A shader has one `Float` type, so F32 and F64
    /// arithmetic cannot share a chain.
    pub fn fits(&self, inputs: usize) -> bool {
        let mut floats = self.floats();
        inputs <= Self::MAX_INPUTS
            && self.constants.len() <= Self::MAX_CONSTANTS
            && self.steps.len() <= Self::MAX_STEPS
            && floats.next().is_none_or(|first| floats.all(|float| float == first))
    }

    /// The type that the chain's float functions compute in, if it calls any.
    pub(super) fn float(&self) -> Option<DType> {
        self.floats().next()
    }

    fn floats(&self) -> impl Iterator<Item = DType> {
        let operand = |step: &Step| match *step {
            Step::Call { arguments: [Some(first), ..], .. } => Some(self.steps[usize::from(first)].dtype().widened()),
            _ => None,
        };
        self.steps.iter().filter_map(operand).filter(|dtype| dtype.is_float())
    }

    pub fn is_copy(&self) -> bool {
        matches!(self.steps[..], [Step::Load { .. }])
    }

    /// What traces and errors call the chain: its one op, or `fused`.
    pub fn name(&self) -> &'static str {
        let mut names = self.steps.iter().filter_map(|step| match step {
            Step::Load { .. } | Step::Constant { .. } => None,
            Step::Call { function, .. } => Some(function.op),
            Step::Cast { .. } => Some("cast"),
            Step::Select { .. } => Some("where_cond"),
        });
        match (names.next(), names.next()) {
            (Some(name), None) => name,
            (Some(_), Some(_)) => "fused",
            (None, _) if self.is_copy() => "copy",
            (None, _) => "fill",
        }
    }

    /// The dtype that the shader uses for `dtype`. A chain that only moves F64 values carries them as I64, so that it
    /// also runs on a GPU without f64.
    pub(super) fn shader_dtype(&self, dtype: DType) -> DType {
        let touches_f64 = |at: u8| self.steps[usize::from(at)].dtype() == DType::F64;
        let computes = |step: &Step| match *step {
            Step::Call { arguments, .. } => arguments.into_iter().flatten().any(touches_f64),
            Step::Cast { argument, dtype } => dtype == DType::F64 || touches_f64(argument),
            _ => false,
        };
        if dtype == DType::F64 && !self.steps.iter().any(computes) { DType::I64 } else { dtype }
    }

    /// The steps as the shader's variant has them.
    pub(super) fn steps_for_shader(&self) -> Vec<Step> {
        let mut steps = self.steps.clone();
        for step in &mut steps {
            if let Step::Load { dtype, .. } | Step::Constant { dtype, .. } | Step::Select { dtype, .. } = step {
                // A copy's shader does not name its dtype, so all dtypes of one size share a variant.
                *dtype = if self.is_copy() { DType::U32 } else { self.shader_dtype(*dtype) };
            }
        }
        steps
    }
}

impl Step {
    pub fn dtype(&self) -> DType {
        let (Self::Load { dtype, .. }
        | Self::Constant { dtype, .. }
        | Self::Call { dtype, .. }
        | Self::Cast { dtype, .. }
        | Self::Select { dtype, .. }) = *self;
        dtype
    }
}
