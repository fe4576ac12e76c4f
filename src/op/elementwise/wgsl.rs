//! Writes a chain's steps as a WGSL function, with one `let` for each step.

use super::{Chain, Step};
use crate::DType;
use crate::op::Function;
use crate::op::shader::Format;

pub(super) const INPUT_NAMES: [&str; Chain::MAX_INPUTS] = ["in0", "in1", "in2", "in3", "in4", "in5", "in6"];

/// Which function of a shader a chain is written as.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// It loads each operand from its buffer.
    Scalar,
    /// It takes each operand from a pack that is already loaded.
    Exact,
    /// The same, with conversions that may change which NaN a value is. It leaves the last rounding to the store.
    Quick,
}

impl Step {
    /// The `evaluate` function that `shaders/elementwise.wgsl` expects.
    pub fn to_wgsl(steps: &[Self]) -> String {
        Self::function(steps, "evaluate(at: Positions)", Form::Scalar)
    }

    /// The items that `shaders/elementwise_vectors.wgsl` expects.
    pub fn to_vector_wgsl(steps: &[Self]) -> String {
        let load = |step: &Self| {
            let Self::Load { input, .. } = *step else { return None };
            let (name, view) = (INPUT_NAMES[usize::from(input)], usize::from(input) + 1);
            let stride = format!("params.strides[{}][{}]", view / 4, view % 4);
            Some(format!("    operands.{name} = load_pack_{name}({}, {stride});\n", position(view)))
        };
        format!(
            "struct Operands {{ {} }}\n\
             fn load_operands(at: Positions) -> Operands {{\n    var operands = Operands();\n{}    return operands;\n}}\n{}\n{}",
            INPUT_NAMES.map(|name| format!("{name}: vec4<u32>")).join(", "),
            steps.iter().filter_map(load).collect::<String>(),
            Self::function(steps, "evaluate_exactly(operands: Operands, k: u32)", Form::Exact),
            Self::function(steps, "evaluate_quickly(operands: Operands, k: u32)", Form::Quick),
        )
    }

    fn function(steps: &[Self], head: &str, form: Form) -> String {
        let line = |position| format!("    let v{position} = {};\n", Self::expression(steps, position, form));
        let body: String = (0..steps.len()).map(line).collect();
        format!("fn {head} -> T {{\n{body}    return v{};\n}}", steps.len() - 1)
    }

    /// The value at `position`, as operand number `place` of a call. A float passes through `opaque_to_driver_*`, so
    /// that the driver cannot fold or reorder the chain's ops.
    fn operand(steps: &[Self], position: u8, place: usize) -> String {
        match steps[usize::from(position)].dtype().widened() {
            DType::F32 => format!("opaque_to_driver_f32(v{position}, params.zeros[{place}])"),
            DType::F64 => format!("opaque_to_driver_f64(v{position}, params.zeros[{place}])"),
            _ => format!("v{position}"),
        }
    }

    fn expression(steps: &[Self], at: usize, form: Form) -> String {
        let cast = |value: String, from: DType, to: DType| match to {
            DType::F16 | DType::BF16 if form == Form::Quick && from.widened() == DType::F32 => match to {
                _ if at + 1 == steps.len() => value,
                DType::F16 => format!("nearest_f16({value})"),
                _ => format!("nearest_bf16({value})"),
            },
            _ => format!("{}({value})", Function::cast(from, to).name),
        };
        match steps[at] {
            Self::Load { input, .. } => {
                let name = INPUT_NAMES[usize::from(input)];
                match form {
                    Form::Scalar => format!("load_{name}({})", position(usize::from(input) + 1)),
                    Form::Exact => format!("element_exactly_{name}(operands.{name}, k)"),
                    Form::Quick => format!("element_quickly_{name}(operands.{name}, k)"),
                }
            }
            Self::Constant { slot, dtype } => {
                let words = format!("params.constants[{}].{}", slot / 2, ["xy", "zw"][usize::from(slot % 2)]);
                match dtype {
                    DType::I64 => words,
                    DType::F64 => format!("double_from_words({words})"),
                    DType::Bool => format!("{words}.x != 0u"),
                    _ => format!("bitcast<{}>({words}.x)", Format::Value(dtype).wgsl()),
                }
            }
            Self::Call { function, arguments, dtype } => {
                let arguments: Vec<String> = arguments
                    .iter()
                    .flatten()
                    .enumerate()
                    .map(|(place, &argument)| Self::operand(steps, argument, place))
                    .collect();
                let call = format!("{}({})", function.name, arguments.join(", "));
                // Narrow dtypes round after each op, so that no answer depends on where a chain was cut.
                if dtype == dtype.widened() { call } else { cast(call, dtype, dtype) }
            }
            Self::Cast { argument, dtype } => {
                cast(Self::operand(steps, argument, 0), steps[usize::from(argument)].dtype(), dtype)
            }
            Self::Select { condition, on_true, on_false, .. } => {
                format!("select(v{on_false}, v{on_true}, v{condition})")
            }
        }
    }
}

/// An element's index in a view, from the shader's `Positions`.
fn position(view: usize) -> String {
    format!("at.{}[{}]", ["low", "high"][view / 4], view % 4)
}
