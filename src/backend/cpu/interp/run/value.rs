//! What a register holds at run time, and how an op is applied to it in the cheapest way that its form allows.
//!
//! An op on uniform values runs once. An op on affine values often has an affine or uniform result, which its [`Rule`]
//! finds in constant time. Only the remaining cases loop over the lanes, into a slab from a free list.

use std::cell::Cell;
use std::rc::Rc;

use super::prefetch::Prefetcher;
use crate::backend::cpu::interp::lane_op::{CHUNK, LaneOp, Operand, Rule};
use crate::backend::cpu::interp::program::Native;
use crate::backend::cpu::interp::{MAX_LANES, operators};
use crate::backend::cpu::isa::Isa;

/// Room for every lane to be an `f64`.
pub(super) const SLAB_WORDS: usize = 2 * MAX_LANES;

/// The storage for a register's lanes.
#[repr(align(64))]
pub(super) struct Slab(pub [u32; SLAB_WORDS]);

static LANE_NUMBERS: Slab = {
    let mut numbers = [0; SLAB_WORDS];
    let mut lane = 0;
    while lane < MAX_LANES {
        numbers[lane] = lane as u32;
        lane += 1;
    }
    Slab(numbers)
};

/// A base and a stride, packed in 64 bits. With every payload that small, a `Value` is passed in two CPU registers.
#[derive(Clone, Copy)]
pub(super) struct Affine(u64);

impl Affine {
    pub fn base_and_stride(self) -> (u32, u32) {
        (self.0 as u32, (self.0 >> 32) as u32)
    }
}

#[derive(Clone)]
pub(super) enum Value {
    /// The same in every lane.
    Uniform(u64),
    /// `base + lane * stride`, wrapping. Index arithmetic stays in this form, so that a load can see that its lanes are
    /// adjacent.
    Affine(Affine),
    /// One value for each lane. The slab is shared, so copying a register copies no lanes.
    Lanes(Rc<Slab>),
    /// `SLAB_WORDS` words of a buffer that the launch only reads, used in place.
    View(*const u32),
}

impl Value {
    pub fn affine(base: u32, stride: u32) -> Self {
        if stride == 0 {
            Self::Uniform(base.into())
        } else {
            Self::Affine(Affine(u64::from(stride) << 32 | u64::from(base)))
        }
    }

    /// The base and stride of a uniform or affine 32-bit value.
    fn as_affine(&self) -> Option<(u32, u32)> {
        match *self {
            Self::Uniform(bits) => Some((bits as u32, 0)),
            Self::Affine(affine) => Some(affine.base_and_stride()),
            _ => None,
        }
    }

    /// The lanes' words, if the value is stored as an array.
    pub fn words(&self) -> Option<&[u32; SLAB_WORDS]> {
        match self {
            Self::Lanes(slab) => Some(&slab.0),
            // SAFETY: `LaneExecutor::load` makes a view only of `SLAB_WORDS` aligned words inside a read-only region,
            // and the region outlives the machine that holds the view.
            Self::View(first) => Some(unsafe { &*first.cast() }),
            _ => None,
        }
    }

    /// The value as an argument of a lane loop, or `None` if it is affine and must be materialised first.
    #[inline(always)]
    pub fn source(&self) -> Option<Operand> {
        match self {
            &Self::Uniform(bits) => Some(Operand::Uniform(bits)),
            _ => self.words().map(|words| Operand::Lanes(words.as_ptr())),
        }
    }

    /// The bits of one lane. `wide` says that the register holds `f64`s.
    pub fn lane(&self, lane: usize, wide: bool) -> u64 {
        match (self, self.words()) {
            (_, Some(words)) if wide => u64::from(words[2 * lane + 1]) << 32 | u64::from(words[2 * lane]),
            (_, Some(words)) => words[lane].into(),
            (&Self::Affine(affine), _) => {
                let (base, stride) = affine.base_and_stride();
                base.wrapping_add(stride.wrapping_mul(lane as u32)).into()
            }
            (&Self::Uniform(bits), _) => bits,
            _ => 0,
        }
    }
}

thread_local! {
    /// Free slabs, which are kept between launches so that a steady loop of ops allocates none.
    static SPARE: Cell<Vec<Rc<Slab>>> = const { Cell::new(Vec::new()) };
}

/// Applies ops to the lanes of the current batch. It holds no register, only what ops need: the batch's size, the
/// instruction set, and the free slabs.
pub(super) struct LaneExecutor {
    pub isa: Isa,
    /// The number of lanes in the batch, active or not.
    pub count: usize,
    /// Slabs that nothing else refers to. The last one freed is reused first, while it is still in the cache.
    free: Vec<Rc<Slab>>,
    pub prefetcher: Prefetcher,
}

impl Drop for LaneExecutor {
    fn drop(&mut self) {
        // This fails only on a thread that is exiting, which has no further use for the slabs.
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.free)));
    }
}

impl LaneExecutor {
    pub fn new(isa: Isa, count: usize) -> Self {
        Self { isa, count, free: SPARE.try_with(Cell::take).unwrap_or_default(), prefetcher: Prefetcher::default() }
    }

    pub fn chunks(&self) -> usize {
        self.count.div_ceil(CHUNK)
    }

    /// Makes a value in a free slab, which `write` fills. The slab starts with whatever it last held.
    #[inline(always)]
    pub fn fill(&mut self, write: impl FnOnce(&mut [u32; SLAB_WORDS])) -> Value {
        let mut slab = self.free.pop().unwrap_or_else(new_slab);
        if let Some(Slab(words)) = Rc::get_mut(&mut slab) {
            write(words);
        }
        Value::Lanes(slab)
    }

    /// Makes a value by calling `bits_of` for each lane.
    pub fn collect(&mut self, wide: bool, mut bits_of: impl FnMut(usize) -> u64) -> Value {
        let count = self.count;
        self.fill(|words| {
            for lane in 0..count {
                let bits = bits_of(lane);
                match wide {
                    true => (words[2 * lane], words[2 * lane + 1]) = (bits as u32, (bits >> 32) as u32),
                    false => words[lane] = bits as u32,
                }
            }
        })
    }

    /// Drops a value, and keeps its slab for reuse if nothing else refers to it.
    #[inline(always)]
    pub fn recycle(&mut self, value: Value) {
        if let Value::Lanes(slab) = value
            && Rc::strong_count(&slab) == 1
        {
            self.free.push(slab);
        }
    }

    /// The same 32-bit value, stored as an array, so that [`Value::words`] returns it.
    pub fn materialize(&mut self, value: &Value) -> Value {
        let Some((base, stride)) = value.as_affine() else {
            return value.clone();
        };
        let sources =
            [Operand::Lanes(LANE_NUMBERS.0.as_ptr()), Operand::Uniform(stride.into()), Operand::Uniform(base.into())];
        self.run(operators::MULTIPLY_ADD, sources)
    }

    #[inline(always)]
    fn run(&mut self, op: &LaneOp, sources: [Operand; 3]) -> Value {
        let (isa, chunks, prefetch) = (self.isa, self.chunks(), self.prefetcher.next(LANE_NUMBERS.0.as_ptr()));
        // SAFETY: the output is a slab, and each source is uniform, a slab or a view. Those hold `MAX_LANES` values of
        // any type, and `MAX_LANES` is a multiple of `CHUNK` that no batch exceeds.
        self.fill(|words| unsafe { (op.many)(isa, words.as_mut_ptr(), &sources, chunks, prefetch) })
    }

    /// Computes `op` for every lane. An op with fewer than three arguments ignores the rest, which may be any values.
    #[inline(always)]
    pub fn apply_inline(&mut self, op: &LaneOp, arguments: [&Value; 3]) -> Value {
        if let [&Value::Uniform(a), &Value::Uniform(b), &Value::Uniform(c)] = arguments {
            return Value::Uniform((op.one)([a, b, c]));
        }
        if op.rule != Rule::None
            && let Some(value) = self.shortcut(op, arguments)
        {
            return value;
        }
        match [arguments[0].source(), arguments[1].source(), arguments[2].source()] {
            [Some(a), Some(b), Some(c)] => self.run(op, [a, b, c]),
            _ => self.apply_materialized(op, arguments),
        }
    }

    #[inline(never)]
    pub fn apply(&mut self, op: &LaneOp, arguments: [&Value; 3]) -> Value {
        self.apply_inline(op, arguments)
    }

    /// Applies a tuned function of one `f32`. A uniform argument goes through it too, as one chunk, to get the same
    /// bits.
    pub fn call(&mut self, function: Native, argument: &Value) -> Value {
        let is_uniform = matches!(argument, Value::Uniform(_));
        let len = if is_uniform { CHUNK } else { self.chunks() * CHUNK };
        let input = self.materialize(argument);
        let output = self.fill(|words| {
            if let Some(input) = input.words() {
                // SAFETY: both arrays have `SLAB_WORDS` words, more than `len`, which is a multiple of 16. The backend
                // chose the function for an instruction set that it detected.
                unsafe { function(input.as_ptr().cast(), words.as_mut_ptr().cast(), len) }
            }
        });
        self.recycle(input);
        if !is_uniform {
            return output;
        }
        let bits = output.lane(0, false);
        self.recycle(output);
        Value::Uniform(bits)
    }

    /// Materialises one affine argument, in every place where it is passed, and applies the op again.
    fn apply_materialized(&mut self, op: &LaneOp, arguments: [&Value; 3]) -> Value {
        let affine = arguments.into_iter().find(|value| matches!(value, Value::Affine(_))).unwrap_or(arguments[0]);
        let array = self.materialize(affine);
        let result = self.apply(op, arguments.map(|value| if std::ptr::eq(value, affine) { &array } else { value }));
        self.recycle(array);
        result
    }

    /// The result, if the op's rule gives it without a loop over the lanes.
    #[inline(always)]
    fn shortcut(&self, op: &LaneOp, [a, b, c]: [&Value; 3]) -> Option<Value> {
        match (op.rule, a, b, c) {
            (Rule::Select, _, _, &Value::Uniform(condition)) => {
                return Some(if condition == 0 { a } else { b }.clone());
            }
            (Rule::DecidedBy(decisive), known @ &Value::Uniform(bits), other, _)
            | (Rule::DecidedBy(decisive), other, known @ &Value::Uniform(bits), _) => {
                return Some(if bits == decisive { known } else { other }.clone());
            }
            (Rule::Add | Rule::Subtract, _, Value::Uniform(0), _) | (Rule::Multiply, _, Value::Uniform(1), _) => {
                return Some(a.clone());
            }
            _ => {}
        }
        // From here on, `a` and `b` are each a base and a stride.
        let (a, b) = (a.as_affine()?, b.as_affine()?);
        let at = |a: u32, b: u32| (op.one)([a.into(), b.into(), 0]) as u32;
        match op.rule {
            Rule::Add => Some(Value::affine(a.0.wrapping_add(b.0), a.1.wrapping_add(b.1))),
            Rule::Subtract => Some(Value::affine(a.0.wrapping_sub(b.0), a.1.wrapping_sub(b.1))),
            Rule::Multiply | Rule::ShiftLeft if b.1 == 0 => Some(Value::affine(at(a.0, b.0), at(a.1, b.0))),
            Rule::MultiplyAdd if a.1 == 0 || b.1 == 0 => {
                let (c, stride) = (c.as_affine()?, a.0.wrapping_mul(b.1) | a.1.wrapping_mul(b.0));
                Some(Value::affine(a.0.wrapping_mul(b.0).wrapping_add(c.0), stride.wrapping_add(c.1)))
            }
            Rule::Multiply if a.1 == 0 => Some(Value::affine(at(a.0, b.0), at(a.0, b.1))),
            // The difference of two affine values that do not wrap is affine, so an order that holds in the first and
            // the last lane holds in all between.
            Rule::Order | Rule::MinOrMax | Rule::Equality => {
                let ends = (self.last(a)?, self.last(b)?);
                let (first, last) = (at(a.0, b.0), at(ends.0, ends.1));
                match op.rule {
                    Rule::Order => (first == last).then(|| Value::affine(first, 0)),
                    Rule::Equality => (a.0.cmp(&b.0) == ends.0.cmp(&ends.1)).then(|| Value::affine(first, 0)),
                    _ if (first, last) == (a.0, ends.0) => Some(Value::affine(a.0, a.1)),
                    _ => ((first, last) == (b.0, ends.1)).then(|| Value::affine(b.0, b.1)),
                }
            }
            _ if b.1 != 0 => None,
            Rule::Divide => self.divide(a, b.0).map(|(quotient, _)| quotient),
            Rule::Remainder => self.divide(a, b.0).map(|(_, remainder)| remainder),
            Rule::ShiftRight => self.divide(a, 1 << (b.0 % 32)).map(|(quotient, _)| quotient),
            Rule::BitAnd if b.0.wrapping_add(1).is_power_of_two() => {
                self.divide(a, b.0 + 1).map(|(_, remainder)| remainder)
            }
            _ => None,
        }
    }

    /// An affine value's last lane, or `None` if the value wraps before that.
    fn last(&self, (base, stride): (u32, u32)) -> Option<u32> {
        u32::try_from(i64::from(base) + i64::from(stride as i32) * (self.count as i64 - 1)).ok()
    }

    /// The quotient and remainder of an affine value, if both are affine: either the quotient is the same in every
    /// lane, or the divisor divides the stride.
    fn divide(&self, (base, stride): (u32, u32), divisor: u32) -> Option<(Value, Value)> {
        let (quotient, last) = (base.checked_div(divisor)?, self.last((base, stride))?);
        if quotient == last / divisor {
            Some((Value::affine(quotient, 0), Value::affine(base % divisor, stride)))
        } else if last > base && stride % divisor == 0 {
            Some((Value::affine(quotient, stride / divisor), Value::affine(base % divisor, 0)))
        } else {
            None
        }
    }
}

#[cold]
fn new_slab() -> Rc<Slab> {
    Rc::new(Slab([0; SLAB_WORDS]))
}
