//! Builds an ONNX graph from ordinary Rust arithmetic, and computes each of its values in f64 as the reference.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};

use test_support::graphs::{Graph, Node, code, node};
use wgtensor::half::f16;
use wgtensor::ndarray::{ArrayD, Axis, Dimension, IxDyn, Zip, arr0};
use wgtensor::{DType, Device, Tensor};

pub type Array = ArrayD<f64>;

/// A graph whose floats are F32, or F16 until they are cast.
pub struct Net {
    pub dtype: DType,
    pub opset: i64,
    graph: RefCell<Graph>,
    values: RefCell<Vec<(Array, DType)>>,
    inputs: RefCell<Vec<usize>>,
    outputs: RefCell<Vec<usize>>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    net: &'a Net,
    id: usize,
}

impl Net {
    pub fn new(dtype: DType, opset: i64) -> Self {
        let (graph, values, inputs, outputs) = Default::default();
        Self { dtype, opset, graph, values, inputs, outputs }
    }

    pub fn edit(&self, change: impl FnOnce(Graph) -> Graph) {
        self.graph.replace(change(self.graph.take()));
    }

    pub fn graph(&self) -> Graph {
        self.graph.borrow().clone()
    }

    /// The name and the elements of each input.
    pub fn inputs(&self, device: &Device) -> wgtensor::Result<Vec<(String, Tensor)>> {
        let tensor = |value: Value| Tensor::from_ndarray(&value.array(), &Device::cpu())?.cast(value.dtype());
        let values = self.inputs.borrow().clone().into_iter().map(|id| Value { net: self, id });
        values.map(|value| Ok((value.name(), tensor(value)?.to_device(device)?))).collect()
    }

    pub fn outputs(&self) -> Vec<Value<'_>> {
        self.outputs.borrow().iter().map(|&id| Value { net: self, id }).collect()
    }

    /// Registers a value and its reference elements. The caller adds whatever defines it to the graph.
    pub fn value(&self, array: Array, dtype: DType) -> Value<'_> {
        self.values.borrow_mut().push((array, dtype));
        Value { net: self, id: self.values.borrow().len() - 1 }
    }

    /// Pseudo-random multiples of 1/64 within ±2, which F16 holds exactly.
    pub fn noise(&self, shape: &[usize]) -> Array {
        let mut state = self.values.borrow().len() as u32 + 1;
        Array::from_shape_simple_fn(shape, || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            f64::from(state >> 24) / 64.0 - 2.0
        })
    }

    pub fn input(&self, shape: &[usize]) -> Value<'_> {
        self.input_of(self.noise(shape), self.dtype)
    }

    /// An input with these elements, whose shape the model does not declare.
    pub fn input_of(&self, array: Array, dtype: DType) -> Value<'_> {
        let value = self.value(array, dtype);
        self.edit(|graph| graph.any_input(&value.name(), dtype));
        self.inputs.borrow_mut().push(value.id);
        value
    }

    pub fn weight(&self, shape: &[usize]) -> Value<'_> {
        self.constant(self.noise(shape), self.dtype)
    }

    /// A weight that is listed as an input, and that the run replaces with `array`.
    pub fn replaced_weight(&self, array: Array) -> Value<'_> {
        let value = self.input_of(array.clone(), self.dtype);
        self.edit(|graph| graph.constant(&value.name(), &vec![0.5_f32; array.len()], array.shape()));
        value
    }

    pub fn constant(&self, array: Array, dtype: DType) -> Value<'_> {
        let value = self.value(array.clone(), dtype);
        let (name, shape, numbers) = (value.name(), array.shape(), array.iter().copied());
        self.edit(|graph| match dtype {
            DType::F16 => graph.constant(&name, &numbers.map(f16::from_f64).collect::<Vec<_>>(), shape),
            DType::Bool => graph.constant(&name, &numbers.map(|x| x != 0.0).collect::<Vec<_>>(), shape),
            DType::I64 => graph.constant(&name, &numbers.map(|x| x as i64).collect::<Vec<_>>(), shape),
            _ => graph.constant(&name, &numbers.map(|x| x as f32).collect::<Vec<_>>(), shape),
        });
        value
    }

    pub fn integers(&self, numbers: &[i64]) -> Value<'_> {
        self.constant(Array::from_shape_fn(&[numbers.len()][..], |at| numbers[at[0]] as f64), DType::I64)
    }
}

pub fn array(numbers: &[f64], shape: &[usize]) -> Array {
    Array::from_shape_vec(shape, numbers.to_vec()).unwrap()
}

fn broadcast(a: &Array, b: &Array, function: impl Fn(f64, f64) -> f64) -> Array {
    let shape = (a + b).raw_dim();
    Zip::from(a.broadcast(shape.clone()).unwrap()).and_broadcast(b).map_collect(|&a, &b| function(a, b))
}

impl<'a> Value<'a> {
    pub fn name(self) -> String {
        format!("v{}", self.id)
    }

    pub fn array(self) -> Array {
        self.net.values.borrow()[self.id].0.clone()
    }

    pub fn dtype(self) -> DType {
        self.net.values.borrow()[self.id].1
    }

    /// Makes it an output of the graph.
    pub fn output(self) -> Self {
        self.net.edit(|graph| graph.output(&self.name(), self.dtype()));
        self.net.outputs.borrow_mut().push(self.id);
        self
    }

    /// A constant of this value's dtype.
    pub fn number(self, number: f64) -> Self {
        self.net.constant(arr0(number).into_dyn(), self.dtype())
    }

    /// Adds a node on this value and `others`, which should give `result`.
    pub fn node(self, op_type: &str, others: &[Self], result: Array, attributes: impl FnOnce(Node) -> Node) -> Self {
        let dtype = if op_type == "Where" { others[0].dtype() } else { self.dtype() };
        let output = self.net.value(result, dtype);
        let inputs: Vec<String> = [self].iter().chain(others).map(|value| value.name()).collect();
        let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
        self.net.edit(|graph| graph.node(attributes(node(op_type, &inputs, &[&output.name()]))));
        output
    }

    pub fn op(self, op_type: &str) -> Self {
        let function: fn(f64) -> f64 = match op_type {
            "Erf" => libm::erf,
            "Tanh" => f64::tanh,
            "Sqrt" => f64::sqrt,
            "Reciprocal" => f64::recip,
            "Sigmoid" => |x| 1.0 / (1.0 + (-x).exp()),
            "Relu" => |x| x.max(0.0),
            "Gelu" => |x| 0.5 * x * (1.0 + libm::erf(x / 2.0_f64.sqrt())),
            "IsNaN" => |x| f64::from(x.is_nan()),
            "Identity" | "Dropout" => |x| x,
            _ => panic!("{op_type} has no reference"),
        };
        self.node(op_type, &[], self.array().mapv(function), |node| node)
    }

    pub fn pow(self, exponent: f64) -> Self {
        self.node("Pow", &[self.number(exponent)], self.array().powf(exponent), |node| node)
    }

    pub fn cast(self, dtype: DType) -> Self {
        let result = self.node("Cast", &[], self.array(), |node| node.int("to", code(dtype)));
        self.net.values.borrow_mut()[result.id].1 = dtype;
        result
    }

    pub fn select(self, on_true: Self, on_false: Self) -> Self {
        let part =
            |side: Self, wanted| broadcast(&self.array(), &side.array(), |c, x| if c == wanted { x } else { 0.0 });
        self.node("Where", &[on_true, on_false], part(on_true, 1.0) + part(on_false, 0.0), |node| node)
    }

    fn axis(self, axis: i64) -> Axis {
        Axis(axis.rem_euclid(self.array().ndim() as i64) as usize)
    }

    pub fn mean(self, axes: &[i64]) -> Self {
        let mean = |array: Array, axis: Axis| array.mean_axis(axis).unwrap().insert_axis(axis);
        let result = axes.iter().map(|&axis| self.axis(axis)).fold(self.array(), mean);
        match self.net.opset {
            ..18 => self.node("ReduceMean", &[], result, |node| node.ints("axes", axes)),
            18.. => self.node("ReduceMean", &[self.net.integers(axes)], result, |node| node),
        }
    }

    /// A softmax over one axis, as it is defined from opset 13.
    pub fn softmax(self, axis: i64) -> Self {
        let mut result = self.array();
        for mut line in result.lanes_mut(self.axis(axis)) {
            let greatest = line.fold(f64::NEG_INFINITY, |a, &b| a.max(b));
            line.mapv_inplace(|x| (x - greatest).exp());
            line /= line.sum();
        }
        self.node("Softmax", &[], result, |node| node.int("axis", axis))
    }

    pub fn transpose(self, order: &[i64]) -> Self {
        let result = self.array().permuted_axes(order.iter().map(|&axis| axis as usize).collect::<Vec<_>>());
        self.node("Transpose", &[], result, |node| node.ints("perm", order))
    }

    pub fn reshape(self, sizes: &[i64]) -> Self {
        let inferred = self.array().len() as i64 / sizes.iter().product::<i64>().abs();
        let shape: Vec<usize> = sizes.iter().map(|&size| if size < 0 { inferred } else { size } as usize).collect();
        let result = array(&self.array().into_iter().collect::<Vec<_>>(), &shape);
        self.node("Reshape", &[self.net.integers(sizes)], result, |node| node)
    }

    pub fn matmul(self, other: Self) -> Self {
        self.node("MatMul", &[other], product(self.array(), other.array()), |node| node)
    }

    /// `alpha * self * weightᵀ + bias`.
    pub fn gemm(self, weight: Self, bias: Self, alpha: f32) -> Self {
        let result = product(self.array(), weight.array().reversed_axes()) * f64::from(alpha) + bias.array();
        self.node("Gemm", &[weight, bias], result, |node| node.int("transB", 1).float("alpha", alpha))
    }

    /// A 2-D convolution with a 3 × 3 kernel, and padding that keeps the size.
    pub fn conv(self, weight: Self, bias: Option<Self>) -> Self {
        let (x, taps, biases) = (self.array(), weight.array(), bias.map(Self::array));
        let shape = [x.shape()[0], taps.shape()[0], x.shape()[2], x.shape()[3]];
        let result = Array::from_shape_fn(IxDyn(&shape), |at| {
            let filter = taps.index_axis(Axis(0), at[1]);
            let terms = filter.indexed_iter().filter_map(|(tap, factor)| {
                let (row, column) = ((at[2] + tap[1]).checked_sub(1)?, (at[3] + tap[2]).checked_sub(1)?);
                Some(factor * x.get([at[0], tap[0], row, column])?)
            });
            terms.sum::<f64>() + biases.as_ref().map_or(0.0, |biases| biases[at[1]])
        });
        let others: Vec<Self> = [weight].into_iter().chain(bias).collect();
        self.node("Conv", &others, result, |node| node.ints("pads", &[1; 4]))
    }

    /// The statistics are the scale, the shift, the mean and the variance.
    pub fn batch_norm(self, statistics: [Self; 4], eps: f32) -> Self {
        let ([scale, shift, mean, variance], mut result) = (statistics.map(Self::array), self.array());
        for (at, x) in result.indexed_iter_mut() {
            let channel = at.slice()[1];
            *x = (*x - mean[channel]) / (variance[channel] + f64::from(eps)).sqrt() * scale[channel] + shift[channel];
        }
        self.node("BatchNormalization", &statistics, result, |node| node.float("epsilon", eps))
    }
}

pub fn product(a: Array, b: Array) -> Array {
    let (a_rank, b_rank) = (a.ndim(), b.ndim());
    let terms = a.insert_axis(Axis(a_rank)) * b.insert_axis(Axis(b_rank - 2));
    terms.sum_axis(Axis(terms.ndim() - 2))
}

macro_rules! arithmetic {
    ($($Trait:ident $method:ident),*) => {$(
        impl $Trait for Value<'_> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.node(stringify!($Trait), &[other], self.array().$method(other.array()), |node| node)
            }
        }

        impl $Trait<f64> for Value<'_> {
            type Output = Self;
            fn $method(self, number: f64) -> Self {
                self.$method(self.number(number))
            }
        }

        impl<'a> $Trait<Value<'a>> for f64 {
            type Output = Value<'a>;
            fn $method(self, value: Value<'a>) -> Value<'a> {
                value.number(self).$method(value)
            }
        }
    )*};
}
arithmetic!(Add add, Sub sub, Mul mul, Div div);
