//! The loops that find the limits, in the widest vectors that the CPU has.

#![allow(unsafe_code)] // Choosing an instruction set at run time has no safe form.

use std::hint::black_box;
use std::mem::{MaybeUninit, transmute};

/// One cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line(pub [f32; 16]);

#[derive(Clone, Copy)]
pub enum Loop {
    Fma {
        operations: usize,
    },
    Read,
    /// Several streams at once keep more requests to memory in flight.
    ReadStreams,
    Copy,
    Memcpy,
    /// A copy with non-temporal stores, which bypass the caches, where the CPU has them.
    CopyStreaming,
}

/// Defines a module with every loop, over one type of vector.
macro_rules! loops {
    ($name:ident, $features:literal, $vector:ty, $sums:literal, $add:expr, $fma:expr, $stream:expr) => {
        mod $name {
            use super::*;

            const LANES: usize = size_of::<$vector>() / 4;

            #[target_feature(enable = $features)]
            pub fn run(work: Loop, source: &[Line], target: &mut [Line]) {
                // SAFETY: every bit pattern is a valid vector of floats and a valid `Line`. A `Line` holds a whole
                // number of vectors and is at least as aligned as one.
                let (one, source, target) = unsafe {
                    let one = transmute::<[f32; LANES], $vector>(black_box([1.0; LANES]));
                    (one, source.align_to::<$vector>().1, target.align_to_mut::<$vector>().1)
                };
                let (add, fma) = ($add, $fma);
                match work {
                    Loop::Fma { operations } => {
                        // There are enough independent sums to hide the FMA's latency. `black_box` keeps the compiler
                        // from merging them.
                        let mut sums = black_box([one; $sums]);
                        for _ in 0..operations.div_ceil(2 * LANES * $sums) {
                            for sum in &mut sums {
                                *sum = fma(one, one, *sum);
                            }
                        }
                        black_box(sums);
                    }
                    Loop::Read | Loop::ReadStreams => {
                        let (quads, rest) = source.as_chunks::<4>();
                        let mut sums = [rest.iter().fold(one, |sum, &x| add(sum, x)); 4];
                        if let Loop::Read = work {
                            for quad in quads {
                                sums = std::array::from_fn(|n| add(sums[n], quad[n]));
                            }
                        } else {
                            let streams: [_; 4] = std::array::from_fn(|n| &source[n * quads.len()..][..quads.len()]);
                            for at in 0..quads.len() {
                                sums = std::array::from_fn(|n| add(sums[n], streams[n][at]));
                            }
                        }
                        black_box(sums);
                    }
                    // The add keeps the compiler from calling memcpy.
                    Loop::Copy => target.iter_mut().zip(source).for_each(|(to, &from)| *to = add(from, one)),
                    Loop::Memcpy => target.copy_from_slice(source),
                    Loop::CopyStreaming => $stream(source, target),
                }
                black_box(target);
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::*;

    use super::*;

    macro_rules! streaming {
        ($vector:ty, $store:ident) => {
            |source: &[$vector], target: &mut [$vector]| {
                // SAFETY: `to` is a valid, aligned vector. The fence below completes the non-temporal stores before
                // anything else accesses the target.
                target.iter_mut().zip(source).for_each(|(to, &from)| unsafe { $store((&raw mut *to).cast(), from) });
                _mm_sfence();
            }
        };
    }

    loops!(
        avx512,
        "avx512f",
        __m512,
        12,
        |a, b| _mm512_add_ps(a, b),
        |a, b, c| _mm512_fmadd_ps(a, b, c),
        streaming!(__m512, _mm512_stream_ps)
    );
    loops!(
        avx2,
        "avx2,fma",
        __m256,
        12,
        |a, b| _mm256_add_ps(a, b),
        |a, b, c| _mm256_fmadd_ps(a, b, c),
        streaming!(__m256, _mm256_stream_ps)
    );
    loops!(
        sse2,
        "sse2",
        __m128,
        12,
        |a, b| _mm_add_ps(a, b),
        |a, b, c| _mm_add_ps(_mm_mul_ps(a, c), b),
        streaming!(__m128, _mm_stream_ps)
    );

    pub fn best() -> (&'static str, Run) {
        if is_x86_feature_detected!("avx512f") {
            ("AVX-512", avx512::run)
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            ("AVX2", avx2::run)
        } else {
            ("SSE2", sse2::run)
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod native {
    use std::arch::aarch64::*;

    use super::*;

    loops!(
        neon,
        "neon",
        float32x4_t,
        24,
        |a, b| vaddq_f32(a, b),
        |a, b, c| vfmaq_f32(c, a, b),
        |source: &[float32x4_t], target: &mut [float32x4_t]| target.copy_from_slice(source)
    );

    pub fn best() -> (&'static str, Run) {
        ("NEON", neon::run)
    }
}

type Run = unsafe fn(Loop, &[Line], &mut [Line]);

pub fn instruction_set() -> &'static str {
    native::best().0
}

impl Loop {
    pub fn run(self, source: &[Line], target: &mut [Line]) {
        // SAFETY: `best` returns a loop only if this CPU has the target features that it was compiled for.
        unsafe { native::best().1(self, source, target) }
    }
}

/// Asks Linux to back `memory`, which must start on a page, with huge pages. If it declines, the pages stay small.
pub fn prefer_huge_pages(memory: &mut [MaybeUninit<Line>]) {
    unsafe extern "C" {
        fn madvise(start: *mut MaybeUninit<Line>, bytes: usize, advice: i32) -> i32;
    }
    const MADV_HUGEPAGE: i32 = 14;
    if cfg!(target_os = "linux") {
        // SAFETY: the pointer and the length are those of a live slice, and `MADV_HUGEPAGE` does not change its
        // contents.
        unsafe { madvise(memory.as_mut_ptr(), size_of_val(memory), MADV_HUGEPAGE) };
    }
}
