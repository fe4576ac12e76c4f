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

/// An operation on the accumulator and on an instruction's other operands. Every value is an `f32`, and a Bool is 0
/// or 1.
#[derive(Clone, Copy)]
pub(in crate::backend::cpu) enum Operation {
    Nothing,
    Neg,
    Abs,
    Relu,
    Sqrt,
    Recip,
    Call(SliceFunction),
    Add,
    Sub,
    /// The operand minus the accumulator.
    SubFrom,
    Mul,
    Div,
    /// The operand divided by the accumulator.
    DivInto,
    Minimum,
    Maximum,
    LeakyRelu,
    /// Holds the result for an accumulator that is below, equal to, above or unordered with the operand.
    Compare([u8; 4]),
    /// Takes the first operand where the accumulator is true, and the second elsewhere.
    Select,
}

#[derive(Clone, Copy)]
pub(super) struct Instruction {
    /// The value to load into the accumulator first, unless it already holds the right one.
    pub load: Option<Place>,
    pub operation: Operation,
    /// The places of the operands other than the accumulator, as many as the operation has.
    pub operands: [Place; 2],
    /// Where to store the result, if a later step needs it.
    pub keep: Option<Place>,
    /// The step whose value is left in the accumulator, if this is that step's last instruction.
    result: Option<Place>,
}

/// A chain's instructions. A step takes at most two, and one more to round its result.
#[derive(Default)]
pub(super) struct ChainProgram {
    pub instructions: ArrayVec<Instruction, { 3 * Chain::MAX_STEPS }>,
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
                    self.begin(argument, Operation::Nothing, &[]);
                    from == DType::Bool
                }
                Step::Select { condition, on_true, on_false, dtype } if is_held_as_f32(dtype) => {
                    self.begin(condition, Operation::Select, &[on_true, on_false]);
                    true
                }
                _ => return None,
            };
            if !is_exact && let Some(round) = rounding(step.dtype()) {
                self.push(None, Operation::Call(round(isa)), &[]);
            }
            self.instructions.last_mut()?.result = Some(position);
        }
        if !self.holds(last) {
            self.begin(last, Operation::Nothing, &[]);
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
            && !matches!(form, FastForm::Op(LeakyRelu) | FastForm::Pow);
        let (own, other) = if is_swapped { (second?, Some(first)) } else { (first, second) };
        let operation = match form {
            FastForm::Op(Sub) if is_swapped => SubFrom,
            FastForm::Op(Div) if is_swapped => DivInto,
            FastForm::Op(Compare([below, equal, above, nan])) if is_swapped => Compare([above, equal, below, nan]),
            FastForm::Op(operation) => operation,
            FastForm::Rsqrt => Sqrt,
            FastForm::Clamp => Maximum,
            FastForm::Pow => Call(small_power(chain, other?)?(isa)),
            FastForm::Exact(function_for) | FastForm::Transcendental(function_for) => Call(function_for(isa)),
        };
        self.begin(own, operation, other.as_slice());
        match form {
            FastForm::Rsqrt => self.push(None, Recip, &[]),
            FastForm::Clamp => self.push(None, Minimum, &[third?]),
            _ => {}
        }
        Some(
            matches!(form, FastForm::Exact(_))
                || matches!(operation, Neg | Abs | Relu | Minimum | Maximum | Compare(_)),
        )
    }

    /// Whether the accumulator holds this step's value after the instructions so far.
    fn holds(&self, place: Place) -> bool {
        self.instructions.last().is_some_and(|last| last.result == Some(place))
    }

    /// Starts a step, with the value of `place` in the accumulator.
    fn begin(&mut self, place: Place, operation: Operation, operands: &[Place]) {
        self.push((!self.holds(place)).then_some(place), operation, operands);
    }

    /// Appends an instruction, and makes the earlier ones store the values that it reads from memory. Inputs and
    /// constants are always in their places.
    fn push(&mut self, load: Option<Place>, operation: Operation, operands: &[Place]) {
        for &place in load.iter().chain(operands) {
            if let Some(source) = self.instructions.iter_mut().find(|earlier| earlier.result == Some(place)) {
                source.keep = Some(place);
            }
        }
        let operands = std::array::from_fn(|index| operands.get(index).copied().unwrap_or(0));
        self.instructions.push(Instruction { load, operation, operands, keep: None, result: None });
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
