//! Turns a function of one vector, or of one element, into a function over a slice for each instruction set.

use super::interleaved::{Pair, Quad};
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::tuned::simd::{MAX_LANES, Vector};

/// Applies a function to `len` floats.
///
/// # Safety
/// `len` is a multiple of [`MAX_LANES`]. `input` has `len` readable floats and `output` has `len` writable ones, and
/// the two are either the same memory or do not overlap.
pub(in crate::backend::cpu) type SliceFunction = unsafe fn(input: *const f32, output: *mut f32, len: usize);

/// Gives the build of a [`SliceFunction`] for an instruction set.
pub(in crate::backend::cpu) type SliceFunctionFor = fn(Isa) -> SliceFunction;

/// The [`SliceFunctionFor`] that calls one of this file's loops with a function to apply.
macro_rules! slice_function {
    ($map:expr, |$x:ident| $body:expr) => {
        (|isa| {
            use $crate::backend::cpu::tuned::math::slices::*;
            use $crate::backend::cpu::tuned::simd::{Vector, with_vector};
            with_vector!(isa, V => (|input, output, len| {
                // SAFETY: the closure is only reachable as a `SliceFunction`, whose contract is also that of the loop.
                V::enabled(#[inline(always)] move || unsafe { $map(input, output, len, #[inline(always)] |$x| $body) })
            }) as SliceFunction)
        }) as $crate::backend::cpu::tuned::math::SliceFunctionFor
    };
}

/// The [`SliceFunctionFor`] of a function that is generic over vectors.
macro_rules! map_vectors {
    ($function:path) => {
        $crate::backend::cpu::tuned::math::slices::slice_function!(each_quad::<V>, |x| $function(x))
    };
}

/// The [`SliceFunctionFor`] of an expression of one `f32`, which the compiler vectorises.
macro_rules! map_elements {
    (|$x:ident| $body:expr) => {
        $crate::backend::cpu::tuned::math::slices::slice_function!(each_chunk, |chunk| {
            let mut lanes = chunk;
            for lane in &mut lanes {
                let $x = *lane;
                *lane = $body;
            }
            lanes
        })
    };
}
pub(in crate::backend::cpu::tuned) use {map_elements, map_vectors, slice_function};

/// Maps four vectors at a time. Where fewer are left, the last vector fills the gaps, so that the function is inlined
/// only once.
///
/// # Safety
/// The arguments meet the contract of [`SliceFunction`].
#[inline(always)]
pub(in crate::backend::cpu::tuned) unsafe fn each_quad<V: Vector>(
    input: *const f32,
    output: *mut f32,
    len: usize,
    function: impl Fn(Quad<V>) -> Quad<V>,
) {
    let (mut start, last) = (0, len.wrapping_sub(V::LANES));
    while start < len {
        let at = |index: usize| start.wrapping_add(index * V::LANES).min(last);
        // SAFETY: `len` is whole vectors, and `at` stops at the last one. All loads come before the stores,
        // so mapping in place reads no result.
        unsafe {
            let first = Pair(V::load(input.add(start)), V::load(input.add(at(1))));
            let second = Pair(V::load(input.add(at(2))), V::load(input.add(at(3))));
            let Pair(first, second) = function(Pair(first, second));
            first.0.store(output.add(start));
            first.1.store(output.add(at(1)));
            second.0.store(output.add(at(2)));
            second.1.store(output.add(at(3)));
        }
        start = start.wrapping_add(4 * V::LANES);
    }
}

/// Maps [`MAX_LANES`] elements at a time, in an array whose loops the compiler can vectorise.
///
/// # Safety
/// The arguments meet the contract of [`SliceFunction`].
#[inline(always)]
pub(in crate::backend::cpu::tuned) unsafe fn each_chunk(
    input: *const f32,
    output: *mut f32,
    len: usize,
    function: impl Fn([f32; MAX_LANES]) -> [f32; MAX_LANES],
) {
    let (input, output) = (input.cast::<[f32; MAX_LANES]>(), output.cast::<[f32; MAX_LANES]>());
    for chunk in 0..len / MAX_LANES {
        // SAFETY: both slices have `len / MAX_LANES` whole chunks, and a chunk is read before it is written.
        unsafe { output.add(chunk).write(function(input.add(chunk).read())) }
    }
}
