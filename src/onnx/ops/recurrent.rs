//! The recurrent layers `RNN`, `LSTM` and `GRU`. The input's contribution to the gates is one product for all the time steps.
//! Each step then takes one or two products with the hidden state, and some elementwise ops. Half types are computed in
//! F32.

use super::activation::{elu, hard_sigmoid, softsign, thresholded_relu};
use super::arguments::{dimensions, expect_shape};
use super::product::multiply;
use super::{ALL_SAME, OpCall, Operator, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::op::Epilogue;
use crate::{Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("GRU", 3..=6, ALL_SAME, |attributes, _| {
        let linear_before_reset = attributes.flag_or("linear_before_reset", false)?;
        Layer::operator(attributes, Cell::Gru { linear_before_reset })
    }),
    ("LSTM", 3..=8, ALL_SAME, |attributes, _| {
        Layer::operator(attributes, Cell::Lstm { input_forget: attributes.flag_or("input_forget", false)? })
    }),
    ("RNN", 3..=6, ALL_SAME, |attributes, _| Layer::operator(attributes, Cell::Simple)),
];

/// An activation function, which takes the tensor and the parameters alpha and beta.
type ActivationFn = fn(&Tensor, f64, f64) -> Result<Tensor>;

/// The activations that a layer may name, each with the defaults of the parameters that it takes.
const ACTIVATIONS: &[(&str, &[f32], ActivationFn)] = &[
    ("Affine", &[1.0, 0.0], |x, alpha, beta| x.mul(alpha)?.add(beta)),
    ("Elu", &[1.0], |x, alpha, _| elu(x, alpha)),
    ("HardSigmoid", &[0.2, 0.5], hard_sigmoid),
    ("LeakyRelu", &[0.01], |x, alpha, _| x.leaky_relu(alpha)),
    ("Relu", &[], |x, _, _| x.relu()),
    ("ScaledTanh", &[1.0, 1.0], |x, alpha, beta| x.mul(beta)?.tanh()?.mul(alpha)),
    ("Sigmoid", &[], |x, _, _| x.sigmoid()),
    ("Softplus", &[], |x, _, _| x.softplus()),
    ("Softsign", &[], |x, _, _| softsign(x)),
    ("Tanh", &[], |x, _, _| x.tanh()),
    ("ThresholdedRelu", &[1.0], |x, alpha, _| thresholded_relu(x, alpha)),
];

struct Activation {
    function: ActivationFn,
    parameters: [f64; 2],
}

impl Activation {
    /// The activations of every direction, in order. Each one that has an alpha or a beta takes the next from its list.
    fn parse_all(attributes: &Attributes, defaults: &[&str]) -> Result<Vec<Self>> {
        let given = attributes.strings("activations")?;
        let mut names = given.map_or(defaults.to_vec(), |names| names.iter().map(String::as_str).collect());
        // The specification's default for an `RNN` lists two, even for one direction, and exporters write that out.
        if defaults.len() == 1 && names.len() == 2 {
            names.pop();
        }
        ensure!(names.len() == defaults.len(), Format, "`activations` must be {}, not {names:?}", defaults.len());
        let list = |name| attributes.floats(name).map(|values| values.unwrap_or_default().iter());
        let mut lists = [list("activation_alpha")?, list("activation_beta")?];
        let parse = |name: &str| {
            let known = ACTIVATIONS.iter().find(|(known, ..)| known.eq_ignore_ascii_case(name));
            let &(_, defaults, function) =
                known.ok_or_else(|| error!(Unsupported, "the activation {name:?} is unknown"))?;
            let mut parameters = [0.0; 2];
            for ((parameter, default), list) in parameters.iter_mut().zip(defaults).zip(&mut lists) {
                *parameter = f64::from(*list.next().unwrap_or(default));
            }
            Ok(Self { function, parameters })
        };
        names.into_iter().map(parse).collect()
    }

    fn of(&self, x: &Tensor) -> Result<Tensor> {
        (self.function)(x, self.parameters[0], self.parameters[1])
    }
}

#[derive(Clone, Copy)]
enum Cell {
    Gru { linear_before_reset: bool },
    Lstm { input_forget: bool },
    Simple,
}

impl Cell {
    /// The number of gates, the number of state tensors, and the default activations.
    fn layout(self) -> (usize, usize, &'static [&'static str]) {
        match self {
            Self::Gru { .. } => (3, 1, &["Sigmoid", "Tanh"]),
            Self::Lstm { .. } => (4, 2, &["Sigmoid", "Tanh", "Tanh"]),
            Self::Simple => (1, 1, &["Tanh"]),
        }
    }
}

struct Layer {
    cell: Cell,
    /// For each direction, whether it starts at the last step.
    backward: &'static [bool],
    activations: Vec<Activation>,
    hidden: Option<usize>,
    clip: Option<f32>,
    batch_first: bool,
}

/// The weights and the options of one direction of a layer. Half types have been widened to F32.
struct Direction<'a> {
    activations: &'a [Activation],
    /// The recurrent weights `R`, transposed to `[hidden, gates * hidden]`. `bias` is their bias.
    recurrence: Tensor,
    bias: Option<Tensor>,
    peepholes: Option<Tensor>,
    hidden: usize,
    clip: Option<f32>,
}

impl Layer {
    fn operator(attributes: &Attributes, cell: Cell) -> Result<Operator> {
        let directions: [(_, &[bool]); 3] =
            [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
        let backward = attributes.choice("direction", &directions)?;
        let activations = Activation::parse_all(attributes, &cell.layout().2.repeat(backward.len()))?;
        let (hidden, clip) = (attributes.count("hidden_size")?, attributes.float("clip")?);
        ensure!(clip.is_none_or(|clip| clip > 0.0), InvalidArgument, "the attribute `clip` must be above 0");
        let layer =
            Self { cell, backward, activations, hidden, clip, batch_first: attributes.flag_or("layout", false)? };
        Ok(Operator::many(move |call| layer.run(call)).grows())
    }

    /// Swaps the first two axes if the layout has the batch first.
    fn swapped(&self, x: &Tensor) -> Result<Tensor> {
        if self.batch_first { x.transpose(0, 1) } else { Ok(x.clone()) }
    }

    fn run(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let passes =
            (0..self.backward.len()).map(|index| self.run_direction(call, index)).collect::<Result<Vec<_>>>()?;
        let joined = |output: usize| {
            let parts: Vec<&Tensor> = passes.iter().map(|pass| &pass[output]).collect();
            let whole = if let [only] = parts[..] { only.unsqueeze(-3)? } else { Tensor::stack(&parts, -3)? };
            let whole = whole.cast(call.input(0)?.dtype())?;
            if output == 0 && self.batch_first { whole.permute([2, 0, 1, 3]) } else { self.swapped(&whole) }
        };
        (0..=self.cell.layout().1).map(joined).collect()
    }

    /// Runs one direction. Returns the hidden state of every step, followed by the final value of each state tensor.
    fn run_direction(&self, call: &OpCall, index: usize) -> Result<Vec<Tensor>> {
        let (x, directions) = (self.swapped(call.input(0)?)?.widened()?, self.backward.len());
        let [steps, batch, width] = dimensions(&x, "an input of [steps, batch, size]")?;
        let (gates, state_count, activations) = self.cell.layout();
        let hidden = self.hidden.unwrap_or(dimensions::<3>(call.input(2)?, "weights of rank 3")?[2]);
        let own = |name, all: &Tensor, shape: &[usize]| {
            expect_shape(name, all, &[&[directions], shape].concat())?;
            all.narrow(0, index, 1)?.squeeze(0)?.widened()
        };
        let optional = |name, input, len| call.optional(input).map(|all| own(name, all, &[len])).transpose();
        let rows = gates * hidden;
        let biases = optional("B", 3, 2 * rows)?;
        let bias = |side: usize| biases.as_ref().map(|biases| biases.narrow(0, side * rows, rows)).transpose();
        let direction = Direction {
            activations: &self.activations[index * activations.len()..],
            recurrence: own("R", call.input(2)?, &[rows, hidden])?.transpose(0, 1)?,
            bias: bias(1)?,
            peepholes: optional("P", 7, 3 * hidden)?,
            hidden,
            clip: self.clip,
        };
        // The input's contribution to the gates does not depend on the state, so one product computes it for all steps.
        let input_gates = x.linear(&own("W", call.input(1)?, &[rows, width])?, bias(0)?.as_ref())?;
        let initial = |state: usize| match call.optional(5 + state) {
            Some(all) => own("an initial state", &self.swapped(all)?, &[batch, hidden]),
            None => Tensor::zeros([batch, hidden], x.dtype(), call.device),
        };
        let mut states = (0..state_count).map(initial).collect::<Result<Vec<_>>>()?;
        let lengths = call.optional(4).map(|lengths| lengths.reshape([batch, 1])).transpose()?;
        // A sequence that has ended keeps its state, and gives zeros as its outputs.
        let while_running = |step: usize, value: Tensor, otherwise: crate::Operand| match &lengths {
            Some(lengths) => lengths.broadcast_to([batch, hidden])?.gt(step)?.where_cond(value, otherwise),
            None => Ok(value),
        };

        let mut outputs = Vec::new();
        for iteration in 0..if input_gates.is_empty() { 0 } else { steps } {
            call.cancel.check()?;
            let step = if self.backward[index] { steps - 1 - iteration } else { iteration };
            let next = direction.step(self.cell, &input_gates.narrow(0, step, 1)?.squeeze(0)?, &states)?;
            for (state, next) in states.iter_mut().zip(next) {
                *state = while_running(step, next, (&*state).into())?.eval()?;
            }
            outputs.push(while_running(step, states[0].clone(), 0.into())?);
        }
        if self.backward[index] {
            outputs.reverse();
        }
        let all = match outputs.is_empty() {
            true => Tensor::zeros([steps, batch, hidden], x.dtype(), call.device),
            false => Tensor::stack(&outputs, 0),
        };
        [all].into_iter().chain(states.into_iter().map(|state| while_running(0, state, 0.into()))).collect()
    }
}

impl Direction<'_> {
    /// Computes the states after one time step.
    fn step(&self, cell: Cell, input_gates: &Tensor, states: &[Tensor]) -> Result<Vec<Tensor>> {
        match cell {
            Cell::Gru { linear_before_reset } => Ok(vec![self.gru(input_gates, &states[0], linear_before_reset)?]),
            Cell::Lstm { input_forget } => self.lstm(input_gates, &states[0], &states[1], input_forget),
            Cell::Simple => Ok(vec![self.activate(0, self.gate_sums(input_gates, &states[0])?)?]),
        }
    }

    /// The slice of the last axis that belongs to `count` gates, starting with gate number `first`.
    fn gates(&self, all: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        all.narrow(-1, first * self.hidden, count * self.hidden)
    }

    /// The hidden state's contribution to `count` gates, starting with gate number `first`.
    fn hidden_projection(&self, state: &Tensor, first: usize, count: usize) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(|bias| self.gates(bias, first, count)).transpose()?;
        let weights = self.gates(&self.recurrence, first, count)?;
        multiply(state, &weights, Epilogue { bias: bias.as_ref(), ..Epilogue::NONE })
    }

    /// Every gate before its activation.
    fn gate_sums(&self, input_gates: &Tensor, state: &Tensor) -> Result<Tensor> {
        let epilogue = Epilogue { bias: self.bias.as_ref(), residual: Some(input_gates), ..Epilogue::NONE };
        multiply(state, &self.recurrence, epilogue)
    }

    fn activate(&self, which: usize, x: Tensor) -> Result<Tensor> {
        self.activations[which].of(&self.clip.map_or(Ok(x.clone()), |clip| x.clamp(-clip, clip))?)
    }

    /// One step of a GRU. ONNX orders the gates as update, reset and candidate.
    fn gru(&self, input_gates: &Tensor, state: &Tensor, linear_before_reset: bool) -> Result<Tensor> {
        let hidden_gates = self.hidden_projection(state, 0, if linear_before_reset { 3 } else { 2 })?;
        let gate = |gate| self.activate(0, self.gates(input_gates, gate, 1)?.add(self.gates(&hidden_gates, gate, 1)?)?);
        let (update, reset) = (gate(0)?, gate(1)?);
        let hidden_part = match linear_before_reset {
            true => reset.mul(self.gates(&hidden_gates, 2, 1)?)?,
            false => self.hidden_projection(&reset.mul(state)?, 2, 1)?,
        };
        let candidate = self.activate(1, self.gates(input_gates, 2, 1)?.add(hidden_part)?)?;
        (1 - &update)?.mul(candidate)?.add(update.mul(state)?)
    }

    /// One step of an LSTM. ONNX orders the gates as input, output, forget and candidate.
    fn lstm(
        &self,
        input_gates: &Tensor,
        state: &Tensor,
        cell_state: &Tensor,
        input_forget: bool,
    ) -> Result<Vec<Tensor>> {
        let sums = self.gate_sums(input_gates, state)?;
        let gate = |gate, cell_state: &Tensor| {
            let sum = self.gates(&sums, gate, 1)?;
            let peeped = |peepholes| sum.add(cell_state.mul(self.gates(peepholes, gate, 1)?)?);
            self.activate(0, self.peepholes.as_ref().map_or(Ok(sum.clone()), peeped)?)
        };
        let input = gate(0, cell_state)?;
        let forget = if input_forget { (1 - &input)? } else { gate(2, cell_state)? };
        let candidate = self.activate(1, self.gates(&sums, 3, 1)?)?;
        let cell_state = forget.mul(cell_state)?.add(input.mul(candidate)?)?.eval()?;
        Ok(vec![gate(1, &cell_state)?.mul(self.activations[2].of(&cell_state)?)?, cell_state])
    }
}
