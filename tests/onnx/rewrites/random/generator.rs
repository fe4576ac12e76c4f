//! Builds a random graph from `patterns`. It supplies each pattern's operands, and disturbs the pattern with no-ops,
//! extra readers and `If` nodes, which the rewrites must handle.

use std::cell::{Cell, RefCell};

use test_support::graphs::Graph;
use test_support::random::Random;
use wgtensor::DType::{Bool, F32};
use wgtensor::ndarray::{Axis, Slice, concatenate};

use super::patterns::PATTERNS;
use crate::rewrites::activations::either_way;
use crate::rewrites::net::{Array, Net, Value};
use crate::rewrites::no_ops::{self, NO_OPS};

/// A result becomes another pattern's operand only if its magnitude is within this, as that of the inputs is. That
/// keeps rounding errors from growing.
const REUSE_BOUND: f64 = 2.0;

pub struct Generator<'a> {
    pub net: &'a Net,
    /// The shape of most operands and results.
    pub shape: Vec<usize>,
    random: RefCell<Random>,
    /// The percentages of the values inside a pattern that get a no-op, and that get an extra reader.
    disturbances: [usize; 2],
    /// The results so far that have that shape and are within [`REUSE_BOUND`].
    results: RefCell<Vec<Value<'a>>>,
    /// The few constants that every constant subgraph starts from, so that its nodes often repeat earlier ones.
    seeds: [Value<'a>; 2],
    /// A branch cannot add inputs or outputs to the model.
    is_in_branch: Cell<bool>,
}

/// Fills an empty graph with random patterns, and returns their names.
pub fn fill(net: &Net, mut random: Random) -> Vec<&'static str> {
    let batch = (0..random.below(3)).map(|_| 1 + random.below(3)).collect::<Vec<_>>();
    let shape = [batch, vec![random.pick(&[1, 2, 3, 9]), random.pick(&[2, 3, 4])]].concat();
    let generator = Generator {
        net,
        disturbances: [random.pick(&[0, 10, 40]), random.pick(&[0, 0, 4, 15])],
        results: RefCell::default(),
        seeds: [0; 2].map(|_| net.weight(&shape[shape.len() - 1..])),
        is_in_branch: Cell::new(false),
        random: RefCell::new(random),
        shape,
    };
    let add_pattern = |_| {
        let (name, pattern) = generator.pick(&PATTERNS);
        let result = pattern(&generator);
        let elements = result.array();
        let is_reusable = elements.shape() == generator.shape && elements.iter().all(|x| x.abs() <= REUSE_BOUND);
        if is_reusable && result.dtype() == net.dtype {
            generator.results.borrow_mut().push(result);
        }
        result.op("Identity").output();
        name
    };
    (0..1 + generator.below(4)).map(add_pattern).collect()
}

impl<'a> Generator<'a> {
    pub fn below(&self, count: usize) -> usize {
        self.random.borrow_mut().below(count)
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        self.random.borrow_mut().pick(choices)
    }

    /// The size of the last axis.
    pub fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Multiples of 1/64 within ±2, which F16 holds too.
    pub fn noise(&self, shape: &[usize]) -> Array {
        Array::from_shape_simple_fn(shape, || self.below(256) as f64 / 64.0 - REUSE_BOUND)
    }

    /// A value with these elements: usually an input of the model, and sometimes a constant.
    pub fn given(&self, elements: Array, dtype: wgtensor::DType) -> Value<'a> {
        if self.is_in_branch.get() || self.one_in(6) {
            self.net.constant(elements, dtype)
        } else {
            self.net.input_of(elements, dtype)
        }
    }

    /// An earlier result, or a new value. One element of a new value may be NaN, infinite or, in F32, as large as
    /// `huge`.
    pub fn operand(&self, shape: &[usize], huge: f64) -> Value<'a> {
        if shape == self.shape && !self.results.borrow().is_empty() && self.one_in(2) {
            return self.pick(&self.results.borrow());
        }
        let mut elements = self.noise(shape);
        if self.one_in(4) {
            let sizes = [f64::NAN, f64::INFINITY, huge, 1e31];
            let size = self.pick(&sizes[..if self.net.dtype == F32 { 4 } else { 2 }]);
            let position = self.below(elements.len());
            elements.as_slice_mut().unwrap()[position] = self.pick(&[size, -size]);
        }
        self.disturb(self.given(elements, self.net.dtype))
    }

    /// A constant, a weight that the run replaces, or a subgraph of constants.
    pub fn weight(&self, shape: &[usize]) -> Value<'a> {
        if shape == [self.width()] && self.one_in(2) {
            (0..1 + self.below(2)).fold(self.pick(&self.seeds), |x, _| self.rearranged(x))
        } else if self.net.dtype == F32 && !self.is_in_branch.get() && self.one_in(8) {
            self.net.replaced_weight(self.noise(shape))
        } else {
            self.disturb(self.net.constant(self.noise(shape), self.net.dtype))
        }
    }

    /// A value with the shape and the range of `x`, mostly computed by the operators whose repeats the rewrites remove.
    pub fn rearranged(&self, x: Value<'a>) -> Value<'a> {
        let (net, elements, width) = (self.net, x.array(), self.width());
        let last = Axis(elements.ndim() - 1);
        let result = match self.below(5) {
            0 => {
                let raised = elements.clone().insert_axis(Axis(0));
                let raised = self.disturb(x.node("Unsqueeze", &[net.integers(&[0])], raised, |node| node));
                raised.node("Squeeze", &[net.integers(&[0])], elements, |node| node)
            }
            1 => {
                let order: Vec<usize> = (0..width).rev().collect();
                let indices = net.integers(&order.iter().map(|&index| index as i64).collect::<Vec<_>>());
                x.node("Gather", &[indices], elements.select(last, &order), |node| node.int("axis", -1))
            }
            2 => {
                let [head, tail] = [0..1, 1..width].map(|range| {
                    let bounds = [range.start as i64, range.end as i64, -1].map(|number| net.integers(&[number]));
                    let part = elements.slice_axis(last, Slice::from(range)).to_owned();
                    self.disturb(x.node("Slice", &bounds, part, |node| node))
                });
                let rotated = concatenate(last, &[tail.array().view(), head.array().view()]).unwrap();
                tail.node("Concat", &[head], rotated, |node| node.int("axis", -1))
            }
            3 => {
                let is_odd = Array::from_shape_fn(&[width][..], |at| (at[0] % 2) as f64);
                net.constant(is_odd, Bool).select(x, x.number(self.pick(&[0.0, 1.0])))
            }
            _ => x * 0.5,
        };
        self.disturb(result)
    }

    /// Returns a value equal to `x`. It may have passed through no-ops, and `x` may have gained a reader outside the
    /// pattern.
    pub fn disturb(&self, mut x: Value<'a>) -> Value<'a> {
        let [passed_on, readers] = self.disturbances;
        if self.below(100) < readers && !self.is_in_branch.get() {
            let reader = match self.below(4) {
                0 => x.op("Identity"),
                1 => 0.0 - x,
                2 => either_way(self.net, Graph::default().output(&x.name(), x.dtype()), x),
                _ => no_ops::shape(self.net, x),
            };
            reader.output();
        }
        while self.below(100) < passed_on {
            x = self.pick(&NO_OPS)(self.net, x);
        }
        x
    }

    /// The value that `build` makes, sometimes inside an `If`.
    pub fn perhaps_in_branch(&self, build: impl FnOnce() -> Value<'a>) -> Value<'a> {
        if !self.one_in(5) {
            return build();
        }
        let outer = self.net.graph();
        self.net.edit(|_| Graph::default());
        self.is_in_branch.set(true);
        let result = build();
        self.is_in_branch.set(false);
        let branch = self.net.graph().output(&result.name(), result.dtype());
        self.net.edit(|_| outer);
        either_way(self.net, branch, result)
    }
}
