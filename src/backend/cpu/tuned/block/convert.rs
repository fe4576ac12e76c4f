//! Casts of adjacent elements, with the rounding of `shaders/scalar/cast.wgsl`.

use half::f16;

use crate::DType;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::simd::{Float, MAX_LANES, Vector, each_vector, with_vector};

/// Converts `len` elements, which do not overlap their results.
pub(super) type Line = unsafe fn(isa: Isa, from: *const u8, to: *mut u8, len: usize);

/// The [`Line`] that applies a function to each element.
macro_rules! line {
    ($convert:expr) => {
        // SAFETY: the contract is that of a `Line`.
        |isa, from, to, len| unsafe { map(isa, from, to, len, $convert) }
    };
}

/// The [`Line`] that goes through F32.
macro_rules! through_f32 {
    ($first:expr, $second:expr) => {
        // SAFETY: the contract is that of a `Line`.
        |isa, from, to, len| unsafe { in_two_steps(isa, from, to, len, [$first, $second]) }
    };
}

/// The casts among floats, and those to and from the dtypes that kernels compute in.
pub(super) fn cast(from: DType, to: DType) -> Option<Line> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
    Some(match (from, to) {
        (F16, F32) => widen_f16,
        (F32, F16) => narrow_to_f16,
        (BF16, F32) => WIDEN_BF16,
        (F32, BF16) => NARROW_TO_BF16,
        (F32, F64) => WIDEN_F32,
        (F64, F32) => line!(|x: f64| x as f32),
        (F16, BF16) => through_f32!((2, widen_f16), (2, NARROW_TO_BF16)),
        (BF16, F16) => through_f32!((2, WIDEN_BF16), (2, narrow_to_f16)),
        (F16, F64) => through_f32!((2, widen_f16), (8, WIDEN_F32)),
        (BF16, F64) => through_f32!((2, WIDEN_BF16), (8, WIDEN_F32)),
        (F64, F16) => through_f32!((8, NARROW_TO_ODD), (2, narrow_to_f16)),
        (F64, BF16) => through_f32!((8, NARROW_TO_ODD), (2, NARROW_TO_BF16)),
        (U8 | Bool, F32) => line!(|x: u8| f32::from(x)),
        (I8, F32) => line!(|x: i8| f32::from(x)),
        (F32, U8) => line!(|x: f32| truncate(x, 0.0, 255.0) as u8),
        (F32, I8) => line!(|x: f32| truncate(x, -128.0, 127.0) as i8),
        (F32, Bool) => line!(|x: f32| u8::from(x != 0.0)),
        (F64, Bool) => line!(|x: f64| u8::from(x != 0.0)),
        (I64, Bool) => line!(|x: i64| u8::from(x != 0)),
        (U8 | Bool, I64) => line!(|x: u8| i64::from(x)),
        (I8, I64) => line!(|x: i8| i64::from(x)),
        (I32, I64) => line!(|x: i32| i64::from(x)),
        (U32, I64) => line!(|x: u32| i64::from(x)),
        (I64, I32 | U32) => line!(|x: i64| x as u32),
        _ => return None,
    })
}

/// The lines that put the bits of elements of 1 or 2 bytes in words, and take them out again.
pub(super) fn to_words_and_back(dtype: DType) -> [Line; 2] {
    match dtype.size() {
        1 => [line!(|x: u8| u32::from(x)), line!(|x: u32| x as u8)],
        _ => [WIDEN_BF16, line!(|x: u32| (x >> 16) as u16)],
    }
}

const WIDEN_F32: Line = line!(|x: f32| f64::from(x));
const WIDEN_BF16: Line = line!(|x: u16| u32::from(x) << 16);

const NARROW_TO_BF16: Line = line!(|x: f32| {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    ((if x.is_nan() { bits | 0x0040_0000 } else { rounded }) >> 16) as u16
});

/// Rounding to odd keeps a trace of what was lost, so rounding again to a half is as good as rounding once.
const NARROW_TO_ODD: Line = line!(|x: f64| {
    let nearest = x as f32;
    let (exact, rounded) = (x.abs(), f64::from(nearest.abs()));
    nearest.to_bits().wrapping_sub(u32::from(rounded > exact)) | u32::from(rounded != exact)
});

/// As `as` does within these bounds, which the compiler does not vectorise.
#[inline(always)]
fn truncate(x: f32, least: f32, greatest: f32) -> i32 {
    let bounded = if x.is_nan() { 0.0 } else { x.clamp(least, greatest) };
    // SAFETY: it is finite, and fits.
    unsafe { bounded.to_int_unchecked() }
}

#[inline(always)]
unsafe fn map<A: Copy, B>(isa: Isa, from: *const u8, to: *mut u8, len: usize, convert: impl Fn(A) -> B) {
    isa.vectorize(
        #[inline(always)]
        move || {
            for at in 0..len {
                // SAFETY: the caller has both lines.
                unsafe { to.cast::<B>().add(at).write(convert(*from.cast::<A>().add(at))) }
            }
        },
    )
}

/// Each step comes with the size of its element that is not F32.
unsafe fn in_two_steps(isa: Isa, from: *const u8, to: *mut u8, len: usize, steps: [(usize, Line); 2]) {
    let [(from_size, first), (to_size, second)] = steps;
    let mut between = [0.0_f32; 512];
    for at in (0..len).step_by(between.len()) {
        let count = between.len().min(len - at);
        // SAFETY: the caller has both lines, and `between` holds this part.
        unsafe {
            first(isa, from.add(at * from_size), between.as_mut_ptr().cast(), count);
            second(isa, between.as_ptr().cast(), to.add(at * to_size), count);
        }
    }
}

/// Calls `step` with the start of whole vectors that cover `len` elements, which are at least one vector.
#[inline(always)]
fn overlapping_vectors<V: Vector>(len: usize, mut step: impl FnMut(usize)) {
    each_vector::<V>(
        len,
        #[inline(always)]
        |at, count| step(at.wrapping_add(count).wrapping_sub(V::LANES)),
    );
}

unsafe fn widen_f16(isa: Isa, from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from.cast::<f16>(), to.cast::<f32>());
    // SAFETY: the caller has both lines.
    with_vector!(isa, V => unsafe {
        if len < V::LANES {
            return f16::load_first::<V>(from, len).store_first(to, len);
        }
        overlapping_vectors::<V>(len, #[inline(always)] move |at| V::load_f16(from.add(at)).store(to.add(at)));
    })
}

unsafe fn narrow_to_f16(isa: Isa, from: *const u8, to: *mut u8, len: usize) {
    let (from, to) = (from.cast::<f32>(), to.cast::<f16>());
    // SAFETY: the caller has both lines, and `halves` holds a vector.
    with_vector!(isa, V => unsafe {
        if len < V::LANES {
            let mut halves = [f16::ZERO; MAX_LANES];
            V::load_first(from, len).store_f16(halves.as_mut_ptr());
            return to.copy_from_nonoverlapping(halves.as_ptr(), len);
        }
        overlapping_vectors::<V>(len, #[inline(always)] move |at| V::load(from.add(at)).store_f16(to.add(at)));
    })
}
