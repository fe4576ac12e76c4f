//! The [`Vector`] of four lanes in plain Rust, which the compiler maps to whatever SIMD the target has.

use half::{bf16, f16};

use super::{MAX_LANES, Vector, read, write};

#[derive(Clone, Copy)]
#[repr(align(16))]
pub(crate) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn from_fn(lane: impl Fn(usize) -> f32) -> Self {
        Self([lane(0), lane(1), lane(2), lane(3)])
    }
}

macro_rules! lanewise {
    ($($operator:ident $method:ident),*) => {$(
        impl std::ops::$operator for Portable {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::from_fn(|lane| self.0[lane].$method(other.0[lane]))
            }
        }
    )*};
}
lanewise!(Add add, Sub sub, Mul mul, Div div);

impl Vector for Portable {
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;
    type Mask = [bool; 4];

    #[inline(never)]
    fn enabled<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller guarantees `LANES` readable `f32`, which is the array that is read.
        Self(unsafe { read(from) })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the caller guarantees `LANES` readable `f16`, which is the array that is read.
        let halves: [f16; 4] = unsafe { read(from) };
        Self::from_fn(|lane| halves[lane].to_f32())
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: the caller guarantees `LANES` readable `bf16`, each of which is a valid `u16`.
        let halves: [u16; 4] = unsafe { read(from) };
        Self::from_fn(|lane| f32::from_bits(u32::from(halves[lane]) << 16))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller guarantees room for `LANES` of `f32`, which is the array that is written.
        unsafe { write(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut f16) {
        // SAFETY: the caller guarantees room for `LANES` of `f16`, which is the array that is written.
        unsafe { write(to.cast(), self.0.map(f16::from_f32)) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn product_error(self, factor: Self) -> Self {
        Self::from_fn(|lane| {
            let (a, b) = (self.0[lane], factor.0[lane]);
            (f64::from(a) * f64::from(b) - f64::from(a * b)) as f32
        })
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self::select(self.less_than(floor), floor, self)
    }

    #[inline(always)]
    fn at_most(self, ceiling: Self) -> Self {
        Self::select(ceiling.less_than(self), ceiling, self)
    }

    #[inline(always)]
    fn maximum(self, other: Self) -> Self {
        Self::from_fn(|lane| if other.0[lane].is_nan() { f32::NAN } else { self.at_least(other).0[lane] })
    }

    #[inline(always)]
    fn minimum(self, other: Self) -> Self {
        Self::from_fn(|lane| if other.0[lane].is_nan() { f32::NAN } else { self.at_most(other).0[lane] })
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self::from_fn(|lane| self.0[lane].abs())
    }

    #[inline(always)]
    fn with_sign_of(self, other: Self) -> Self {
        Self::from_fn(|lane| self.0[lane].copysign(other.0[lane]))
    }

    #[inline(always)]
    fn scale(self, exponent: Self) -> Self {
        let power_of_two = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
        Self::from_fn(|lane| {
            let whole = exponent.0[lane] as i32;
            self.0[lane] * power_of_two(whole >> 1) * power_of_two(whole - (whole >> 1))
        })
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self::from_fn(|lane| self.0[lane].sqrt())
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self::from_fn(|lane| f32::from_bits(self.0[lane].to_bits() | other.0[lane].to_bits()))
    }

    #[inline(always)]
    fn xor(self, other: Self) -> Self {
        Self::from_fn(|lane| f32::from_bits(self.0[lane].to_bits() ^ other.0[lane].to_bits()))
    }

    #[inline(always)]
    fn equals(self, other: Self) -> [bool; 4] {
        let equal = |lane: usize| self.0[lane] == other.0[lane];
        [equal(0), equal(1), equal(2), equal(3)]
    }

    #[inline(always)]
    fn less_than(self, other: Self) -> [bool; 4] {
        let less = |lane: usize| self.0[lane] < other.0[lane];
        [less(0), less(1), less(2), less(3)]
    }

    #[inline(always)]
    fn select(mask: [bool; 4], on_true: Self, on_false: Self) -> Self {
        Self::from_fn(|lane| if mask[lane] { on_true.0[lane] } else { on_false.0[lane] })
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        (self.0[0] + self.0[2]) + (self.0[1] + self.0[3])
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        Self::from_fn(|lane| self.0[(lane ^ distance) % 4])
    }

    #[inline(always)]
    fn evens(self, next: Self) -> Self {
        Self([self.0[0], self.0[2], next.0[0], next.0[2]])
    }

    #[inline(always)]
    fn transpose(rows: &mut [Self; MAX_LANES]) {
        let square = [rows[0], rows[1], rows[2], rows[3]];
        for (column, row) in rows[..4].iter_mut().enumerate() {
            *row = Self::from_fn(|lane| square[lane].0[column]);
        }
    }
}
