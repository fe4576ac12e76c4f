//! The shapes and the cost of a workload, and its smaller forms.

use crate::op::Limits;
use crate::op::tuning::ShapeClass;
use crate::op::tuning::workloads::Task::{self, *};

/// The side of a convolution's result.
fn side_after(side: usize, kernel: usize, stride: usize) -> usize {
    (side + kernel / 2 * 2 - kernel) / stride + 1
}

impl Task {
    pub(super) fn input_shapes(self) -> Vec<Vec<usize>> {
        match self {
            Matmul([batch, m, k, n]) => vec![vec![batch, m, k], vec![batch, k, n]],
            BroadcastMatmul([left, right, m, k, n]) => vec![vec![left, 1, m, k], vec![1, right, k, n]],
            Linear([m, k, n]) | GeluLinear([m, k, n]) | MixedLinear([m, k, n]) | SubnormalLinear([m, k, n]) => {
                vec![vec![m, k], vec![n, k]]
            }
            Conv([n, c, side, filters, k, _]) => vec![vec![n, c, side, side], vec![filters, c, k, k]],
            Attention([batch, heads, key_heads, queries, keys, size])
            | Causal([batch, heads, key_heads, queries, keys, size]) => {
                let cache = vec![batch, key_heads, keys, size];
                vec![vec![batch, heads, queries, size], cache.clone(), cache]
            }
            Softmax(shape) | RowSums(shape) | ColumnSums(shape) => vec![shape.into()],
            LayerNorm(shape) | Chain(shape) => vec![shape.into(), vec![shape[1]]],
        }
    }

    /// The number of matrices and the rows, inner size and columns of each, for a task that is one matrix product.
    fn product(self) -> Option<(usize, [usize; 3])> {
        match self {
            Matmul([batch, m, k, n]) => Some((batch, [m, k, n])),
            BroadcastMatmul([left, right, m, k, n]) => Some((left * right, [m, k, n])),
            Linear(sizes) | GeluLinear(sizes) | MixedLinear(sizes) | SubnormalLinear(sizes) => Some((1, sizes)),
            Conv([n, c, side, filters, k, stride]) => {
                Some((1, [filters, c * k * k, n * side_after(side, k, stride).pow(2)]))
            }
            _ => None,
        }
    }

    /// The number of elements in its largest input or result.
    pub(super) fn largest_tensor(self) -> usize {
        let result = self.product().map(|(matrices, [m, _, n])| matrices * m * n);
        self.input_shapes().iter().map(|shape| shape.iter().product()).chain(result).max().unwrap_or(0)
    }

    /// Its estimated cost, in multiply-adds.
    pub(super) fn work(self) -> f64 {
        let multiply_adds = match (self, self.product()) {
            (_, Some((matrices, [m, k, n]))) => [matrices, m, k, n, 1],
            (Attention([batch, heads, _, queries, keys, size]) | Causal([batch, heads, _, queries, keys, size]), _) => {
                [batch, heads, queries, keys, 2 * size]
            }
            _ => [0; 5],
        };
        let traffic = 2.0 * Limits::ELEMENT_WORK as f64 * self.largest_tensor() as f64;
        multiply_adds.iter().map(|&size| size as f64).product::<f64>() + traffic
    }

    /// The same kind of work at about half of the cost, if there is such a form. A product keeps its class of shape.
    pub(super) fn halved(self) -> Option<Self> {
        /// Each way to halve one size that leaves it at or above its floor, starting with the size furthest above.
        fn forms<const N: usize>(task: fn([usize; N]) -> Task, sizes: [usize; N], floors: [usize; N]) -> Vec<Task> {
            let mut axes = Vec::from_iter((0..N).filter(|&axis| sizes[axis] / 2 >= floors[axis]));
            axes.sort_by_key(|&axis| std::cmp::Reverse(sizes[axis] / floors[axis]));
            let halve = |axis| std::array::from_fn(|other| if other == axis { sizes[other] / 2 } else { sizes[other] });
            axes.into_iter().map(|axis| task(halve(axis))).collect()
        }
        const FIXED: usize = usize::MAX;
        let attention = |task, sizes: [usize; 6]| {
            let [batch, heads, key_heads, queries, keys, size] = sizes;
            let mut forms = forms(task, sizes, [1, FIXED, FIXED, 128, queries.max(256), FIXED]);
            if key_heads % 2 == 0 {
                forms.insert(0, task([batch, heads / 2, key_heads / 2, queries, keys, size]));
            }
            forms
        };
        let rows = |task, sizes: [usize; 2]| forms(task, sizes, [16, 4096]);
        // A product with few rows shares its inner axis among a team, so that axis has to stay long.
        let inner = if self.product().is_some_and(|(_, [rows, ..])| rows <= 32) { 512 } else { 32 };
        let forms = match self {
            Matmul(sizes) => forms(Matmul, sizes, [1, 64, inner, 64]),
            BroadcastMatmul(sizes) => forms(BroadcastMatmul, sizes, [FIXED, 2, 64, inner, 64]),
            Linear(sizes) => forms(Linear, sizes, [64, inner, 64]),
            GeluLinear(sizes) => forms(GeluLinear, sizes, [64, inner, 64]),
            MixedLinear(sizes) => forms(MixedLinear, sizes, [64, inner, 64]),
            SubnormalLinear(sizes) => forms(SubnormalLinear, sizes, [64, inner, 64]),
            Conv(sizes) => forms(Conv, sizes, [1, 16, 14, 64, FIXED, FIXED]),
            Attention(sizes) => attention(Attention, sizes),
            Causal(sizes) => attention(Causal, sizes),
            Softmax(sizes) => rows(Softmax, sizes),
            LayerNorm(sizes) => rows(LayerNorm, sizes),
            RowSums(sizes) => rows(RowSums, sizes),
            Chain(sizes) => rows(Chain, sizes),
            ColumnSums(sizes) => forms(ColumnSums, sizes, [64; 2]),
        };
        let class = |task: Self| task.product().map(|(matrices, sizes)| ShapeClass::of(matrices, sizes));
        forms.into_iter().find(|&form| class(form) == class(self))
    }

    /// A form that is small enough for any CPU. Given the last elements of this task's inputs along each axis, it
    /// computes the last elements of this task's result.
    pub(super) fn corner(self) -> Self {
        let few = |size: usize| size.min(4);
        let linear = |[m, k, n]: [usize; 3]| [few(m), k, few(n)];
        let attention = |[_, _, _, queries, keys, size]: [usize; 6]| [1, 1, 1, few(queries), keys, size];
        match self {
            Matmul([_, m, k, n]) => Matmul([1, few(m), k, few(n)]),
            BroadcastMatmul([.., m, k, n]) => BroadcastMatmul([1, 1, few(m), k, few(n)]),
            Linear(sizes) => Linear(linear(sizes)),
            GeluLinear(sizes) => GeluLinear(linear(sizes)),
            MixedLinear(sizes) => MixedLinear(linear(sizes)),
            SubnormalLinear(sizes) => SubnormalLinear(linear(sizes)),
            Conv([_, c, side, _, k, stride]) => Conv([1, c, side, 1, k, stride]),
            Attention(sizes) => Attention(attention(sizes)),
            Causal(sizes) => Causal(attention(sizes)),
            Softmax([rows, len]) => Softmax([few(rows), len]),
            LayerNorm([rows, len]) => LayerNorm([few(rows), len]),
            RowSums([rows, len]) => RowSums([few(rows), len]),
            Chain([rows, len]) => Chain([few(rows), len]),
            ColumnSums([rows, len]) => ColumnSums([rows, few(len)]),
        }
    }
}
