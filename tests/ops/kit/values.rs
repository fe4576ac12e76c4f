//! Seeded random inputs, with edge values such as NaN, infinities and the ends of each range mixed in.

use wgtensor::DType;

use super::{Array, DTypeRules, Num};

/// SplitMix64, written out so that no upgrade of a dependency changes the cases.
pub struct Rng(u64);

impl Rng {
    pub fn seeded(text: &str) -> Rng {
        Rng(text.bytes().fold(0, |seed, byte| Rng(seed ^ u64::from(byte)).bits()))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn permutation(&mut self, count: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..count).collect();
        (1..count).rev().for_each(|i| order.swap(i, self.below(i + 1)));
        order
    }

    /// `shape`, or half of the time a smaller one that broadcasts to it.
    pub fn broadcastable(&mut self, shape: &[usize]) -> Vec<usize> {
        if self.one_in(2) {
            return shape.to_vec();
        }
        let kept = &shape[self.below(shape.len() + 1) * self.below(2)..];
        kept.iter().map(|&size| self.pick(&[size, 1])).collect()
    }

    /// `axis` as an op's argument: at random either itself, or the negative number that means the same axis.
    pub fn axis(&mut self, axis: usize, rank: usize) -> isize {
        axis as isize - self.pick(&[0, rank as isize])
    }
}

/// The distributions of input values. Integers span their whole dtype unless a variant says otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    /// The whole range of the dtype, with many of its [`edges`].
    Any,
    /// Finite floats in this range.
    Between(f64, f64),
    /// As `Between`, but one array in three also has a few of NaN, ±inf and -0.
    Spiked(f64, f64),
    /// As `Spiked`, but for products: a float's magnitude is `exp(x)` with `|x|` below this bound, and integers are
    /// odd. A long product then neither overflows nor becomes zero.
    Factors(f64),
    /// A few of the [`edges`], each repeated many times, so that searches and sorts meet ties.
    Ties,
    /// Values with this truth value. Two arrays in three also have a few exceptions.
    Mostly(bool),
    /// Indices into an axis of this size, negative ones too.
    Indices(usize),
}

impl Values {
    pub const FINITE: Values = Values::Between(-2.0, 2.0);
    pub const SPIKED: Values = Values::Spiked(-2.0, 2.0);

    pub fn array(self, dtype: DType, shape: &[usize], rng: &mut Rng) -> Array {
        let mut edges = edges(dtype);
        if let Values::Ties = self {
            edges = (0..5).map(|_| rng.pick(&edges)).collect();
            edges.extend([-0.0, 0.0].map(Num::Float));
        }
        let mut array = Array::from_fn(dtype, shape, |_| dtype.fit(self.draw(dtype, &edges, rng)));
        let spikes = match self {
            Values::Spiked(..) | Values::Factors(_) if dtype.holds_floats() && rng.one_in(3) => {
                vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0]
            }
            Values::Mostly(true) if !rng.one_in(3) => vec![0.0, -0.0],
            Values::Mostly(false) if !rng.one_in(3) => vec![1.0, -256.0, 4294967296.0, f64::NAN],
            _ => vec![],
        };
        let len = array.values.len();
        if !spikes.is_empty() && len > 0 {
            for _ in 0..=rng.below(3) {
                let anywhere = rng.below(len);
                let position = rng.pick(&[0, len - 1, anywhere, anywhere]);
                array.values[position] = dtype.fit(Num::Float(rng.pick(&spikes)));
            }
        }
        array
    }

    fn draw(self, dtype: DType, edges: &[Num], rng: &mut Rng) -> Num {
        let sign = rng.pick(&[-1.0, 1.0]);
        match self {
            Values::Ties => rng.pick(edges),
            Values::Mostly(false) => Num::Float(0.0 * sign),
            Values::Mostly(true) => Num::Int(rng.pick(&[1, -1, 2, 128])),
            Values::Indices(size) => {
                let from_end = dtype != DType::U32 && sign < 0.0;
                Num::Int(rng.below(size) as i64 - if from_end { size as i64 } else { 0 })
            }
            Values::Factors(_) if !dtype.holds_floats() => Num::Int(rng.bits() as i64 | 1),
            _ if dtype == DType::Bool => (sign < 0.0).into(),
            Values::Any if rng.one_in(4) => rng.pick(edges),
            _ if !dtype.holds_floats() => Num::Int(rng.bits() as i64 >> rng.pick(&[0, 30, 48, 57, 61])),
            Values::Any => {
                let largest = f64::from(-dtype.format().expect("a float").1);
                let reach = rng.pick(&[1.0, 3.0, 7.0, 14.0, largest]);
                Num::Float(sign * rng.between(-reach, reach).exp2())
            }
            Values::Between(low, high) | Values::Spiked(low, high) => Num::Float(rng.between(low, high)),
            Values::Factors(spread) => Num::Float(sign * rng.between(-spread, spread).exp()),
        }
    }
}

/// The values at which ops have special cases: rounding ties, the limits of `exp`, and the ends of each dtype's range.
/// None is an f32 or f64 subnormal, which a device may flush to zero.
pub fn edges(dtype: DType) -> Vec<Num> {
    #[rustfmt::skip]
    const FLOATS: &[f64] = &[
        0.0, 1.0, 2.0, 3.0, 0.5, 1.5, 2.5, 0.49999997, 0.99999994, 1.0000001, 0.1, 1e-3, 1e-7, 1e-20,
        f32::MIN_POSITIVE as f64, std::f64::consts::FRAC_PI_2, std::f64::consts::PI, 10.0, 20.0, 88.5,
        89.2, 104.0, 127.5, 255.5, 256.0, 709.5, 710.2, 1e4, 65504.0, 65520.0, 8388609.0,
        2147483648.0, 4294967296.0, 9223372036854775808.0, 1e30, f32::MAX as f64, 1e300, f64::MAX,
        // These exceed an F16 tie and a BF16 tie by less than an f32 can hold, so they expose double rounding through
        // f32.
        1.000488281251, 1.003906250001, f64::INFINITY, f64::NAN,
    ];
    #[rustfmt::skip]
    const INTEGERS: &[i64] = &[
        0, 1, 2, 3, 7, 8, 31, 32, 33, 63, 64, 127, 128, 255, 256, 65535, 65536, 16777217, 16842753,
        (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, (1 << 53) + 1, (1 << 60) + (1 << 36) + 1,
        i64::MAX, i64::MIN,
    ];
    let both_signs: Vec<Num> = if dtype.holds_floats() {
        FLOATS.iter().flat_map(|&x| [x, -x]).map(Num::Float).collect()
    } else {
        INTEGERS.iter().flat_map(|&i| [i, i.wrapping_neg()]).map(Num::Int).collect()
    };
    let mut edges: Vec<Num> = Vec::new();
    for edge in both_signs.into_iter().map(|number| dtype.fit(number)) {
        if !edges.iter().any(|seen| seen.is_identical(edge)) {
            edges.push(edge);
        }
    }
    edges
}
