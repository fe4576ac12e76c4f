//! Chooses which two operands of an einsum to contract next, greedily, as opt_einsum's default for long equations does.

use std::collections::BTreeMap;

use super::equation::Label;
use crate::layout::MAX_RANK;

/// Only the pairs among this many operands are compared, which keeps an equation of thousands from taking cubic time.
const MAX_CANDIDATES: usize = 32;

/// For each label, its size and the number of its holders: the remaining operands that have it, and the output if it
/// does.
pub(super) struct Usage(BTreeMap<Label, (usize, usize)>);

impl Usage {
    /// Counts the labels of the operands and the output. No term may have a label twice.
    pub fn new<'a>(terms: impl Iterator<Item = &'a [Label]>, size_of: impl Fn(Label) -> usize) -> Self {
        let mut usage = BTreeMap::new();
        for &label in terms.flatten() {
            usage.entry(label).or_insert_with(|| (size_of(label), 0)).1 += 1;
        }
        Self(usage)
    }

    /// Whether the output or an operand has the label, besides `holders` operands that are known to have it.
    pub fn is_needed(&self, label: &Label, holders: usize) -> bool {
        self.0.get(label).is_some_and(|&(_, count)| count > holders)
    }

    /// Notes that two operands have become one. The labels that they shared have one holder fewer, or are summed away.
    pub fn merge(&mut self, left: &[Label], right: &[Label]) {
        for label in left.iter().filter(|label| right.contains(label)) {
            self.0.entry(*label).and_modify(|(_, count)| *count -= 1);
        }
    }

    /// The positions of the pair to contract, in order, or `None` if there is only one operand.
    pub fn best_pair<'a>(&self, operands: impl Iterator<Item = &'a [Label]>) -> Option<(usize, usize)> {
        let operands: Vec<&[Label]> = operands.take(MAX_CANDIDATES).collect();
        let pairs = (0..operands.len()).flat_map(|right| (0..right).map(move |left| (left, right)));
        pairs.min_by_key(|&(left, right)| self.cost(operands[left], operands[right]))
    }

    /// The cost of contracting a pair, to be compared in order: whether the result has too many axes, whether it is an
    /// outer product, the growth in elements, and the multiply-adds.
    fn cost(&self, left: &[Label], right: &[Label]) -> (bool, bool, i128, i128) {
        let is_shared = |label: &Label| left.contains(label) && right.contains(label);
        let all = || left.iter().chain(right.iter().filter(|label| !left.contains(label)));
        let kept = || all().filter(|label| !is_shared(label) || self.is_needed(label, 2));
        let growth = self.elements(kept()) - self.elements(left.iter()) - self.elements(right.iter());
        (kept().count() > MAX_RANK, !left.iter().any(is_shared), growth, self.elements(all()))
    }

    /// Each operand has under 2³¹ elements, so the labels of two have under 2⁶².
    fn elements<'a>(&self, labels: impl Iterator<Item = &'a Label>) -> i128 {
        labels.filter_map(|label| self.0.get(label)).map(|&(size, _)| size as i128).product()
    }
}
