//! Tests `max_pool2d` and `avg_pool2d` against a direct reference.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{ErrorKind, Pool};

use crate::kit::*;
use crate::reduce::search_values;

/// A pooling op's options, with the references as its methods.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub ceil_mode: bool,
    pub count_padding: bool,
}

/// The input's shape, and the window's size, stride and padding.
#[rustfmt::skip]
const SIZES: [([usize; 4], [[usize; 2]; 3]); 15] = [
    ([2, 3, 7, 5], [[2, 2], [2, 2], [0, 0]]),
    ([1, 1, 1, 1], [[1, 1], [1, 1], [0, 0]]),
    ([0, 2, 4, 4], [[2, 2], [2, 2], [0, 0]]),
    ([1, 2, 1, 2], [[3, 3], [1, 1], [1, 1]]),
    ([1, 2, 3, 3], [[2, 2], [2, 2], [1, 1]]),
    ([1, 2, 5, 6], [[1, 1], [3, 2], [0, 0]]),
    ([2, 2, 9, 10], [[3, 2], [2, 3], [1, 0]]),
    ([1, 3, 8, 11], [[5, 4], [3, 3], [2, 2]]),
    ([1, 4, 16, 16], [[3, 3], [2, 2], [1, 1]]),
    ([1, 17, 15, 17], [[3, 3], [1, 1], [1, 1]]),
    ([1, 2, 33, 64], [[2, 2], [2, 2], [0, 0]]),
    ([2, 65, 7, 7], [[7, 7], [7, 7], [0, 0]]),
    ([1, 1, 2, 1025], [[1, 3], [1, 1], [0, 1]]),
    ([1, 2, 65, 63], [[65, 63], [1, 1], [0, 0]]),
    ([1, 1, 260, 261], [[260, 260], [1, 1], [0, 0]]),
];

pub fn register(suite: &mut Suite) {
    conform(suite, "max_pool2d", SIZES, |case, (shape, window)| {
        let (values, window) = case.note(|rng| (search_values(rng, 0), Window::random(*window, rng)));
        let x = case.input(shape, values)?;
        case.check(|| x.tensor.max_pool2d(window.options()), || window.largest(&x))
    });
    conform(suite, "avg_pool2d", SIZES, |case, (shape, window)| {
        let window = case.note(|rng| Window::random(*window, rng));
        let x = case.input(shape, Values::SPIKED)?;
        case.check(|| x.tensor.avg_pool2d(window.options()), || window.average(&x))
    });
    tests_on!(suite, Target::ALL;
        a_pool_strides_by_its_size_and_counts_padding_by_default,
        the_average_of_a_large_window_of_equal_values_does_not_drift,
    );
    tests!(suite; windows_that_do_not_fit_are_named);
}

impl Window {
    fn random([size, stride, padding]: [[usize; 2]; 3], rng: &mut Rng) -> Window {
        Window { size, stride, padding, ceil_mode: rng.one_in(2), count_padding: rng.one_in(2) }
    }

    fn options(self) -> Pool {
        let pool = Pool::new(self.size).stride(self.stride).padding(self.padding);
        pool.ceil_mode(self.ceil_mode).count_padding(self.count_padding)
    }

    /// The windows along one axis, in padded coordinates.
    fn spans(self, axis: usize, len: usize) -> Vec<std::ops::Range<usize>> {
        let (size, stride, padding) = (self.size[axis], self.stride[axis], self.padding[axis]);
        let padded = len + 2 * padding;
        let last = if self.ceil_mode { (padded - size).div_ceil(stride) } else { (padded - size) / stride };
        // No window may start in the padding at the end.
        let starts = (0..=last).map(|i| i * stride).filter(|&start| start < len + padding);
        starts.map(|start| start..(start + size).min(padded)).collect()
    }

    /// Calls `pool` for each window, with the window's elements that are inside the image, and its size including
    /// padding.
    fn each(self, x: &Array, pool: impl Fn(&[Num], usize) -> Want) -> Expected {
        let spans = [0, 1].map(|axis| self.spans(axis, x.shape[2 + axis]));
        Array::from_fn(x.dtype, &[x.shape[0], x.shape[1], spans[0].len(), spans[1].len()], |index| {
            let span = |axis: usize| spans[axis][index[2 + axis]].clone();
            let inside = |axis: usize| {
                span(axis).map(move |i| i.wrapping_sub(self.padding[axis])).filter(move |&i| i < x.shape[2 + axis])
            };
            let row = |row| inside(1).map(move |column| x.at(&[index[0], index[1], row, column]));
            pool(&inside(0).flat_map(row).collect::<Vec<_>>(), span(0).len() * span(1).len())
        })
    }

    pub fn largest(self, x: &Array) -> Expected {
        self.each(x, |own, _| Want::either_zero(own.iter().copied().fold(own[0], Num::maximum)))
    }

    pub fn average(self, x: &Array) -> Expected {
        self.each(x, |own, with_padding| {
            let count = if self.count_padding { with_padding } else { own.len() } as f64;
            let sum = Sum::of(own.iter().map(|x| x.float()));
            Want::scaled(sum.total() / count, sum.magnitude / count)
        })
    }
}

fn a_pool_strides_by_its_size_and_counts_padding_by_default(target: Target) -> Outcome {
    let x = ones(&[1, 1, 2, 4], &target.open()?)?;
    assert_values(&x.avg_pool2d(Pool::new(2).padding(1))?, &[0.25, 0.5, 0.25, 0.25, 0.5, 0.25], 0.0)
}

/// Equal terms round the same way each time, so their errors add up where random ones cancel.
fn the_average_of_a_large_window_of_equal_values_does_not_drift(target: Target) -> Outcome {
    let value = f64::from(0.1_f32);
    let x = ones(&[1, 1, 1024, 1024], &target.open()?)?.mul(value)?;
    let tolerance = 16.0 * f64::from(f32::EPSILON) * value;
    assert_values(&x.avg_pool2d(Pool::new(1024))?, &[value], tolerance)
}

fn windows_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape};
    let device = Target::Cpu.open()?;
    let x = ones(&[1, 2, 5, 5], &device)?;
    refuses(x.max_pool2d(Pool::new(7)), Shape, "max_pool2d", &["7", "5"]);
    refuses(x.max_pool2d(Pool::new(0)), InvalidArgument, "max_pool2d", &["0"]);
    refuses(x.avg_pool2d(Pool::new(2).stride(0)), InvalidArgument, "avg_pool2d", &["stride"]);
    refuses(x.max_pool2d(Pool::new(2).padding(3)), InvalidArgument, "max_pool2d", &["padding", "3"]);
    refuses(ones(&[5, 5], &device)?.avg_pool2d(Pool::new(2)), Shape, "avg_pool2d", &["[5, 5]"]);
    assert!(x.max_pool2d(Pool::new(usize::MAX).padding(usize::MAX / 2)).is_err());
    Ok(())
}
