//! Elementwise ops, with broadcasting. Each is a function of `shaders/scalar/` with the same name.

use arrayvec::ArrayVec;

use super::pending_chain::{PendingChain, Term};
use super::{Tensor, expect_device};
use crate::device::Waiting;
use crate::error::ensure;
use crate::layout::broadcast_shapes;
use crate::op::{Chain, Function, Step};
use crate::{DType, Result, Scalar};

/// The other side of an elementwise op: a tensor, by reference or by value, or a number.
#[derive(Clone, Debug)]
pub struct Operand(Given);

#[derive(Clone, Debug)]
enum Given {
    Tensor(Tensor),
    Number(Scalar),
}

impl From<Tensor> for Operand {
    fn from(tensor: Tensor) -> Self {
        Self(Given::Tensor(tensor))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        tensor.clone().into()
    }
}

impl<T: Into<Scalar>> From<T> for Operand {
    fn from(number: T) -> Self {
        Self(Given::Number(number.into()))
    }
}

impl Operand {
    fn tensor(&self) -> Option<&Tensor> {
        match &self.0 {
            Given::Tensor(tensor) => Some(tensor),
            Given::Number(_) => None,
        }
    }

    fn term(&self, op: &str, dtype: DType) -> Result<Term<'_>> {
        match &self.0 {
            Given::Tensor(tensor) => tensor.spec.expect_dtype(op, dtype).map(|()| Term::Tensor(tensor)),
            Given::Number(number) => Ok(Term::Constant(number.to_bits(op, dtype)?, dtype)),
        }
    }
}

macro_rules! unary_ops {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> Result<Tensor> {
            self.apply(stringify!($name), &[])
        }
    )*};
}

macro_rules! binary_ops {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self, other: impl Into<Operand>) -> Result<Tensor> {
            self.apply(stringify!($name), &[other.into()])
        }
    )*};
}

impl Tensor {
    unary_ops! {
        /// `-x`.
        neg;
        /// The absolute value.
        abs;
        /// -1, 0 or 1. NaN stays NaN.
        sign;
        /// The square root.
        sqrt;
        /// `1 / sqrt(x)`.
        rsqrt;
        /// `1 / x`.
        recip;
        /// `e^x`.
        exp;
        /// `e^x - 1`, accurate near 0.
        expm1;
        /// The natural logarithm.
        log;
        /// The logarithm to base 2.
        log2;
        /// The logarithm to base 10.
        log10;
        /// `log(1 + x)`, accurate near 0.
        log1p;
        /// The sine, of radians.
        sin;
        /// The cosine, of radians.
        cos;
        /// The tangent, of radians.
        tan;
        /// The arcsine.
        asin;
        /// The arccosine.
        acos;
        /// The arctangent.
        atan;
        /// The hyperbolic sine.
        sinh;
        /// The hyperbolic cosine.
        cosh;
        /// The hyperbolic tangent.
        tanh;
        /// The error function.
        erf;
        /// Rounds down.
        floor;
        /// Rounds up.
        ceil;
        /// Rounds to the nearest integer, with ties to even.
        round;
        /// Rounds toward zero.
        trunc;
        /// `max(x, 0)`. NaN stays NaN.
        relu;
        /// The exact GELU, `x * Φ(x)`, where `Φ` is the standard normal distribution function.
        gelu;
        /// GELU by its tanh approximation.
        gelu_tanh;
        /// `x * sigmoid(x)`.
        silu;
        /// `1 / (1 + e^-x)`.
        sigmoid;
        /// `log(1 + e^x)`.
        softplus;
        /// Whether each element is NaN.
        is_nan;
        /// Whether each element is an infinity.
        is_inf;
        /// Logical for Bool, and bitwise for integers.
        not;
    }

    binary_ops! {
        /// The sum. Integers wrap.
        ///
        /// ```
        /// # use wgtensor::{Device, Tensor};
        /// let x = Tensor::from_slice(&[1.0_f32, 2.0], [2, 1], &Device::auto()?)?;
        /// let y = (x.add(x.transpose(0, 1)?)? * 10)?;
        /// assert_eq!(y.gt(25)?.where_cond(&y, 0)?.to_vec::<f32>()?, [0.0, 30.0, 30.0, 40.0]);
        /// # Ok::<(), wgtensor::Error>(())
        /// ```
        add;
        /// The difference. Integers wrap.
        sub;
        /// The product. Integers wrap.
        mul;
        /// The quotient. For integers it truncates, and `x / 0` is `x`.
        div;
        /// The remainder, with the sign of `self` as Rust's `%` has. For integers `x % 0` is 0.
        rem;
        /// `self` to the power of `other`.
        pow;
        /// The angle of the point (`other`, `self`).
        atan2;
        /// The lesser of the two, or NaN if either is NaN.
        minimum;
        /// The greater of the two, or NaN if either is NaN.
        maximum;
        /// `==`, as Bool.
        eq;
        /// `!=`, as Bool.
        ne;
        /// `<`, as Bool.
        lt;
        /// `<=`, as Bool.
        le;
        /// `>`, as Bool.
        gt;
        /// `>=`, as Bool.
        ge;
        /// Logical for Bool, and bitwise for integers.
        and;
        /// Logical for Bool, and bitwise for integers.
        or;
        /// Logical for Bool, and bitwise for integers.
        xor;
        /// Shifts left. A count that is negative or past the width shifts everything out.
        shl;
        /// Shifts right, keeping the sign. A count that is negative or past the width shifts everything out.
        shr;
    }

    /// `x` where it is positive, and `slope * x` elsewhere.
    pub fn leaky_relu(&self, slope: f64) -> Result<Tensor> {
        self.apply("leaky_relu", &[slope.into()])
    }

    /// `minimum(maximum(x, low), high)`. NaN passes through.
    pub fn clamp(&self, low: impl Into<Operand>, high: impl Into<Operand>) -> Result<Tensor> {
        self.apply("clamp", &[low.into(), high.into()])
    }

    /// `on_true` where this Bool tensor is true, and `on_false` elsewhere. Two numbers give F32, or I32 if both are integers.
    pub fn where_cond(&self, on_true: impl Into<Operand>, on_false: impl Into<Operand>) -> Result<Tensor> {
        let op = "where_cond";
        ensure!(
            self.dtype() == DType::Bool,
            DType,
            "{op}: the condition is {}, not Bool; compare first, as in `x.ne(0)`",
            self.dtype()
        );
        let sides = [on_true.into(), on_false.into()];
        let are_integers = sides.iter().all(|side| matches!(side.0, Given::Number(number) if number.is_integer()));
        let dtype = sides
            .iter()
            .find_map(Operand::tensor)
            .map_or(if are_integers { DType::I32 } else { DType::F32 }, Tensor::dtype);
        self.elementwise(op, &sides, dtype, |chain, at| {
            chain.push(Step::Select { condition: at[0], on_true: at[1], on_false: at[2], dtype });
        })
    }

    /// Converts the values to another dtype.
    ///
    /// A cast to a float rounds to nearest. A cast from a float to an integer truncates and saturates, and NaN gives 0.
    /// A cast between integers wraps. A cast to Bool gives true for everything but zero.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        self.elementwise("cast", &[], dtype, |chain, at| {
            chain.push(Step::Cast { argument: at[0], dtype });
        })
    }

    pub(crate) fn apply(&self, op: &'static str, others: &[Operand]) -> Result<Tensor> {
        let function = Function::find(op, self.dtype())?;
        self.elementwise(op, others, self.dtype(), |chain, at| {
            chain.push_call(function, at);
        })
    }

    /// Defers an elementwise op on this tensor and `others`, which must be of `dtype`. `last` adds the op's step to the
    /// chain.
    fn elementwise(
        &self,
        op: &str,
        others: &[Operand],
        dtype: DType,
        last: impl Fn(&mut Chain, &[u8]),
    ) -> Result<Tensor> {
        let tensors = others.iter().filter_map(Operand::tensor);
        expect_device(op, self.device(), tensors.clone())?;
        let mut terms = ArrayVec::<_, { PendingChain::MAX_TERMS }>::new();
        terms.push(Term::Tensor(self));
        for other in others {
            terms.push(other.term(op, dtype)?);
        }
        let (mut shape, mut grown) = (self.spec.shape(), None);
        for other in tensors.filter(|other| other.shape() != self.shape()) {
            let both = broadcast_shapes(op, shape, other.shape())?;
            shape = grown.insert(both);
        }
        PendingChain::new(op, shape, &terms, Waiting::Allowed, last)?.defer(self.device())
    }

    /// Computes `op(number, self)`, with the number converted to this tensor's dtype.
    fn apply_reversed(&self, op: &'static str, number: Scalar) -> Result<Tensor> {
        let function = Function::find(op, self.dtype())?;
        self.elementwise(op, &[number.into()], self.dtype(), |chain, at| {
            chain.push_call(function, &[at[1], at[0]]);
        })
    }
}

macro_rules! operators {
    ($($Trait:ident $method:ident),*) => {$(
        operators!(@for $Trait $method Tensor);
        operators!(@for $Trait $method &Tensor);
    )*};
    (@for $Trait:ident $method:ident $Side:ty) => {
        impl<T: Into<Operand>> std::ops::$Trait<T> for $Side {
            type Output = Result<Tensor>;
            fn $method(self, other: T) -> Result<Tensor> {
                self.apply(stringify!($method), &[other.into()])
            }
        }
        operators!(@left $Trait $method $Side, f64);
        operators!(@left $Trait $method $Side, i32);
    };
    // Only one float type and one integer type go on the left. With more, the compiler could not infer the type of
    // `(1.0 - x)?`.
    (@left $Trait:ident $method:ident $Side:ty, $Number:ty) => {
        impl std::ops::$Trait<$Side> for $Number {
            type Output = Result<Tensor>;
            fn $method(self, tensor: $Side) -> Result<Tensor> {
                tensor.apply_reversed(stringify!($method), self.into())
            }
        }
    };
}
operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for &Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        Tensor::neg(self)
    }
}

impl std::ops::Neg for Tensor {
    type Output = Result<Tensor>;
    fn neg(self) -> Result<Tensor> {
        -&self
    }
}
