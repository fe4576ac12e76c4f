//! [`Vector`], the SIMD register of `f32` that every kernel is generic over, and [`with_vector`], which picks its
//! implementation for an instruction set at run time.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(target_arch = "aarch64")]
pub(super) mod neon;
pub(super) mod portable;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::lanes::Lanes;

/// The most lanes that a [`Vector`] has.
pub(super) const MAX_LANES: usize = 16;

/// A table for [`Vector::look_up`]. It fills two AVX-512 registers.
#[repr(align(64))]
pub(super) struct Table(pub [f32; 32]);

/// A SIMD register of `f32`.
///
/// The safe methods use instructions that not every CPU has. They are sound because only [`with_vector`] names an
/// implementing type, and only for an `Isa` that this CPU was found to run.
///
/// Code that is generic over this trait must be `#[inline(always)]`, closures too. Otherwise it is compiled without the
/// instruction set, and each intrinsic becomes a call.
pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LANES: usize;
    /// The vectors in a row of the GEMM microkernel's tile: 4 with 32 registers, and 2 with 16.
    const TILE_VECTORS: usize;
    /// Whether [`Self::look_up`] is one instruction, and [`Self::scale`] accepts a fractional exponent and rounds it
    /// down.
    const HAS_TABLES: bool = false;
    type Mask: Copy;

    /// Calls `work` in a function of its own that may use this instruction set.
    fn enabled<R>(work: impl FnOnce() -> R) -> R;

    fn splat(value: f32) -> Self;
    /// # Safety
    /// `from` has [`Self::LANES`] readable elements. It need not be aligned to the vector.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `from` has [`Self::LANES`] readable elements.
    unsafe fn load_f16(from: *const f16) -> Self;
    /// # Safety
    /// `from` has [`Self::LANES`] readable elements.
    unsafe fn load_bf16(from: *const bf16) -> Self;
    /// # Safety
    /// `to` has [`Self::LANES`] writable elements. It need not be aligned to the vector.
    unsafe fn store(self, to: *mut f32);
    /// Rounds to nearest even.
    ///
    /// # Safety
    /// `to` has [`Self::LANES`] writable elements.
    unsafe fn store_f16(self, to: *mut f16);

    /// The vector of the array's first [`Self::LANES`] elements.
    #[inline(always)]
    fn from_array(lanes: &[f32; MAX_LANES]) -> Self {
        // SAFETY: the array has `MAX_LANES` readable floats, and no vector is longer.
        unsafe { Self::load(lanes.as_ptr()) }
    }

    /// The lanes, with zeros after them.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array has room for `MAX_LANES` floats, and no vector is longer.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn first_lane(self) -> f32 {
        self.to_array()[0]
    }

    /// Loads the first `count` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `count` is at most [`Self::LANES`], and `from` has that many readable elements.
    #[inline(always)]
    unsafe fn load_first(from: *const f32, count: usize) -> Self {
        // SAFETY: `from` is loaded whole only if it has a whole vector. Otherwise its `count` elements are copied to an
        // array of `MAX_LANES`.
        unsafe {
            if count == Self::LANES {
                return Self::load(from);
            }
            Self::load(padded(from, count).as_ptr())
        }
    }

    /// Loads the lanes whose bit is set in `mask`, and sets the others to zero.
    ///
    /// # Safety
    /// The element of each lane whose bit is set is readable. The others need not exist.
    #[inline(always)]
    unsafe fn load_lanes(from: *const f32, mask: u32) -> Self {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: a whole vector is loaded from `from` only if every lane's bit is set, and the loop skips the clear
        // bits.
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

    /// Stores the first `count` lanes.
    ///
    /// # Safety
    /// `count` is at most [`Self::LANES`], and `to` has that many writable elements.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut f32, count: usize) {
        // SAFETY: both branches write exactly `count` elements to `to`, and the array has at least that many.
        unsafe {
            if count == Self::LANES {
                return self.store(to);
            }
            to.copy_from_nonoverlapping(self.to_array().as_ptr(), count);
        }
    }

    /// `self * factor + addend`, rounded once where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The rounding error of `self * factor`: the exact product less the rounded one.
    #[inline(always)]
    fn product_error(self, factor: Self) -> Self {
        self.mul_add(factor, Self::splat(0.0) - self * factor)
    }

    /// The greater of the two, in one instruction. A NaN in `self` is returned, but a NaN in `floor` may be ignored.
    fn at_least(self, floor: Self) -> Self;
    /// The lesser of the two, in one instruction. A NaN in `self` is returned, but a NaN in `ceiling` may be ignored.
    fn at_most(self, ceiling: Self) -> Self;
    /// The greater of the two, or NaN if either is NaN.
    fn maximum(self, other: Self) -> Self;
    /// The lesser of the two, or NaN if either is NaN.
    fn minimum(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// `copysign`, for a `self` whose sign bit is clear.
    fn with_sign_of(self, other: Self) -> Self;
    /// `self * 2^exponent`, for a whole exponent within ±250.
    fn scale(self, exponent: Self) -> Self;
    fn sqrt(self) -> Self;
    /// Bitwise or.
    fn or(self, other: Self) -> Self;
    /// Bitwise exclusive or.
    fn xor(self, other: Self) -> Self;

    /// `2^self`, given `of_fraction`, which computes that function from 0 to 1. A NaN stays NaN, and the result is
    /// unspecified for other lanes outside ±125.
    #[inline(always)]
    fn exp2_by(self, of_fraction: impl FnOnce(Self) -> Self) -> Self {
        // Adding and subtracting 1.5 * 2^23 rounds to a whole number, since an `f32` that large has no fraction.
        let (clamped, rounder) = (self.at_least(Self::splat(-125.0)), Self::splat(12_582_912.0));
        let whole = (clamped - Self::splat(0.5) + rounder) - rounder;
        of_fraction(clamped - whole).scale(whole)
    }

    /// False where either is NaN.
    fn equals(self, other: Self) -> Self::Mask;
    /// False where either is NaN.
    fn less_than(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, on_true: Self, on_false: Self) -> Self;

    /// Returns `self` through an optimisation barrier, so that pinned vectors are computed in program order. Without
    /// it, the compiler undoes the interleaving of independent computations.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    /// Whether the mask is set in every lane.
    #[inline(always)]
    fn all(mask: Self::Mask) -> bool {
        Self::select(mask, Self::splat(0.0), Self::splat(1.0)).sum() == 0.0
    }

    /// Gives each lane the entry that the lowest five bits of its representation select.
    #[inline(always)]
    fn look_up(self, table: &Table) -> Self {
        Self::from_array(&self.to_array().map(|lane| table.0[lane.to_bits() as usize % 32]))
    }

    /// Sets each lane to its own index.
    #[inline(always)]
    fn lane_numbers() -> Self {
        Self::from_array(&[0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.])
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

    /// The sum of the lanes.
    fn sum(self) -> f32;

    /// Each lane `i` takes lane `i ^ distance`, for a power of two below [`Self::LANES`].
    fn exchange(self, distance: usize) -> Self;

    /// The even lanes of `self`, and then those of `next`.
    fn evens(self, next: Self) -> Self;

    /// Transposes the square that the first [`Self::LANES`] vectors make.
    fn transpose(rows: &mut [Self; MAX_LANES]);

    /// A non-temporal store, which bypasses the caches and does not read the line first.
    ///
    /// # Safety
    /// `to` has [`Self::LANES`] writable elements and is aligned to the vector. The thread calls
    /// [`Self::finish_streaming`] before anything else uses that memory.
    #[inline(always)]
    unsafe fn store_streaming(self, to: *mut f32) {
        // SAFETY: the caller guarantees a whole writable vector at `to`, which is all that a plain store needs.
        unsafe { self.store(to) }
    }

    /// Orders this thread's non-temporal stores before its later stores.
    #[inline(always)]
    fn finish_streaming() {}

    /// Prefetches a cache line into L2. The address need not be valid.
    #[inline(always)]
    fn prefetch(_address: *const u8) {}
}

/// Calls `visit` with the start and the element count of each vector of a row of `len`. Only the last may be short.
#[inline(always)]
pub(super) fn each_vector<L: Lanes>(len: usize, mut visit: impl FnMut(usize, usize)) {
    let whole = len - len % L::COUNT;
    for index in 0..len / L::COUNT {
        visit(index.wrapping_mul(L::COUNT), L::COUNT);
    }
    if whole < len {
        visit(whole, len - whole);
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
            $crate::backend::cpu::isa::Level::Avx2 => {
                $crate::backend::cpu::tuned::simd::with_vector!(@ avx2::Avx2, $vector, $body)
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::isa::Level::Avx512 => {
                $crate::backend::cpu::tuned::simd::with_vector!(@ avx512::Avx512, $vector, $body)
            }
            #[cfg(target_arch = "aarch64")]
            $crate::backend::cpu::isa::Level::Neon => {
                $crate::backend::cpu::tuned::simd::with_vector!(@ neon::Neon, $vector, $body)
            }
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
            // SAFETY: `with_vector` names the type only on a CPU that has its instructions. The methods that take a
            // pointer are unsafe, and access only the elements that their contracts in `Vector` grant.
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

/// Under debug assertions, `read_unaligned` and the `*` operator both check the pointer, and those branches make a
/// kernel spill its registers. `read` and `write` through this type have no checks.
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub T);

/// # Safety
/// `from` has `size_of::<T>()` readable bytes, which are a valid `T`.
#[inline(always)]
unsafe fn read<T: Copy>(from: *const impl Sized) -> T {
    // SAFETY: the caller guarantees a readable `T`, and `Unaligned` needs no alignment.
    unsafe { from.cast::<Unaligned<T>>().read().0 }
}

/// # Safety
/// `to` has `size_of::<T>()` writable bytes.
#[inline(always)]
unsafe fn write<T: Copy>(to: *mut f32, value: T) {
    // SAFETY: the caller guarantees room for a `T`, and `Unaligned` needs no alignment.
    unsafe { to.cast::<Unaligned<T>>().write(Unaligned(value)) }
}

/// A copy of up to [`MAX_LANES`] elements, with zeros after them.
///
/// # Safety
/// `from` has `count` readable elements.
#[cold]
#[inline(never)]
unsafe fn padded<T: Copy + Default>(from: *const T, count: usize) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    // SAFETY: the slice covers just the `count` elements that the caller guarantees.
    lanes[..count].copy_from_slice(unsafe { std::slice::from_raw_parts(from, count) });
    lanes
}

/// A float type in memory, which is widened to `f32` as it is loaded.
pub(super) trait Float: Copy + Default + Into<f32> {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    /// # Safety
    /// `from` has `V::LANES` readable elements.
    unsafe fn load<V: Vector>(from: *const Self) -> V;

    /// Loads the first `count` lanes, and sets the others to zero.
    ///
    /// # Safety
    /// `count` is at most `V::LANES`, and `from` has that many readable elements.
    #[inline(always)]
    unsafe fn load_first<V: Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: `from` is loaded whole only if `count` is a whole vector. Otherwise the load is from a copy that is
        // padded to `MAX_LANES`.
        unsafe {
            if count == V::LANES {
                return Self::load(from);
            }
            Self::load(padded(from, count).as_ptr())
        }
    }
}

impl Float for f32 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the caller guarantees a whole vector of `f32` at `from`.
        unsafe { V::load(from) }
    }

    #[inline(always)]
    unsafe fn load_first<V: Vector>(from: *const Self, count: usize) -> V {
        // SAFETY: the caller guarantees `count` readable elements, and at most a vector of them.
        unsafe { V::load_first(from, count) }
    }
}

impl Float for f16 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the caller guarantees a whole vector of `f16` at `from`.
        unsafe { V::load_f16(from) }
    }
}

impl Float for bf16 {
    #[inline(always)]
    unsafe fn load<V: Vector>(from: *const Self) -> V {
        // SAFETY: the caller guarantees a whole vector of `bf16` at `from`.
        unsafe { V::load_bf16(from) }
    }
}
