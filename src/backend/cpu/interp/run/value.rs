//! What a register holds at run time, and applying an op to it in the cheapest way that its form allows.

use std::cell::Cell;
use std::rc::Rc;

use super::prefetch::Prefetcher;
use crate::backend::cpu::interp::lane_op::{CHUNK, LaneOp, Rule, Source};
use crate::backend::cpu::interp::program::Native;
use crate::backend::cpu::interp::{MAX_LANES, operators};
use crate::backend::cpu::isa::Isa;

/// Room for every lane to be an `f64`.
pub(super) const SLAB_WORDS: usize = 2 * MAX_LANES;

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

/// A base and a step in one word. With every payload one word, a `Value` travels in two machine registers.
#[derive(Clone, Copy)]
pub(super) struct Line(u64);

impl Line {
    pub fn parts(self) -> (u32, u32) {
        (self.0 as u32, (self.0 >> 32) as u32)
    }
}

#[derive(Clone)]
pub(super) enum Value {
    /// The same in every lane.
    Uniform(u64),
    /// `base + lane * step`, wrapping. Index arithmetic stays in this form, and a load at it is a slice.
    Affine(Line),
    /// Shared, so that copying a register copies no lanes.
    Lanes(Rc<Slab>),
    /// `SLAB_WORDS` words of a buffer that the launch only reads, used in place.
    View(*const u32),
}

impl Value {
    pub fn affine(base: u32, step: u32) -> Self {
        if step == 0 { Self::Uniform(base.into()) } else { Self::Affine(Line(u64::from(step) << 32 | u64::from(base))) }
    }

    fn line(&self) -> Option<(u32, u32)> {
        match *self {
            Self::Uniform(bits) => Some((bits as u32, 0)),
            Self::Affine(line) => Some(line.parts()),
            _ => None,
        }
    }

    /// The lanes' words, if they are written out.
    pub fn words(&self) -> Option<&[u32; SLAB_WORDS]> {
        match self {
            Self::Lanes(slab) => Some(&slab.0),
            // SAFETY: a view is only made of this many words, which nothing writes while registers exist.
            Self::View(first) => Some(unsafe { &*first.cast() }),
            _ => None,
        }
    }

    /// The value as a loop reads it, unless it has to be written out first.
    #[inline(always)]
    pub fn source(&self) -> Option<Source> {
        match self {
            &Self::Uniform(bits) => Some(Source::Uniform(bits)),
            _ => self.words().map(|words| Source::Lanes(words.as_ptr())),
        }
    }

    pub fn lane(&self, lane: usize, wide: bool) -> u64 {
        match (self, self.words()) {
            (_, Some(words)) if wide => u64::from(words[2 * lane + 1]) << 32 | u64::from(words[2 * lane]),
            (_, Some(words)) => words[lane].into(),
            (&Self::Affine(line), _) => line.parts().0.wrapping_add(line.parts().1.wrapping_mul(lane as u32)).into(),
            (&Self::Uniform(bits), _) => bits,
            _ => 0,
        }
    }
}

thread_local! {
    /// Slabs outlive a launch, so that a steady loop allocates none.
    static SPARE: Cell<Vec<Rc<Slab>>> = const { Cell::new(Vec::new()) };
}

/// Computes on the lanes of the current batch.
pub(super) struct Lanes {
    pub isa: Isa,
    pub count: usize,
    /// Unshared. The last one freed is reused first, while it is still in the cache.
    free: Vec<Rc<Slab>>,
    pub prefetcher: Prefetcher,
}

impl Drop for Lanes {
    fn drop(&mut self) {
        // A thread that is ending has no use for them.
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.free)));
    }
}

impl Lanes {
    pub fn new(isa: Isa, count: usize) -> Self {
        Self { isa, count, free: SPARE.try_with(Cell::take).unwrap_or_default(), prefetcher: Prefetcher::default() }
    }

    pub fn chunks(&self) -> usize {
        self.count.div_ceil(CHUNK)
    }

    /// New lanes, which `write` fills. They start with any content.
    #[inline(always)]
    pub fn fill(&mut self, write: impl FnOnce(&mut [u32; SLAB_WORDS])) -> Value {
        let mut slab = self.free.pop().unwrap_or_else(new_slab);
        if let Some(Slab(words)) = Rc::get_mut(&mut slab) {
            write(words);
        }
        Value::Lanes(slab)
    }

    /// New lanes from each one's bits.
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

    #[inline(always)]
    pub fn recycle(&mut self, value: Value) {
        if let Value::Lanes(slab) = value
            && Rc::strong_count(&slab) == 1
        {
            self.free.push(slab);
        }
    }

    /// The same 32-bit value, with [`Value::words`].
    pub fn spread(&mut self, value: &Value) -> Value {
        let Some((base, step)) = value.line() else {
            return value.clone();
        };
        let sources =
            [Source::Lanes(LANE_NUMBERS.0.as_ptr()), Source::Uniform(step.into()), Source::Uniform(base.into())];
        self.run(operators::MULTIPLY_ADD, sources)
    }

    #[inline(always)]
    fn run(&mut self, op: &LaneOp, sources: [Source; 3]) -> Value {
        let (isa, chunks, ahead) = (self.isa, self.chunks(), self.prefetcher.next(LANE_NUMBERS.0.as_ptr()));
        // SAFETY: slabs and views hold `MAX_LANES` values of any type, and a batch has no more lanes.
        self.fill(|words| unsafe { (op.many)(isa, words.as_mut_ptr(), &sources, chunks, ahead) })
    }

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
            _ => self.apply_spread(op, arguments),
        }
    }

    #[inline(never)]
    pub fn apply(&mut self, op: &LaneOp, arguments: [&Value; 3]) -> Value {
        self.apply_inline(op, arguments)
    }

    pub fn call(&mut self, function: Native, argument: &Value) -> Value {
        let is_uniform = matches!(argument, Value::Uniform(_));
        let len = if is_uniform { CHUNK } else { self.chunks() * CHUNK };
        let input = self.spread(argument);
        let output = self.fill(|words| {
            if let Some(input) = input.words() {
                // SAFETY: slabs and views hold more than `len` values, and the function is for this CPU.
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

    /// Writes out an affine argument, wherever it is passed, and tries again.
    fn apply_spread(&mut self, op: &LaneOp, arguments: [&Value; 3]) -> Value {
        let affine = arguments.into_iter().find(|value| matches!(value, Value::Affine(_))).unwrap_or(arguments[0]);
        let spread = self.spread(affine);
        let result = self.apply(op, arguments.map(|value| if std::ptr::eq(value, affine) { &spread } else { value }));
        self.recycle(spread);
        result
    }

    /// The result, where the op's rule gives it without visiting the lanes.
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
        let (a, b) = (a.line()?, b.line()?);
        let at = |a: u32, b: u32| (op.one)([a.into(), b.into(), 0]) as u32;
        match op.rule {
            Rule::Add => Some(Value::affine(a.0.wrapping_add(b.0), a.1.wrapping_add(b.1))),
            Rule::Subtract => Some(Value::affine(a.0.wrapping_sub(b.0), a.1.wrapping_sub(b.1))),
            Rule::Multiply | Rule::ShiftLeft if b.1 == 0 => Some(Value::affine(at(a.0, b.0), at(a.1, b.0))),
            Rule::MultiplyAdd if a.1 == 0 || b.1 == 0 => {
                let (c, step) = (c.line()?, a.0.wrapping_mul(b.1) | a.1.wrapping_mul(b.0));
                Some(Value::affine(a.0.wrapping_mul(b.0).wrapping_add(c.0), step.wrapping_add(c.1)))
            }
            Rule::Multiply if a.1 == 0 => Some(Value::affine(at(a.0, b.0), at(a.0, b.1))),
            // The difference of two lines that do not wrap is a line, so what holds at both ends holds between them.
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

    /// A line's value in the last lane, unless it wraps on the way.
    pub fn last(&self, (base, step): (u32, u32)) -> Option<u32> {
        u32::try_from(i64::from(base) + i64::from(step as i32) * (self.count as i64 - 1)).ok()
    }

    /// The quotient and remainder of a line, if both are lines.
    fn divide(&self, (base, step): (u32, u32), divisor: u32) -> Option<(Value, Value)> {
        let (quotient, last) = (base.checked_div(divisor)?, self.last((base, step))?);
        if quotient == last / divisor {
            Some((Value::affine(quotient, 0), Value::affine(base % divisor, step)))
        } else if last > base && step % divisor == 0 {
            Some((Value::affine(quotient, step / divisor), Value::affine(base % divisor, 0)))
        } else {
            None
        }
    }
}

#[cold]
fn new_slab() -> Rc<Slab> {
    Rc::new(Slab([0; SLAB_WORDS]))
}
