//! The layers of a linear-attention decoder, each of which carries a state of a fixed size from one call to the next.

use super::arguments::{dimensions, expect_shape};
use super::{ALL_SAME, OpCall, Operator, SAME, Schema};
use crate::error::{ensure, error};
use crate::onnx::attributes::Attributes;
use crate::{Conv, Result, Tensor};

pub(super) const OPERATORS: &[Schema] = &[
    ("CausalConvWithState", 2..=4, ALL_SAME, causal_conv),
    ("LinearAttention", 3..=6, SAME, |attributes, _| {
        let layer = LinearAttention::parse(attributes)?;
        Ok(Operator::many(move |call| layer.run(call)).grows())
    }),
];

/// The node's fourth input, which must have this shape, or else zeros.
fn past_state(call: &OpCall, shape: &[usize]) -> Result<Tensor> {
    match call.optional(3) {
        Some(state) => expect_shape("past_state", state, shape).map(|()| state.clone()),
        None => Tensor::zeros(shape, call.input(0)?.dtype(), call.device),
    }
}

/// A depthwise convolution over the input, which the last positions of the previous call precede.
fn causal_conv(attributes: &Attributes, _: u32) -> Result<Operator> {
    let has_silu = attributes.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    Ok(Operator::many(move |call| {
        let (x, weight) = (call.input(0)?, call.input(1)?);
        let [batch, channels, length] = dimensions(x, "an input of [batch, channels, length]")?;
        let [.., taps] = dimensions::<3>(weight, "a weight of [channels, 1, kernel]")?;
        expect_shape("weight", weight, &[channels, 1, taps.max(1)])?;
        let whole = Tensor::concat(&[&past_state(call, &[batch, channels, taps - 1])?, x], 2)?;
        let y = match x.is_empty() {
            true => x.clone(),
            false => whole.conv1d(weight, call.optional(2), Conv::default().groups(channels))?,
        };
        // The copy keeps the state from holding the whole sequence's memory.
        Ok(vec![if has_silu { y.silu()? } else { y }, whole.narrow(2, length, taps - 1)?.contiguous()?])
    }))
}

/// The recurrence `S = exp(decay) S`, `S += k ⊗ beta (v - Sᵀk)`, `output = scale qᵀS`, one token at a time, in F32.
struct LinearAttention {
    query_heads: usize,
    heads: usize,
    /// A scale of 0 stands for one over the root of the keys' size.
    scale: f32,
    /// Whether the state decays.
    is_gated: bool,
    /// Whether the update is `beta (v - Sᵀk)`, and not just `v`.
    is_delta: bool,
}

impl LinearAttention {
    fn parse(attributes: &Attributes) -> Result<Self> {
        let (query_heads, heads) = (
            attributes.required("q_num_heads", Attributes::count)?,
            attributes.required("kv_num_heads", Attributes::count)?,
        );
        ensure!(query_heads.is_multiple_of(heads), Format, "{query_heads} query heads cannot share {heads} key heads");
        // It only tunes a parallel algorithm, and changes no result.
        attributes.int("chunk_size")?;
        let rules = [
            ("gated_delta", (true, true)),
            ("linear", (false, false)),
            ("gated", (true, false)),
            ("delta", (false, true)),
        ];
        let (is_gated, is_delta) = attributes.choice("update_rule", &rules)?;
        Ok(Self { query_heads, heads, scale: attributes.float_or("scale", 0.0)?, is_gated, is_delta })
    }

    fn run(&self, call: &OpCall) -> Result<Vec<Tensor>> {
        let (query, heads) = (call.input(0)?, self.heads);
        let [batch, steps, width] = dimensions(query, "a query of [batch, tokens, heads * size]")?;
        let [.., value_width] = dimensions::<3>(call.input(2)?, "a value of [batch, tokens, heads * size]")?;
        let (group, size, value_size) = (self.query_heads / heads, width / self.query_heads, value_width / heads);
        // Each token's operands are matrices that broadcast against the state, which is `[batch, heads, size, value size]`.
        let unpack = |name: &str, index: usize, layouts: &[[usize; 3]]| {
            let x = call.input(index)?;
            let fits = |layout: &&[usize; 3]| x.shape() == [batch, steps, layout.iter().product()];
            let misfit = || error!(Shape, "`{name}` of {:?} does not fit the query of {:?}", x.shape(), query.shape());
            x.reshape([&[batch, steps], &layouts.iter().find(fits).ok_or_else(misfit)?[..]].concat())?.widened()
        };
        let gate = |name: &str, index: usize, is_used: bool, layouts: &[[usize; 3]]| {
            let verb = if is_used { "needs" } else { "does not take" };
            ensure!(call.optional(index).is_some() == is_used, Format, "its update rule {verb} the input `{name}`");
            is_used.then(|| unpack(name, index, layouts)).transpose()
        };
        let queries = unpack("query", 0, &[[heads, group, size]])?;
        let (keys, values) = (unpack("key", 1, &[[heads, size, 1]])?, unpack("value", 2, &[[heads, 1, value_size]])?);
        let decays =
            gate("decay", 4, self.is_gated, &[[heads, 1, 1], [heads, size, 1]])?.map(|it| it.exp()).transpose()?;
        let rates = gate("beta", 5, self.is_delta, &[[heads, 1, 1], [1, 1, 1]])?;

        let past = past_state(call, &[batch, heads, size, value_size])?;
        let mut state = past.widened()?;
        let mut outputs = vec![Tensor::zeros([batch, 0, heads, group, value_size], queries.dtype(), call.device)?];
        for step in 0..steps {
            call.cancel.check()?;
            let token = |all: &Tensor| all.narrow(1, step, 1)?.squeeze(1);
            let (key, mut update) = (token(&keys)?, token(&values)?);
            if let Some(decays) = &decays {
                state = state.mul(token(decays)?)?;
            }
            if let Some(rates) = &rates {
                update = update.sub(key.transpose(2, 3)?.matmul(&state)?)?.mul(token(rates)?)?;
            }
            state = state.add(key.mul(update)?)?.eval()?;
            outputs.push(token(&queries)?.matmul(&state)?.unsqueeze(1)?);
        }
        let scale = if self.scale == 0.0 { (size as f64).sqrt().recip() } else { self.scale.into() };
        let output = Tensor::concat(&outputs, 1)?.reshape([batch, steps, self.query_heads * value_size])?;
        Ok(vec![output.mul(scale)?.cast(query.dtype())?, state.cast(past.dtype())?])
    }
}
