//! The helpers with which a rule matches a pattern. A match goes backwards from the pattern's last node, and records
//! each node that it takes as part of the pattern.

use rustc_hash::FxHashMap;

use super::use_counts::UseCounts;
use crate::onnx::graph::{Graph, Node, ValueId};
use crate::onnx::ops::fused::Assumptions;
use crate::onnx::ops::registry::DEFAULT_DOMAIN;
use crate::{DType, Tensor};

/// A match in progress within one block. A step that returns `None` may leave nodes recorded, so a rule that has
/// alternatives tries each through [`Self::attempt`].
pub(super) struct Match<'a> {
    graph: &'a Graph,
    uses: &'a UseCounts,
    /// The block's nodes that have one output, keyed by that output, each with its position in the block.
    producers: &'a Producers,
    /// The output of the pattern's last node.
    root: ValueId,
    /// The outputs of the nodes taken so far.
    taken: Vec<ValueId>,
    /// The constants that were read as numbers.
    numbers: Vec<&'a Tensor>,
    /// The replaceable weights whose elements were read.
    defaults: Vec<ValueId>,
}

pub(super) type Producers = FxHashMap<ValueId, (usize, Node)>;

impl<'a> Match<'a> {
    pub fn new(graph: &'a Graph, uses: &'a UseCounts, producers: &'a Producers, root: ValueId) -> Self {
        Self { graph, uses, producers, root, taken: Vec::new(), numbers: Vec::new(), defaults: Vec::new() }
    }

    /// The opset version at which the model uses this operator of the default domain.
    pub fn opset(&self, name: &str) -> Option<u32> {
        self.graph.registry.find(DEFAULT_DOMAIN, name).map(|(_, opset)| opset)
    }

    /// The outputs of the nodes taken, in the block's order.
    pub fn taken(&self) -> Vec<ValueId> {
        let mut taken = self.taken.clone();
        taken.sort_by_key(|id| self.producers[id].0);
        taken
    }

    /// Runs `step`, and forgets the nodes and constants that it took if it fails.
    pub fn attempt<T>(&mut self, step: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let (taken, numbers, defaults) = (self.taken.len(), self.numbers.len(), self.defaults.len());
        let found = step(self);
        if found.is_none() {
            self.taken.truncate(taken);
            self.numbers.truncate(numbers);
            self.defaults.truncate(defaults);
        }
        found
    }

    /// Like [`Self::attempt`], for an optional part of a pattern. The part is not taken if other nodes use `value` too.
    pub fn optional<T>(&mut self, value: ValueId, step: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.attempt(|this| step(this).filter(|_| this.is_private(value)))
    }

    /// Whether only the nodes taken use `value`, and no other node, subgraph or graph output does.
    fn is_private(&self, value: ValueId) -> bool {
        let inputs = self.taken.iter().flat_map(|id| &self.producers[id].1.inputs);
        inputs.filter(|&&input| input == Some(value)).count() == self.uses.count(value)
    }

    /// Whether nothing outside the pattern uses its intermediate values, so that all of its nodes can be removed.
    pub fn is_sealed(&self) -> bool {
        self.taken.iter().all(|&id| id == self.root || self.is_private(id))
    }

    /// Takes the node that computes `value`, if its operator has this qualified name.
    pub fn node(&mut self, value: ValueId, op_type: &str) -> Option<&'a Node> {
        let (_, node) = self.producers.get(&value).filter(|(_, node)| node.op_type == op_type)?;
        if !self.taken.contains(&value) {
            self.taken.push(value);
        }
        Some(node)
    }

    /// Whether a node of this operator computes `value`. The node is not taken.
    pub fn is_computed_by(&self, value: ValueId, op_type: &str) -> bool {
        self.producers.get(&value).is_some_and(|(_, node)| node.op_type == op_type)
    }

    /// Like [`Self::node`], but returns the node's inputs, of which there must be `N`.
    pub fn inputs<const N: usize>(&mut self, value: ValueId, op_type: &str) -> Option<[ValueId; N]> {
        self.attempt(|this| inputs_of(this.node(value, op_type)?))
    }

    /// Tries `step` on the operands of a commutative operator, in both orders.
    pub fn commuted<T>(
        &mut self,
        value: ValueId,
        op_type: &str,
        step: impl Fn(&mut Self, ValueId, ValueId) -> Option<T>,
    ) -> Option<T> {
        self.attempt(|this| {
            let [a, b] = this.inputs(value, op_type)?;
            this.attempt(|this| step(this, a, b)).or_else(|| step(this, b, a))
        })
    }

    /// The dtype of a value, if that is F16 or BF16.
    pub fn half_dtype(&self, value: ValueId) -> Option<DType> {
        self.graph.values[value].inferred_dtype.filter(|dtype| matches!(dtype, DType::F16 | DType::BF16))
    }

    /// A constant, or the default of an input. A run may replace a default, so a rule may use only the shape, and only
    /// as a hint.
    pub fn weight(&self, value: ValueId) -> Option<&'a Tensor> {
        self.graph.values[value].weight()
    }

    /// A weight of at most `most` elements, which the rule may read. If a run replaces it, the fused node declines.
    pub fn constant(&mut self, value: ValueId, most: usize) -> Option<&'a Tensor> {
        let tensor = self.weight(value).filter(|tensor| tensor.len() <= most)?;
        if self.graph.values[value].constant.is_none() {
            self.defaults.push(value);
        }
        Some(tensor)
    }

    /// The element of a weight that has exactly one.
    pub fn number(&mut self, value: ValueId) -> Option<f64> {
        let tensor = self.constant(value, 1).filter(|tensor| tensor.len() == 1)?;
        self.numbers.push(tensor);
        Some(tensor.to_scalars().ok()?.next()?.to_f64())
    }

    /// Matches a one-element weight that equals `expected` exactly.
    pub fn exactly(&mut self, value: ValueId, expected: f64) -> Option<()> {
        (self.number(value)? == expected).then_some(())
    }

    /// Whether `found` equals `expected`, allowing for the rounding of two of the constants read so far. Exporters
    /// write F32 constants with as few as 6 digits.
    pub fn is_close(&self, found: f64, expected: f64) -> bool {
        let precision = |tensor: &&Tensor| match tensor.dtype() {
            DType::F16 => 1e-3,
            DType::BF16 => 8e-3,
            DType::F32 => 1e-6,
            _ => 1e-15,
        };
        (found - expected).abs() <= expected.abs() * self.numbers.iter().map(precision).fold(0.0, f64::max)
    }

    pub fn assumptions(&self) -> Assumptions {
        let numbers_rank = self.numbers.iter().map(|tensor| tensor.rank()).max().unwrap_or(0);
        Assumptions { numbers_rank, defaults: self.defaults.clone() }
    }

    /// Matches `x * number` or `x / number`, and returns `x` and the factor.
    pub fn scaled(&mut self, value: ValueId) -> Option<(ValueId, f64)> {
        self.commuted(value, "Mul", |this, x, factor| Some((x, this.number(factor)?))).or_else(|| {
            self.attempt(|this| {
                let [x, divisor] = this.inputs(value, "Div")?;
                Some((x, this.number(divisor)?.recip()))
            })
        })
    }

    /// Matches a `Cast` to a float dtype, and returns its operand and that dtype.
    pub fn float_cast(&mut self, value: ValueId) -> Option<(ValueId, DType)> {
        self.attempt(|this| {
            let node = this.node(value, "Cast")?;
            let [x] = inputs_of(node)?;
            Some((x, node.attributes.dtype("to").ok()?.filter(|dtype| dtype.is_float())?))
        })
    }
}

/// The inputs of a node that has exactly `N`.
pub(super) fn inputs_of<const N: usize>(node: &Node) -> Option<[ValueId; N]> {
    node.inputs.iter().copied().collect::<Option<Vec<_>>>()?.try_into().ok()
}
