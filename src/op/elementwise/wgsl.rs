//! Writes a chain's steps as a WGSL function, with one `let` for each step.

use super::{Chain, Step};
use crate::DType;
use crate::op::Function;
use crate::op::shader::Format;

pub(super) const INPUT_NAMES: [&str; Chain::MAX_INPUTS] = ["in0", "in1", "in2", "in3", "in4", "in5", "in6"];

impl Step {
    /// The `evaluate` function that `shaders/elementwise.wgsl` expects.
    pub fn to_wgsl(steps: &[Self]) -> String {
        let line = |(position, step): (usize, &Self)| format!("    let v{position} = {};\n", step.expression(steps));
        let body: String = steps.iter().enumerate().map(line).collect();
        format!("fn evaluate(at: Positions) -> T {{\n{body}    return v{};\n}}", steps.len() - 1)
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

    fn expression(&self, steps: &[Self]) -> String {
        match *self {
            Self::Load { input, .. } => {
                let view = usize::from(input) + 1;
                format!("load_{}(at.{}[{}])", INPUT_NAMES[view - 1], ["low", "high"][view / 4], view % 4)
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
                if dtype == dtype.widened() { call } else { format!("{}({call})", Function::cast(dtype, dtype).name) }
            }
            Self::Cast { argument, dtype } => {
                format!(
                    "{}({})",
                    Function::cast(steps[usize::from(argument)].dtype(), dtype).name,
                    Self::operand(steps, argument, 0)
                )
            }
            Self::Select { condition, on_true, on_false, .. } => {
                format!("select(v{on_false}, v{on_true}, v{condition})")
            }
        }
    }
}
