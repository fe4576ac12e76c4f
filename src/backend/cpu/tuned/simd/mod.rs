//! The vector of floats that every kernel is written over, and the choice of one at run time.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

/// The most lanes that a [`Vector`] has.
pub(super) const MAX_LANES: usize = 16;

/// What [`Vector::look_up`] picks from.
#[repr(align(64))]
pub(super) struct Table(pub [f32; 32]);

/// A register of floats. Only [`with_vector`] names a type that has this trait, and only for an `Isa`
/// that runs it, which is what makes the safe methods safe.
///
/// Code that is generic over it must be `#[inline(always)]`, closures too, or it is compiled without the instructions.
/// The unsafe methods need as many elements at the pointer as they read or write, at any alignment.
pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// The vectors in a row of the matmul's tile: 4 with 32 registers, and 2 with 16.
    const TILE_VECTORS: usize;
    /// Whether [`Self::look_up`] is one instruction, and [`Self::scale`] rounds any exponent down.
    const HAS_TABLES: bool = false;
    type Mask: Copy;

    /// Calls `work` in a function of its own that may use this instruction set.
    fn enabled<R>(work: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_f16(from: *const f16) -> Self;
    unsafe fn load_bf16(from: *const bf16) -> Self;
    unsafe fn store(self, to: *mut f32);
    /// Rounds to nearest even.
    unsafe fn store_f16(self, to: *mut f16);

    /// Loads up to [`Self::LANES`] elements, with zeros after them.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller has `count` elements, and the padded copy has a whole vector.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            Self::load(padded(from, count).as_ptr())
        }
    }

    /// Loads the lanes whose bit is set, with zeros in the others, whose elements need not exist.
    #[inline(always)]
    unsafe fn load_lanes(from: *const f32, mask: u32) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: only those lanes' elements are read.
        unsafe {
            if mask.trailing_ones() as usize >= Self::LANES {
                return Self::load(from);
            }
            for lane in (0..Self::LANES).filter(|lane| mask >> lane & 1 == 1) {
                lanes[lane] = *from.wrapping_add(lane);
            }
            Self::load(lanes.as_ptr())
        }
    }

    /// Stores up to [`Self::LANES`] elements.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: the caller has room for `count` elements, and `lanes` for a whole vector.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            let mut lanes = [0.0; MAX_LANES];
            self.store(lanes.as_mut_ptr());
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }

    /// `self * factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// What rounding took from `self * factor`.
    #[inline(always)]
    fn product_error(self, factor: Self) -> Self {
        self.mul_add(factor, Self::splat(0.0) - self * factor)
    }

    /// The greater one. A NaN in `self` stays; one in `floor` may not.
    fn at_least(self, floor: Self) -> Self;
    /// The lesser one. A NaN in `self` stays; one in `ceiling` may not.
    fn at_most(self, ceiling: Self) -> Self;
    /// The greater one, or NaN if either is.
    fn maximum(self, other: Self) -> Self;
    /// The lesser one, or NaN if either is.
    fn minimum(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// `self`, which is not negative, with the sign of `other`.
    fn with_sign_of(self, other: Self) -> Self;
    /// `self * 2^exponent`, for a whole exponent within ±250.
    fn scale(self, exponent: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Of the bits.
    fn or(self, other: Self) -> Self;
    /// Of the bits.
    fn xor(self, other: Self) -> Self;

    /// `2^self` for `self` within ±125, given that function from 0 to 1. NaN stays, and other lanes may be anything.
    #[inline(always)]
    fn exp2_by(self, of_fraction: impl FnOnce(Self) -> Self) -> Self {
        // Adding 1.5 * 2^23 leaves no room for a fraction.
        let (clamped, rounder) = (self.at_least(Self::splat(-125.0)), Self::splat(12_582_912.0));
        let whole = (clamped - Self::splat(0.5) + rounder) - rounder;
        of_fraction(clamped - whole).scale(whole)
    }

    /// False where either is NaN.
    fn equals(self, other: Self) -> Self::Mask;
    /// False where either is NaN.
    fn less_than(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self;

    /// `self`, computed before the next vector that is pinned. The compiler would undo an interleaving otherwise.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Whether the mask is set in every lane.
    #[inline(always)]
    fn all(mask: Self::Mask) -> bool {
        Self::select(mask, Self::splat(0.0), Self::splat(1.0)).sum() == 0.0
    }

    /// The entries that each lane's lowest five bits pick.
    #[inline(always)]
    fn look_up(self, table: &Table) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector has more lanes.
        unsafe {
            self.store(lanes.as_mut_ptr());
            Self::load(lanes.map(|lane| table.0[lane.to_bits() as usize % 32]).as_ptr())
        }
    }

    /// Each lane's number.
    #[inline(always)]
    fn lane_numbers() -> Self {
        const NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        // SAFETY: no vector has more lanes.
        unsafe { Self::load(NUMBERS.as_ptr()) }
    }

    /// The first `count` lanes, and `filler` in the others.
    #[inline(always)]
    fn first_or(self, count: usize, filler: f32) -> Self {
        if count >= Self::LANES {
            return self;
        }
        let kept = Self::lane_numbers().less_than(Self::splat(count as i32 as f32));
        Self::select(kept, self, Self::splat(filler))
    }

    /// The greatest lane, where none is NaN.
    #[inline(always)]
    fn greatest(self) -> f32 {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector has more lanes.
        unsafe { self.store(lanes.as_mut_ptr()) };
        let mut half = Self::LANES / 2;
        while half > 0 {
            for lane in 0..half {
                let (low, high) = (lanes[lane], lanes[lane + half]);
                lanes[lane] = if low < high { high } else { low };
            }
            half /= 2;
        }
        lanes[0]
    }

    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// Each lane `i` takes lane `i ^ distance`, for a power of two below [`Self::LANES`].
    fn exchange(self, distance: usize) -> Self;

    /// The even lanes of `self`, and then those of `next`.
    fn evens(self, next: Self) -> Self;

    /// Transposes the square that the first [`Self::LANES`] vectors make.
    fn transpose(rows: &mut [Self; MAX_LANES]);

    /// Stores past the caches, without reading the line first. `to` is aligned to the vector, and the thread must
    /// call [`Self::finish_streaming`] before anything else uses the memory.
    #[inline(always)]
    unsafe fn store_streaming(self, to: *mut f32) {
        // SAFETY: the contract is stricter.
        unsafe { self.store(to) }
    }

    #[inline(always)]
    fn finish_streaming() {}

    /// Asks for a cache line that will be read a while from now. Any address will do.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

/// Calls `step` with the start and the length of each vector of a row. Only the last may be short.
#[inline(always)]
pub(super) fn each_vector<V: Vector>(len: usize, mut step: impl FnMut(usize, usize)) {
    let whole = len - len % V::LANES;
    for index in 0..len / V::LANES {
        step(index.wrapping_mul(V::LANES), V::LANES);
    }
    if whole < len {
        step(whole, len - whole);
    }
}

/// Evaluates an expression with `$vector` as the [`Vector`] of an `Isa`.
macro_rules! with_vector {
    ($isa:expr, $vector:ident => $body:expr) => {
        match $isa.level() {
            $crate::backend::cpu::isa::Level::Portable => {
                $crate::backend::cpu::tuned::simd::with_vector!(@ portable::Portable, $vector, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::isa::Level::Avx2 => $crate::backend::cpu::tuned::simd::with_vector!(@ avx2::Avx2, $vector, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::isa::Level::Avx512 => {
                $crate::backend::cpu::tuned::simd::with_vector!(@ avx512::Avx512, $vector, $body)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::backend::cpu::isa::Level::Neon => $crate::backend::cpu::tuned::simd::with_vector!(@ neon::Neon, $vector, $body),
        }
    };
    (@ $module:ident::$name:ident, $vector:ident, $body:expr) => {{
        type $vector = $crate::backend::cpu::tuned::simd::$module::$name;
        <$vector as $crate::backend::cpu::tuned::simd::Vector>::enabled(
            #[inline(always)]
            || $body,
        )
    }};
}

/// Defines a [`Vector`]'s methods as expressions of its instruction set's intrinsics.
macro_rules! intrinsics {
    ($($($word:ident)+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some expressions need no intrinsic")]
        $($word)+ ($($parameters)*) $(-> $result)? {
            // SAFETY: the type is only used on a CPU that runs it, and callers vouch for their pointers.
            unsafe { $body }
        }
    )*};
}

/// Defines `+`, `-`, `*` and `/` from the functions that compute them on the type's one field.
macro_rules! arithmetic {
    ($vector:ty: $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        arithmetic!(@ $vector: Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
    };
    (@ $vector:ty: $($operator:ident $method:ident $function:expr),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;
            intrinsics! {
                fn $method(self, other: Self) -> Self { Self($function(self.0, other.0)) }
            }
        }
    )*};
}

pub(super) use with_vector;
use {arithmetic, intrinsics};

/// Unlike `read_unaligned`, access through this has no checks that slow a kernel down under debug assertions.
#[repr(C, packed)]
struct Unaligned<T>(T);

#[inline(always)]
unsafe fn read<T: Copy>(from: *const impl Sized) -> T {
    // SAFETY: the caller has a `T` there.
    unsafe { (*from.cast::<Unaligned<T>>()).0 }
}

#[inline(always)]
unsafe fn write<T: Copy>(to: *mut f32, value: T) {
    // SAFETY: the caller has room for a `T` there.
    unsafe { (*to.cast::<Unaligned<T>>()).0 = value }
}

/// A copy of up to [`MAX_LANES`] elements, with zeros after them.
#[cold]
#[inline(never)]
unsafe fn padded<T: Copy + Default>(from: *const T, count: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    // SAFETY: the caller has `count` elements there.
    lanes[..count].copy_from_slice(unsafe { std::slice::from_raw_parts(from, count) });
    lanes
}

/// A stored float, which is widened to `f32` as it is loaded.
pub(super) trait Float: Copy + Default {
    fn widen(self) -> f32;

    /// As [`Vector::load`].
    unsafe fn load<V: Vector>(from: *const Self) -> V;

    /// As [`Vector::load_first`].
    #[inline(always)]
    unsafe fn load_first<V: Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: the caller has `count` elements, and the padded copy has a whole vector.
        unsafe {
            if count == V::LANES {
                return Self::load(from);
            }
            Self::load(padded(from, count).as_ptr())
        }
    }
}

impl Float for f32 {
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the contracts are the same.
        unsafe { V::load(from) }
    }

    #[inline(always)]
    unsafe fn load_first<V: Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: the contracts are the same.
        unsafe { V::load_first(from, count) }
    }
}

impl Float for f16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the contracts are the same.
        unsafe { V::load_f16(from) }
    }
}

impl Float for bf16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the contracts are the same.
        unsafe { V::load_bf16(from) }
    }
}
