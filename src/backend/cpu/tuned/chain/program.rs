//! A chain, translated for a machine with one accumulator.

use arrayvec::ArrayVec;

use super::unary;
use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::math::{self, SliceFunction};
use crate::op::{Chain, Step};

/// The position of a step, as the name of the place where its value is.
pub(super) type Place = u8;

/// What is done to the accumulator. Every value is an `f32`, and a Bool is 0 or 1.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Nothing,
    Neg,
    Abs,
    Relu,
    Sqrt,
    Recip,
    Call(SliceFunction),
    Add(Place),
    Sub(Place),
    SubFrom(Place),
    Mul(Place),
    Div(Place),
    DivInto(Place),
    Minimum(Place),
    Maximum(Place),
    LeakyRelu(Place),
    Compare(Place, Truth),
    Select { on_true: Place, on_false: Place },
}

/// A comparison's result when the accumulator is below, equal to, above or unordered with the operand.
#[derive(Clone, Copy)]
pub(super) struct Truth(pub [u8; 4]);

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    /// What the accumulator takes first, unless it has the right value.
    pub load: Option<Place>,
    pub operation: Operation,
    /// Where the result is kept for a later step.
    pub keep: Option<Place>,
}

/// A step takes at most two operations, and one more to round.
#[derive(Default)]
pub(super) struct Program {
    pub instructions: ArrayVec<Instruction, { 3 * Chain::MAX_STEPS }>,
    /// For each instruction that ends a step, that step.
    results: ArrayVec<Option<Place>, { 3 * Chain::MAX_STEPS }>,
}

fn is_held_as_f32(dtype: DType) -> bool {
    dtype.widened() == DType::F32 || dtype == DType::Bool
}

impl Program {
    /// Fills an empty program, or declines a chain that it has no operation for.
    pub fn translate(&mut self, chain: &Chain, isa: Isa) -> Option<()> {
        let dtype_at = |place: Place| chain.steps[usize::from(place)].dtype();
        // A last cast to bytes, as in quantising, is made as they are stored.
        let (last, steps) = match *chain.steps.last()? {
            Step::Cast { argument, dtype: DType::U8 | DType::I8 } => (argument, chain.steps.split_last()?.1),
            _ => (chain.steps.len() as Place - 1, &chain.steps[..]),
        };
        if chain.steps.len() > Chain::MAX_STEPS || !is_held_as_f32(dtype_at(last)) {
            return None;
        }
        for (position, &step) in (0..).zip(steps) {
            // A half that is not rounded again must be one of the operands, or at most differ from it in sign.
            let is_exact = match step {
                // An integer is converted as it is loaded, so only a cast can use it.
                Step::Load { dtype, .. } if !matches!(dtype, DType::F64 | DType::I64) => continue,
                Step::Constant { dtype, .. } if is_held_as_f32(dtype) => continue,
                Step::Call { function, arguments: [Some(base), Some(exponent), _], dtype }
                    if function.name == "pow_float" && is_held_as_f32(dtype) =>
                {
                    let Step::Constant { slot, .. } = chain.steps[usize::from(exponent)] else { return None };
                    let exponent = f32::from_bits(chain.constants[usize::from(slot)] as u32);
                    self.begin(base, Operation::Call(unary::small_power(exponent, isa)?));
                    false
                }
                Step::Call { function, arguments, .. } if is_held_as_f32(dtype_at(arguments[0]?)) => {
                    self.call(function.name, arguments, isa)?
                }
                Step::Cast { argument, dtype } if is_held_as_f32(dtype) => {
                    let from = dtype_at(argument);
                    // To a half, the `f32` of such an integer would be rounded a second time.
                    if matches!(from, DType::I32 | DType::U32) && dtype.size() == 2 {
                        return None;
                    }
                    self.begin(argument, Operation::Nothing);
                    from == DType::Bool
                }
                Step::Select { condition, on_true, on_false, dtype } if is_held_as_f32(dtype) => {
                    self.begin(condition, Operation::Select { on_true, on_false });
                    self.keep(on_true);
                    self.keep(on_false);
                    true
                }
                _ => return None,
            };
            if !is_exact && let Some(round) = unary::rounding(step.dtype(), isa) {
                self.then(Operation::Call(round));
            }
            *self.results.last_mut()? = Some(position);
        }
        if !self.holds(last) {
            self.begin(last, Operation::Nothing);
        }
        Some(())
    }

    /// Gives whether the result needs no rounding.
    fn call(&mut self, name: &str, [first, second, third]: [Option<Place>; 3], isa: Isa) -> Option<bool> {
        use Operation::*;
        let first = first?;
        let Some(second) = second else {
            let (operation, is_exact) = match name {
                "neg_float" => (Neg, true),
                "abs_float" => (Abs, true),
                "relu_float" => (Relu, true),
                "sqrt_float" | "rsqrt_float" => (Sqrt, false),
                "recip_float" => (Recip, false),
                _ => match math::function(name, isa) {
                    Some(function) => (Call(function), false),
                    None => (Call(unary::exact(name, isa)?), true),
                },
            };
            self.begin(first, operation);
            if name == "rsqrt_float" {
                self.then(Recip);
            }
            return Some(is_exact);
        };
        let is_swapped = self.holds(second) && !self.holds(first) && !matches!(name, "leaky_relu_float");
        let (own, other) = if is_swapped { (second, first) } else { (first, second) };
        let compare = |[below, equal, above, unordered]: [u8; 4]| {
            let truth = if is_swapped { [above, equal, below, unordered] } else { [below, equal, above, unordered] };
            (Compare(other, Truth(truth)), true)
        };
        let (operation, is_exact) = match name {
            "add_float" => (Add(other), false),
            "mul_float" => (Mul(other), false),
            "sub_float" => (if is_swapped { SubFrom(other) } else { Sub(other) }, false),
            "div_float" => (if is_swapped { DivInto(other) } else { Div(other) }, false),
            "leaky_relu_float" => (LeakyRelu(other), false),
            "minimum_float" | "and_bool" => (Minimum(other), true),
            "maximum_float" | "clamp_float" | "or_bool" => (Maximum(other), true),
            "lt_float" => compare([1, 0, 0, 0]),
            "le_float" => compare([1, 1, 0, 0]),
            "eq_float" | "eq_bool" => compare([0, 1, 0, 0]),
            "ge_float" => compare([0, 1, 1, 0]),
            "gt_float" => compare([0, 0, 1, 0]),
            "ne_float" | "ne_bool" | "xor_bool" => compare([1, 0, 1, 1]),
            _ => return None,
        };
        self.begin(own, operation);
        self.keep(other);
        if let Some(high) = third {
            self.then(Minimum(high));
            self.keep(high);
        }
        Some(is_exact)
    }

    fn holds(&self, place: Place) -> bool {
        self.results.last() == Some(&Some(place))
    }

    /// Starts a step, with the value of `place` in the accumulator.
    fn begin(&mut self, place: Place, operation: Operation) {
        let load = (!self.holds(place)).then_some(place);
        load.into_iter().for_each(|place| self.keep(place));
        self.instructions.push(Instruction { load, operation, keep: None });
        self.results.push(None);
    }

    fn then(&mut self, operation: Operation) {
        self.instructions.push(Instruction { load: None, operation, keep: None });
        self.results.push(None);
    }

    /// Makes sure that a value is in its place, where those of inputs and numbers always are.
    fn keep(&mut self, place: Place) {
        if let Some(source) = self.results.iter().position(|&result| result == Some(place)) {
            self.instructions[source].keep = Some(place);
        }
    }
}
