//! A scalar operation as the interpreter runs it: on one value, or on many lanes in a loop that vectorises.

use crate::backend::cpu::isa::Isa;

/// Lanes go through loops this many at a time: one AVX-512 vector, and no remainder.
pub(super) const CHUNK: usize = 16;

pub(super) struct LaneOp {
    pub one: fn([u64; 3]) -> u64,
    /// # Safety
    /// The output and each `Source::Lanes` must hold `chunks * CHUNK` values of their types.
    pub many: unsafe fn(isa: Isa, output: *mut u32, sources: &[Source; 3], chunks: usize, ahead: Ahead),
    pub rule: Rule,
}

/// What the op does to arguments that are uniform or affine in the lane, so that it need not visit the lanes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    None,
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    ShiftLeft,
    /// The unsigned ops of these names.
    Divide,
    Remainder,
    ShiftRight,
    BitAnd,
    MinOrMax,
    Order,
    Equality,
    /// The Bool op for which this argument decides the result.
    DecidedBy(u64),
    /// The arguments are the value if false, the value if true, and the condition.
    Select,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Uniform(u64),
    Lanes(*const u32),
}

/// What a loop prefetches: from `first`, `step` words further with each chunk.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub first: *const u32,
    pub step: usize,
}

/// A type that a register holds. A Bool is a `u32` that is 0 or 1, and `()` is an argument that an op lacks.
pub(super) trait Lane: Copy + Default {
    fn from_bits(bits: u64) -> Self;
    fn to_bits(self) -> u64;
}

macro_rules! lanes {
    ($($lane:ty: |$bits:ident| $from:expr, |$value:ident| $to:expr;)*) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn from_bits($bits: u64) -> Self {
                $from
            }
            #[inline(always)]
            fn to_bits(self) -> u64 {
                let $value = self;
                $to
            }
        }
    )*};
}
lanes! {
    (): |_bits| (), |_value| 0;
    u32: |bits| bits as u32, |value| value.into();
    i32: |bits| bits as i32, |value| (value as u32).into();
    u64: |bits| bits, |value| value;
    f32: |bits| f32::from_bits(bits as u32), |value| f32::to_bits(value).into();
    f64: |bits| f64::from_bits(bits), |value| f64::to_bits(value);
}

pub(super) trait Function {
    type A: Lane;
    type B: Lane;
    type C: Lane;
    type Result: Lane;
    fn apply(a: Self::A, b: Self::B, c: Self::C) -> Self::Result;
}

impl LaneOp {
    pub const fn of<F: Function>(rule: Rule) -> Self {
        Self { one: one::<F>, many: many::<F>, rule }
    }
}

fn one<F: Function>([a, b, c]: [u64; 3]) -> u64 {
    F::apply(Lane::from_bits(a), Lane::from_bits(b), Lane::from_bits(c)).to_bits()
}

/// Reads chunks of a source. A uniform one is a single chunk read over and over, so one loop serves every mix.
struct Chunks<T> {
    next: *const [T; CHUNK],
    step: usize,
}

impl<T: Lane> Chunks<T> {
    #[inline(always)]
    fn new(source: Source, spare: &mut [T; CHUNK]) -> Self {
        match source {
            Source::Lanes(first) => Self { next: first.cast(), step: 1 },
            Source::Uniform(bits) => {
                *spare = [T::from_bits(bits); CHUNK];
                Self { next: spare, step: 0 }
            }
        }
    }

    /// # Safety
    /// The source must have another chunk.
    #[inline(always)]
    unsafe fn take(&mut self) -> [T; CHUNK] {
        // SAFETY: the caller's promise.
        let chunk = unsafe { self.next.read_unaligned() };
        self.next = self.next.wrapping_add(self.step);
        chunk
    }
}

/// Any address will do: a prefetch never faults.
#[inline(always)]
fn prefetch(_address: *const u32) {
    // SAFETY: every x86-64 CPU has the instruction, and it reads nothing.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

unsafe fn many<F: Function>(isa: Isa, output: *mut u32, &[a, b, c]: &[Source; 3], chunks: usize, ahead: Ahead) {
    isa.vectorize(
        #[inline(always)]
        move || {
            let (has_b, has_c) = (size_of::<F::B>() > 0, size_of::<F::C>() > 0);
            // SAFETY: the caller's promise.
            unsafe {
                // The first arm is the same loop, compiled with its numbers in registers. That is the commonest mix.
                match (b, if has_c { c } else { b }) {
                    (b @ Source::Uniform(_), c @ Source::Uniform(_)) if has_b => {
                        each_chunk::<F>(output, [a, b, c], chunks, ahead)
                    }
                    _ => each_chunk::<F>(output, [a, b, c], chunks, ahead),
                }
            }
        },
    );
}

#[inline(always)]
unsafe fn each_chunk<F: Function>(output: *mut u32, [a, b, c]: [Source; 3], chunks: usize, ahead: Ahead) {
    let mut spare = ([F::A::default(); CHUNK], [F::B::default(); CHUNK], [F::C::default(); CHUNK]);
    let (mut a, mut b, mut c) =
        (Chunks::new(a, &mut spare.0), Chunks::new(b, &mut spare.1), Chunks::new(c, &mut spare.2));
    let mut output = output.cast::<[F::Result; CHUNK]>();
    for chunk in 0..chunks {
        prefetch(ahead.first.wrapping_add(chunk * ahead.step));
        // SAFETY: the caller promises `chunks` chunks in each.
        let (a, b, c) = unsafe { (a.take(), b.take(), c.take()) };
        let mut results = [F::Result::default(); CHUNK];
        for lane in 0..CHUNK {
            results[lane] = F::apply(a[lane], b[lane], c[lane]);
        }
        // SAFETY: as above.
        unsafe { output.write_unaligned(results) };
        output = output.wrapping_add(1);
    }
}

/// A `&'static LaneOp` from what looks like a typed closure of one to three arguments, with an optional [`Rule`] first.
macro_rules! lane_op {
    (|$($rest:tt)*) => {
        lane_op!(Rule::None, |$($rest)*)
    };
    ($rule:expr, |$a:ident: $A:ty| -> $R:ty $body:block) => {
        lane_op!($rule, |$a: $A, _b: (), _c: ()| -> $R $body)
    };
    ($rule:expr, |$a:ident: $A:ty, $b:ident: $B:ty| -> $R:ty $body:block) => {
        lane_op!($rule, |$a: $A, $b: $B, _c: ()| -> $R $body)
    };
    ($rule:expr, |$a:ident: $A:ty, $b:ident: $B:ty, $c:ident: $C:ty| -> $R:ty $body:block) => {{
        struct This;
        impl $crate::backend::cpu::interp::lane_op::Function for This {
            type A = $A;
            type B = $B;
            type C = $C;
            type Result = $R;
            #[inline(always)]
            fn apply($a: $A, $b: $B, $c: $C) -> $R $body
        }
        static OP: LaneOp = LaneOp::of::<This>($rule);
        &OP
    }};
}
pub(super) use lane_op;
