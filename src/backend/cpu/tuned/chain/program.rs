//! Translates a chain into instructions for a machine with one accumulator.
//!
//! A step's result stays in the accumulator for the next step. It is stored to memory only if a later step needs it.

use arrayvec::ArrayVec;
use half::bf16;

use crate::DType;
use crate::backend::cpu::interp::round_to_half;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::FastForm;
use crate::backend::cpu::tuned::math::{SliceFunction, SliceFunctionFor, map_elements};
use crate::op::{Chain, Step};

/// The index of a chain's step, which also names the place in memory where that step's value is.
pub(super) type Place = u8;

/// An operation on the accumulator, with any other operands in places. Every value is an `f32`, and a Bool is 0 or 1.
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
    /// The operand minus the accumulator.
    SubFrom(Place),
    Mul(Place),
    Div(Place),
    /// The operand divided by the accumulator.
    DivInto(Place),
    Minimum(Place),
    Maximum(Place),
    LeakyRelu(Place),
    /// Holds the result for an accumulator that is below, equal to, above or unordered with the operand.
    Compare(Place, [u8; 4]),
    Select {
        on_true: Place,
        on_false: Place,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    /// The value to load into the accumulator first, unless it already holds the right one.
    pub load: Option<Place>,
    pub operation: Operation,
    /// Where to store the result, if a later step needs it.
    pub keep: Option<Place>,
}

/// A chain's instructions. A step takes at most two, and one more to round its result.
#[derive(Default)]
pub(super) struct ChainProgram {
    pub instructions: ArrayVec<Instruction, { 3 * Chain::MAX_STEPS }>,
    /// For each instruction, the step whose value it leaves in the accumulator, if it is that step's last.
    results: ArrayVec<Option<Place>, { 3 * Chain::MAX_STEPS }>,
}

fn is_held_as_f32(dtype: DType) -> bool {
    dtype.widened() == DType::F32 || dtype == DType::Bool
}

impl ChainProgram {
    /// Fills an empty program, or gives `None` if the machine cannot run one of the chain's steps.
    pub fn translate(&mut self, chain: &Chain, isa: Isa) -> Option<()> {
        let dtype_at = |place: Place| chain.steps[usize::from(place)].dtype();
        // A final cast to U8 or I8, as in quantisation, is left to the output's stream, which makes it as it stores.
        let (last, steps) = match *chain.steps.last()? {
            Step::Cast { argument, dtype: DType::U8 | DType::I8 } => (argument, chain.steps.split_last()?.1),
            _ => (chain.steps.len() as Place - 1, &chain.steps[..]),
        };
        if chain.steps.len() > Chain::MAX_STEPS || !is_held_as_f32(dtype_at(last)) {
            return None;
        }
        for (position, &step) in (0..).zip(steps) {
            // A step is exact if its result already is a value of its dtype, such as an operand or its negation. Other
            // results are rounded to a half type after each step, as in the shader.
            let is_exact = match step {
                // An integer is converted as it is loaded, so only a cast can use it.
                Step::Load { dtype, .. } if !matches!(dtype, DType::F64 | DType::I64) => continue,
                Step::Constant { dtype, .. } if is_held_as_f32(dtype) => continue,
                Step::Call { function, arguments, .. } if is_held_as_f32(dtype_at(arguments[0]?)) => {
                    self.call(chain, FastForm::named(function.name)?, arguments, isa)?
                }
                Step::Cast { argument, dtype } if is_held_as_f32(dtype) => {
                    let from = dtype_at(argument);
                    // Such an integer was rounded to `f32` as it was loaded, so a cast to a half would round twice.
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
            if !is_exact && let Some(round) = rounding(step.dtype()) {
                self.then(Operation::Call(round(isa)));
            }
            *self.results.last_mut()? = Some(position);
        }
        if !self.holds(last) {
            self.begin(last, Operation::Nothing);
        }
        Some(())
    }

    /// Appends the instructions of a function's call. Returns whether its result needs no rounding to a half type.
    fn call(&mut self, chain: &Chain, form: FastForm, arguments: [Option<Place>; 3], isa: Isa) -> Option<bool> {
        use Operation::*;
        let [first, second, third] = arguments;
        let first = first?;
        // If the accumulator holds the second operand, a mirrored operation saves reloading the first.
        let is_swapped = second.is_some_and(|second| self.holds(second))
            && !self.holds(first)
            && !matches!(form, FastForm::LeakyRelu | FastForm::Pow);
        let (own, other) = if is_swapped { (second?, Some(first)) } else { (first, second) };
        let (operation, is_exact) = match form {
            FastForm::Neg => (Neg, true),
            FastForm::Abs => (Abs, true),
            FastForm::Relu => (Relu, true),
            FastForm::Sqrt | FastForm::Rsqrt => (Sqrt, false),
            FastForm::Recip => (Recip, false),
            FastForm::Add => (Add(other?), false),
            FastForm::Mul => (Mul(other?), false),
            FastForm::Sub => (if is_swapped { SubFrom(other?) } else { Sub(other?) }, false),
            FastForm::Div => (if is_swapped { DivInto(other?) } else { Div(other?) }, false),
            FastForm::LeakyRelu => (LeakyRelu(other?), false),
            FastForm::Minimum => (Minimum(other?), true),
            FastForm::Maximum | FastForm::Clamp => (Maximum(other?), true),
            FastForm::Compare(truth @ [below, equal, above, unordered]) => {
                (Compare(other?, if is_swapped { [above, equal, below, unordered] } else { truth }), true)
            }
            FastForm::Pow => (Call(small_power(chain, other?)?(isa)), false),
            FastForm::Exact(function_for) => (Call(function_for(isa)), true),
            FastForm::Transcendental(function_for) => (Call(function_for(isa)), false),
        };
        self.begin(own, operation);
        other.into_iter().for_each(|place| self.keep(place));
        match form {
            FastForm::Rsqrt => self.then(Recip),
            FastForm::Clamp => {
                self.then(Minimum(third?));
                self.keep(third?);
            }
            _ => {}
        }
        Some(is_exact)
    }

    /// Whether the accumulator holds this step's value after the instructions so far.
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

    /// Continues a step with another operation on the accumulator.
    fn then(&mut self, operation: Operation) {
        self.instructions.push(Instruction { load: None, operation, keep: None });
        self.results.push(None);
    }

    /// Makes the instruction that computes a value store it in its place. Inputs and constants are always in theirs.
    fn keep(&mut self, place: Place) {
        if let Some(source) = self.results.iter().position(|&result| result == Some(place)) {
            self.instructions[source].keep = Some(place);
        }
    }
}

/// Raises to the power at `exponent`, if that is a constant for which `pow_float` always multiplies. The products are
/// in the shader's order.
fn small_power(chain: &Chain, exponent: Place) -> Option<SliceFunctionFor> {
    let Step::Constant { slot, .. } = chain.steps[usize::from(exponent)] else { return None };
    match f32::from_bits(chain.constants[usize::from(slot)] as u32) {
        2.0 => Some(map_elements!(|x| x * x)),
        3.0 => Some(map_elements!(|x| x * (x * x))),
        4.0 => Some(map_elements!(|x| (x * x) * (x * x))),
        _ => None,
    }
}

/// The function that rounds an `f32` to the nearest value of `dtype`. F32 needs none.
fn rounding(dtype: DType) -> Option<SliceFunctionFor> {
    match dtype {
        DType::F16 => Some(map_elements!(|x| round_to_half(x))),
        DType::BF16 => Some(map_elements!(|x| bf16::from_f32_const(x).to_f32_const())),
        DType::Bool => Some(map_elements!(|x| if x == 0.0 { 0.0 } else { 1.0 })),
        _ => None,
    }
}
