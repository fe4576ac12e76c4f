//! Casts of contiguous elements, which round as `shaders/scalar/cast.wgsl` does.

use half::f16;

use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::simd::{Float, MAX_LANES, Vector, each_vector, with_vector};

/// Converts `len` contiguous elements.
///
/// # Safety
/// `from` has `len` readable elements of the source type, and `to` has room for `len` of the target type. Both are
/// aligned to their types, and they do not overlap.
pub(super) type CastFn = unsafe fn(isa: Isa, from: *const u8, to: *mut u8, len: usize);

/// The [`CastFn`] that applies a function to each element.
macro_rules! cast_fn {
    ($convert:expr) => {
        // SAFETY: the contract of a `CastFn` gives `map` both arrays, and `$convert` names their element types.
        |isa, from, to, len| unsafe { map(isa, from, to, len, $convert) }
    };
}

/// The [`CastFn`] that casts to F32 and then from F32.
macro_rules! through_f32 {
    ($first:expr, $second:expr) => {
        // SAFETY: the contract of a `CastFn` gives both arrays, and each use pairs a cast with its element's size.
        |isa, from, to, len| unsafe { cast_through_f32(isa, from, to, len, [$first, $second]) }
    };
}

/// The casts among floats, and those to and from the dtypes that kernels compute in.
pub(super) fn cast(from: DType, to: DType) -> Option<CastFn> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
    Some(match (from, to) {
        (F16, F32) => widen_f16,
        (F32, F16) => narrow_to_f16,
        (BF16, F32) => WIDEN_BF16,
        (F32, BF16) => NARROW_TO_BF16,
        (F32, F64) => WIDEN_F32,
        (F64, F32) => cast_fn!(|x: f64| x as f32),
        (F16, BF16) => through_f32!((2, widen_f16), (2, NARROW_TO_BF16)),
        (BF16, F16) => through_f32!((2, WIDEN_BF16), (2, narrow_to_f16)),
        (F16, F64) => through_f32!((2, widen_f16), (8, WIDEN_F32)),
        (BF16, F64) => through_f32!((2, WIDEN_BF16), (8, WIDEN_F32)),
        (F64, F16) => through_f32!((8, NARROW_TO_ODD), (2, narrow_to_f16)),
        (F64, BF16) => through_f32!((8, NARROW_TO_ODD), (2, NARROW_TO_BF16)),
        (U8 | Bool, F32) => cast_fn!(|x: u8| f32::from(x)),
        (I8, F32) => cast_fn!(|x: i8| f32::from(x)),
        (F32, U8) => cast_fn!(|x: f32| truncate(x, 0.0, 255.0) as u8),
        (F32, I8) => cast_fn!(|x: f32| truncate(x, -128.0, 127.0) as i8),
        (F32, Bool) => cast_fn!(|x: f32| u8::from(x != 0.0)),
        (F64, Bool) => cast_fn!(|x: f64| u8::from(x != 0.0)),
        (I64, Bool) => cast_fn!(|x: i64| u8::from(x != 0)),
        (U8 | Bool, I64) => cast_fn!(|x: u8| i64::from(x)),
        (I8, I64) => cast_fn!(|x: i8| i64::from(x)),
        (I32, I64) => cast_fn!(|x: i32| i64::from(x)),
        (U32, I64) => cast_fn!(|x: u32| i64::from(x)),
        (I64, I32 | U32) => cast_fn!(|x: i64| x as u32),
        _ => return None,
    })
}

/// The functions that move the bits of 1-byte or 2-byte elements into 32-bit words, and out of them again.
pub(super) fn to_words_and_back(dtype: DType) -> [CastFn; 2] {
    match dtype.size() {
        1 => [cast_fn!(|x: u8| u32::from(x)), cast_fn!(|x: u32| x as u8)],
        _ => [WIDEN_BF16, cast_fn!(|x: u32| (x >> 16) as u16)],
    }
}

const WIDEN_F32: CastFn = cast_fn!(|x: f32| f64::from(x));
const WIDEN_BF16: CastFn = cast_fn!(|x: u16| u32::from(x) << 16);

const NARROW_TO_BF16: CastFn = cast_fn!(|x: f32| {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
});

/// Rounds to F32 by setting the lowest bit of any inexact result. That keeps a trace of what was lost, so a second
/// rounding to a half type gives the same result as rounding once.
const NARROW_TO_ODD: CastFn = cast_fn!(|x: f64| {
    let nearest = x as f32;
    let (exact, rounded) = (x.abs(), f64::from(nearest.abs()));
    nearest.to_bits().wrapping_sub(u32::from(rounded > exact)) | u32::from(rounded != exact)
});

/// Truncates towards zero and saturates at these bounds, with NaN as 0. Unlike `as`, the compiler vectorises this.
#[inline(always)]
pub(in crate::backend::cpu::tuned) fn truncate(x: f32, least: f32, greatest: f32) -> i32 {
    let bounded = if x.is_nan() { 0.0 } else { x.clamp(least, greatest) };
    // SAFETY: `bounded` is not NaN and lies between the bounds, which every caller takes from a byte's range.
    unsafe { bounded.to_int_unchecked() }
}

/// # Safety
/// The arguments meet the contract of [`CastFn`] for a cast from `A` to `B`.
#[inline(always)]
unsafe fn map<A: Copy, B>(isa: Isa, from: *const u8, to: *mut u8, len: usize, convert: impl Fn(A) -> B) {
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                // SAFETY: `at` is below `len`, and the caller guarantees `len` aligned elements of `A` and of `B`.
                unsafe { to.cast::<B>().add(at).write(convert(*from.cast::<A>().add(at))) }
            }
        },
    )
}

/// Casts through F32. Each of `casts` comes with the size of its element that is not F32.
///
/// # Safety
/// The arguments meet the contract of [`CastFn`] for the first cast's source type and the second's target type.
unsafe fn cast_through_f32(isa: Isa, from: *const u8, to: *mut u8, len: usize, casts: [(usize, CastFn); 2]) {
    let [(from_size, first), (to_size, second)] = casts;
    let mut between = [0.0_f32; 512];
    for at in (0..len).step_by(between.len()) {
        let count = between.len().min(len - at);
        // SAFETY: `at + count` is at most `len`, and `between` has room for `count` floats.
        unsafe {
            first(isa, from.add(at * from_size), between.as_mut_ptr().cast(), count);
            second(isa, between.as_ptr().cast(), to.add(at * to_size), count);
        }
    }
}

/// Calls `visit` with the starts of whole vectors that cover `len` elements. The last may overlap the one before, so
/// `len` must be at least one vector.
#[inline(always)]
fn overlapping_vectors<V: Vector>(len: usize, mut visit: impl FnMut(usize)) {
    each_vector::<V>(
        len,
        #[inline(always)]
        |at, count| visit(at.wrapping_add(count).wrapping_sub(V::LANES)),
    );
}

/// # Safety
/// The arguments meet the contract of [`CastFn`] for a cast from F16 to F32.
unsafe fn widen_f16(isa: Isa, from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from.cast::<f16>(), to.cast::<f32>());
    // SAFETY: fewer elements than a vector take a partial load and store. Otherwise every vector ends by `len`.
    with_vector!(isa, V => unsafe {
        if len < V::LANES {
            return f16::load_first::<V>(from, len).store_first(to, len);
        }
        overlapping_vectors::<V>(len, #[inline(always)] move |at| V::load_f16(from.add(at)).store(to.add(at)));
    })
}

/// # Safety
/// The arguments meet the contract of [`CastFn`] for a cast from F32 to F16.
unsafe fn narrow_to_f16(isa: Isa, from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from.cast::<f32>(), to.cast::<f16>());
    // SAFETY: fewer elements than a vector go through `halves`, which holds a whole one. Otherwise every vector ends by
    // `len`.
    with_vector!(isa, V => unsafe {
        if len < V::LANES {
            let mut halves = [f16::ZERO; MAX_LANES];
            V::load_first(from, len).store_f16(halves.as_mut_ptr());
            return to.copy_from_nonoverlapping(halves.as_ptr(), len);
        }
        overlapping_vectors::<V>(len, #[inline(always)] move |at| V::load(from.add(at)).store_f16(to.add(at)));
    })
}
