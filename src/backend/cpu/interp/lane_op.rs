//! A scalar operation as the interpreter runs it: on one value, or on many lanes in a loop that vectorises.
//!
//! [`lane_op!`] builds both forms from one definition, so constant folding and execution cannot disagree.

use bytemuck::{Pod, Zeroable};

use crate::backend::cpu::isa::Isa;

/// The number of lanes that a loop handles in each iteration: one AVX-512 vector of 32-bit values. Loops have no
/// remainder, and compute the unused lanes of the last chunk too.
pub(super) const CHUNK: usize = 16;

pub(super) struct LaneOp {
    /// Applies the op to the bits of one lane's arguments.
    pub one: fn([u64; 3]) -> u64,
    /// Applies the op to `chunks` chunks of lanes, and meanwhile prefetches `ahead`.
    ///
    /// # Safety
    /// `output` must be writable, and each `Operand::Lanes` readable, for `chunks * CHUNK` values of its type.
    pub many: unsafe fn(isa: Isa, output: *mut u32, sources: &[Operand; 3], chunks: usize, ahead: Prefetch),
    pub rule: Rule,
}

/// The algebra of an op. It lets the compiler simplify the op, and lets the machine compute it on uniform or affine
/// arguments without a loop over the lanes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rule {
    /// The op has no shortcut.
    None,
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    ShiftLeft,
    /// This and the next five are ops on `u32`, though `Equality` also serves `i32`.
    Divide,
    Remainder,
    ShiftRight,
    BitAnd,
    MinOrMax,
    /// `<`, `<=`, `>` or `>=`.
    Order,
    Equality,
    /// A Bool op that short-circuits: if either argument has this value, so has the result.
    DecidedBy(u64),
    /// The arguments are the value if false, the value if true, and the condition.
    Select,
}

/// An argument of a loop: the bits that every lane has, or the address of an array of lanes.
#[derive(Clone, Copy)]
pub(super) enum Operand {
    Uniform(u64),
    Lanes(*const u32),
}

/// The memory that a loop prefetches: at `first`, and `stride` words further with each chunk.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    pub first: *const u32,
    pub stride: usize,
}

/// The value in the low bits of `bits`.
#[inline(always)]
fn from_bits<T: Pod>(bits: u64) -> T {
    bytemuck::pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

/// The scalar definition of an op, which [`lane_op!`] implements on a type of its own for each op.
///
/// A Bool is a `u32` that is 0 or 1, and `()` is an argument that the op lacks.
pub(super) trait Function {
    type A: Pod;
    type B: Pod;
    type C: Pod;
    type Result: Pod;
    fn apply(a: Self::A, b: Self::B, c: Self::C) -> Self::Result;
}

impl LaneOp {
    pub const fn of<F: Function>(rule: Rule) -> Self {
        Self { one: one::<F>, many: many::<F>, rule }
    }
}

fn one<F: Function>([a, b, c]: [u64; 3]) -> u64 {
    let (result, mut bytes) = (F::apply(from_bits(a), from_bits(b), from_bits(c)), [0; 8]);
    bytes[..size_of::<F::Result>()].copy_from_slice(bytemuck::bytes_of(&result));
    u64::from_le_bytes(bytes)
}

/// Reads chunks of a source. A uniform one is a single chunk read over and over, so one loop serves every mix.
struct Chunks<T> {
    next: *const [T; CHUNK],
    stride: usize,
}

impl<T: Pod> Chunks<T> {
    #[inline(always)]
    fn new(source: Operand, broadcast: &mut [T; CHUNK]) -> Self {
        match source {
            Operand::Lanes(first) => Self { next: first.cast(), stride: 1 },
            Operand::Uniform(bits) => {
                *broadcast = [from_bits(bits); CHUNK];
                Self { next: broadcast, stride: 0 }
            }
        }
    }

    /// # Safety
    /// A `Operand::Lanes` must have another readable chunk, and the `broadcast` given to [`Self::new`] must still be
    /// alive.
    #[inline(always)]
    unsafe fn take(&mut self) -> [T; CHUNK] {
        // SAFETY: `next` points to the source's next chunk or to `broadcast`, and the caller promises that it is
        // readable.
        let chunk = unsafe { self.next.read_unaligned() };
        self.next = self.next.wrapping_add(self.stride);
        chunk
    }
}

/// Hints that `_address` will be read soon. Any address will do, since a prefetch never faults.
#[inline(always)]
fn prefetch(_address: *const u32) {
    // SAFETY: the instruction is part of SSE, which every x86-64 CPU has, and it does not access the address.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// # Safety
/// `output` must be writable, and each `Operand::Lanes` readable, for `chunks * CHUNK` values of its type.
unsafe fn many<F: Function>(isa: Isa, output: *mut u32, &[a, b, c]: &[Operand; 3], chunks: usize, ahead: Prefetch) {
    isa.vectorize(
        #[inline(always)]
        move || {
            let (has_b, has_c) = (size_of::<F::B>() > 0, size_of::<F::C>() > 0);
            // SAFETY: both arms pass on this function's pointers and `chunks`. `b` replaces `c` only if the op has no
            // third argument, and then zero bytes are read from it.
            unsafe {
                // The arms are the same loop. The first is specialised for uniform `b` and `c`, the commonest mix, so
                // that they stay in machine registers.
                match (b, if has_c { c } else { b }) {
                    (b @ Operand::Uniform(_), c @ Operand::Uniform(_)) if has_b => {
                        each_chunk::<F>(output, [a, b, c], chunks, ahead)
                    }
                    _ => each_chunk::<F>(output, [a, b, c], chunks, ahead),
                }
            }
        },
    );
}

/// # Safety
/// `output` must be writable, and each `Operand::Lanes` readable, for `chunks * CHUNK` values of its type.
#[inline(always)]
unsafe fn each_chunk<F: Function>(output: *mut u32, [a, b, c]: [Operand; 3], chunks: usize, ahead: Prefetch) {
    let mut broadcast = ([F::A::zeroed(); CHUNK], [F::B::zeroed(); CHUNK], [F::C::zeroed(); CHUNK]);
    let (mut a, mut b, mut c) =
        (Chunks::new(a, &mut broadcast.0), Chunks::new(b, &mut broadcast.1), Chunks::new(c, &mut broadcast.2));
    let mut output = output.cast::<[F::Result; CHUNK]>();
    for chunk in 0..chunks {
        prefetch(ahead.first.wrapping_add(chunk * ahead.stride));
        // SAFETY: each source has `chunks` chunks, of which fewer have been taken, and `broadcast` outlives the loop.
        let (a, b, c) = unsafe { (a.take(), b.take(), c.take()) };
        let mut results = [F::Result::zeroed(); CHUNK];
        for lane in 0..CHUNK {
            results[lane] = F::apply(a[lane], b[lane], c[lane]);
        }
        // SAFETY: `output` has room for `chunks` chunks, and has advanced by only `chunk` of them.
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
