//! The SIMD instruction set, which is picked at run time so that one binary suits every CPU.
//!
//! Kernels are written once. [`Isa::vectorize`] compiles a closure for each instruction set and runs the chosen copy.

/// An instruction set that this CPU supports. Only feature detection creates one, so unsafe code may rely on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Isa(Level);

/// The instruction sets that the library has code for, whether or not this CPU supports them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable,
    /// With `avx2`, `fma` and `f16c`.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// With those of `Avx2`, and `avx512f`, `avx512bw`, `avx512dq` and `avx512vl`.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Isa {
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Level::Portable))
    }

    /// Every set that this CPU runs, the slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let faster = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
            [avx2.then_some(Level::Avx2), avx512.then_some(Level::Avx512)]
        };
        #[cfg(target_arch = "aarch64")]
        let faster = [std::arch::is_aarch64_feature_detected!("neon").then_some(Level::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let faster = [None];
        std::iter::once(Level::Portable).chain(faster.into_iter().flatten()).map(Self)
    }

    /// Every name that [`Self::name`] can return, on any CPU.
    pub const NAMES: [&str; 4] = ["avx512", "avx2", "neon", "portable"];

    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
        }
    }

    pub fn level(self) -> Level {
        self.0
    }

    /// Runs `work` as code compiled for this instruction set.
    ///
    /// `work` and all that it calls must be `#[inline(always)]`. A function that is not inlined is compiled for the
    /// baseline CPU, and is then correct but slow.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            // SAFETY: `available` creates `Level::Avx2` only after it has detected AVX2, FMA and F16C.
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => unsafe { with_avx2(work) },
            // SAFETY: `available` creates `Level::Avx512` only after it has detected all seven features that
            // `with_avx512` enables.
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => unsafe { with_avx512(work) },
            _ => work(),
        }
    }
}

/// Calls `work` in a function of its own that may use the features of [`Level::Avx2`].
#[cfg(target_arch = "x86_64")]
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Calls `work` in a function of its own that may use the features of [`Level::Avx512`].
#[cfg(target_arch = "x86_64")]
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")]
pub(super) fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}
