//! Softmax and normalisation of contiguous rows, each in a few sweeps while it is in cache.

use super::engine::{Engine, Workload, parts};
use super::math::exp_weight;
use super::matrix::{Matrix, Target};
use super::simd::{Vector, each_vector, with_vector};
use crate::Result;

/// An element's sweeps take about as long as this many multiply-adds.
const ELEMENT_COST: usize = 16;
/// So does the scalar work between a row's sweeps, counted in elements.
const ROW_OVERHEAD: usize = 128;
/// The vectors that each lane sums before it adds them to the row's total, which bounds the rounding error.
const SUM_VECTORS: usize = 64;

/// Rows of F32 to read, and a dense output for them.
pub(super) struct Rows<'a> {
    pub op: &'static str,
    pub count: usize,
    pub len: usize,
    /// Where each row starts.
    pub input: &'a (dyn Fn(usize) -> *const f32 + Sync),
    pub output: Target,
}

/// How to normalise a row. The weight and the bias are one row of F32 each.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    /// Whether the mean is taken off.
    pub centred: bool,
    pub eps: f32,
    pub weight: Option<Matrix>,
    pub bias: Option<Matrix>,
}

/// One row, and where the next is likely to be.
#[derive(Clone, Copy)]
struct Row {
    input: *const f32,
    output: *mut f32,
    len: usize,
    next: *const f32,
}

impl Rows<'_> {
    /// # Safety
    /// The rows and the output exist, and nothing else uses the output or writes the rows meanwhile.
    pub unsafe fn softmax(&self, engine: Engine, log: bool) -> Result<()> {
        // SAFETY: the contract is the same.
        let work = |row: Row| with_vector!(engine.isa, V => unsafe { row.softmax::<V>(log) });
        self.each(engine, &work)
    }

    /// # Safety
    /// As for [`Self::softmax`], and the weight and the bias are as long as a row.
    pub unsafe fn normalize(&self, engine: Engine, norm: &Norm) -> Result<()> {
        // SAFETY: the contract is the same.
        let work = |row: Row| with_vector!(engine.isa, V => unsafe { row.normalize::<V>(*norm) });
        self.each(engine, &work)
    }

    fn each(&self, engine: Engine, work: &(dyn Fn(Row) + Sync)) -> Result<()> {
        let load = Workload {
            op: self.op,
            units: self.count,
            unit_cost: (self.len + ROW_OVERHEAD).saturating_mul(ELEMENT_COST),
            scratch: 0,
        };
        engine.spread(load, &|units, _| {
            for rows in units {
                let mut input = (self.input)(rows.start);
                for row in rows {
                    let next = (self.input)((row + 1).min(self.count - 1));
                    work(Row { input, output: self.output.at(row, 0).start, len: self.len, next });
                    input = next;
                }
            }
        })
    }
}

impl Row {
    #[inline(always)]
    unsafe fn load<V: Vector>(self, at: usize, count: usize) -> V {
        // SAFETY: the caller stays within the row.
        unsafe { V::load_first(self.input.wrapping_add(at), count) }
    }

    /// The sums of both `terms` over the row's vectors, given their start and length.
    #[inline(always)]
    fn sums<V: Vector>(self, mut terms: impl FnMut(usize, usize) -> (V, V)) -> (f32, f32) {
        let zero = V::splat(0.0);
        let mut totals = (zero, zero);
        for block in parts(SUM_VECTORS * V::LANES, self.len) {
            let mut sums = (zero, zero);
            each_vector::<V>(
                block.len(),
                #[inline(always)]
                |at, count| {
                    let (first, second) = terms(block.start.wrapping_add(at), count);
                    sums = (sums.0 + first.first_or(count, 0.0), sums.1 + second.first_or(count, 0.0));
                },
            );
            totals = (totals.0 + sums.0, totals.1 + sums.1);
        }
        (totals.0.sum(), totals.1.sum())
    }

    /// A NaN need not be the greatest: it spoils the sum, and so the whole row, anyway.
    #[inline(always)]
    unsafe fn softmax<V: Vector>(self, log: bool) {
        // SAFETY: each sweep stays within the row.
        unsafe {
            let mut greatest = V::splat(f32::NEG_INFINITY);
            each_vector::<V>(
                self.len,
                #[inline(always)]
                |at, count| {
                    greatest = greatest.at_least(self.load::<V>(at, count).first_or(count, f32::NEG_INFINITY));
                },
            );
            let greatest = V::splat(greatest.greatest());
            let (sum, _) = self.sums(
                #[inline(always)]
                |at, count| {
                    V::prefetch(self.next.wrapping_add(at).cast());
                    let weight = exp_weight(self.load::<V>(at, count) - greatest);
                    weight.store_first(self.output.wrapping_add(at), count);
                    (weight, weight)
                },
            );
            let last_step = V::splat(if log { sum.ln() } else { sum.recip() });
            each_vector::<V>(
                self.len,
                #[inline(always)]
                |at, count| {
                    let output = self.output.wrapping_add(at);
                    let value = if log {
                        self.load::<V>(at, count) - greatest - last_step
                    } else {
                        V::load_first(output, count) * last_step
                    };
                    value.store_first(output, count);
                },
            );
        }
    }

    /// The means of the distance from `centre`, and of its square.
    #[inline(always)]
    unsafe fn moments<V: Vector>(self, centre: f32) -> (f32, f32) {
        let (sum, squares) = self.sums(
            #[inline(always)]
            |at, count| {
                // SAFETY: the sweep stays within the row.
                let distance = unsafe { self.load::<V>(at, count) } - V::splat(centre);
                (distance, distance * distance)
            },
        );
        (sum / self.len as f32, squares / self.len as f32)
    }

    /// As in the shader, the variance is summed around a first estimate of the mean, whose error the same sweep measures.
    #[inline(always)]
    unsafe fn normalize<V: Vector>(self, norm: Norm) {
        // SAFETY: each sweep stays within the row, which is as long as the weight and the bias.
        unsafe {
            let (mean, mean_square) = self.moments::<V>(0.0);
            let (centre, error, variance) = if norm.centred {
                let (error, spread) = self.moments::<V>(mean);
                let variance = spread - error * error;
                (mean, error, if variance < 0.0 { 0.0 } else { variance })
            } else {
                (0.0, 0.0, mean_square)
            };
            let scale = V::splat((variance + norm.eps).sqrt().recip());
            each_vector::<V>(
                self.len,
                #[inline(always)]
                |at, count| {
                    V::prefetch(self.next.wrapping_add(at).cast());
                    let mut value = (self.load::<V>(at, count) - V::splat(centre) - V::splat(error)) * scale;
                    if let Some(weight) = norm.weight {
                        value = value * weight.load::<V, f32>(0, at, count);
                    }
                    if let Some(bias) = norm.bias {
                        value = value + bias.load::<V, f32>(0, at, count);
                    }
                    value.store_first(self.output.wrapping_add(at), count);
                },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::matrix::Format;
    use super::super::testing::{Order, Stored, is_close, noise, on_every_engine};
    use super::*;

    const LENGTHS: [usize; 8] = [1, 3, 15, 16, 17, 100, 1025, 20_000];

    /// Plain rows, then rows far from 0, with infinities, and with NaN.
    fn inputs(len: usize) -> Vec<f32> {
        let changes: [fn(usize, f32) -> f32; 7] = [
            |_, x| 8.0 * x,
            |_, x| x + 20_000.0,
            |_, x| x - 90_000.0,
            |at, x| if at % 37 == 2 { x } else { f32::NEG_INFINITY },
            |_, _| f32::NEG_INFINITY,
            |at, x| if at == 0 { f32::INFINITY } else { x },
            |at, x| if at == 2 { f32::NAN } else { x },
        ];
        let values = noise(changes.len() * len, 1).into_iter().enumerate();
        values.map(|(at, x)| changes[at / len](at % len, x)).collect()
    }

    fn check(len: usize, atol: f64, op: impl Fn(&Rows, Engine) -> Result<()>, reference: impl Fn(&[f64]) -> Vec<f64>) {
        let input = inputs(len);
        let wide: Vec<_> = input.iter().copied().map(f64::from).collect();
        let expected: Vec<_> = wide.chunks(len).flat_map(reference).collect();
        let compute = |engine: Engine| {
            let mut output = vec![7.0; input.len()];
            let rows = Rows {
                op: "test",
                count: input.len() / len,
                len,
                input: &|row| input[row * len..].as_ptr(),
                output: Target::new(output.as_mut_ptr(), len),
            };
            op(&rows, engine).unwrap();
            output
        };
        on_every_engine(compute, |isa, actual| {
            for (at, (&actual, &expected)) in actual.iter().zip(&expected).enumerate() {
                let close = is_close(actual, expected, atol + 2e-6 * expected.abs());
                assert!(close, "{isa:?}, rows of {len}: element {at} is {actual}, not {expected}");
            }
        });
    }

    #[test]
    fn softmax_matches_its_definition_at_the_edges_too() {
        for len in LENGTHS {
            for (log, atol) in [(false, 0.0), (true, 1e-6)] {
                let reference = |row: &[f64]| {
                    let greatest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
                    let log_sum = row.iter().map(|x| (x - greatest).exp()).sum::<f64>().ln();
                    let logs = row.iter().map(|x| x - greatest - log_sum);
                    logs.map(|x| if log { x } else { x.exp() }).collect()
                };
                // SAFETY: `check` makes the rows.
                check(len, atol, |rows, engine| unsafe { rows.softmax(engine, log) }, reference);
            }
        }
    }

    #[test]
    fn norms_match_their_definitions_and_do_not_cancel() {
        for len in LENGTHS {
            for (centred, order) in [(true, Order::Rows), (true, Order::Scattered), (false, Order::Rows)] {
                let [weight, bias] = [2, 3].map(|seed| Stored::new([1, 1, len], order, Format::F32, seed));
                let norm =
                    Norm { centred, eps: 1e-5, weight: Some(weight.matrix(0)), bias: centred.then(|| bias.matrix(0)) };
                let reference = |row: &[f64]| {
                    let mean = if centred { row.iter().sum::<f64>() / len as f64 } else { 0.0 };
                    let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len as f64;
                    let value = |at| {
                        let bias = if centred { bias.get(0, 0, at) } else { 0.0 };
                        (row[at] - mean) / (variance + 1e-5).sqrt() * weight.get(0, 0, at) + bias
                    };
                    (0..len).map(value).collect()
                };
                // SAFETY: `check` makes the rows, and the weight and the bias are as long.
                check(len, 1e-6, |rows, engine| unsafe { rows.normalize(engine, &norm) }, reference);
            }
        }
    }
}
