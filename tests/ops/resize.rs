//! Tests `resize` against a reference that follows the conventions of PyTorch's `interpolate`.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{ErrorKind, Resize};

use crate::kit::*;

/// The options of a bilinear or bicubic resize, with the reference as its methods.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub cubic: bool,
    pub antialias: bool,
    pub align_corners: bool,
}

/// The input's NCHW shape, and the output's height and width.
#[rustfmt::skip]
const SIZES: [([usize; 4], [usize; 2]); 14] = [
    ([2, 3, 5, 7], [8, 4]), ([1, 1, 1, 1], [1, 1]), ([0, 2, 3, 3], [4, 4]), ([1, 2, 1, 1], [3, 5]),
    ([1, 2, 6, 5], [1, 1]), ([1, 2, 4, 5], [4, 5]), ([1, 2, 4, 5], [4, 9]), ([1, 3, 8, 8], [16, 16]),
    ([1, 3, 32, 32], [16, 16]), ([1, 1, 15, 17], [33, 31]), ([1, 2, 65, 63], [7, 10]), ([1, 17, 3, 2], [5, 7]),
    ([1, 1, 2, 257], [3, 1025]), ([1, 1, 270, 270], [2, 1]),
];

pub fn register(suite: &mut Suite) {
    conform_as(suite, "resize", "to_the_nearest_conforms", SIZES, |case, &(shape, size)| {
        let x = case.input(&shape, Values::Any)?;
        case.check(|| x.tensor.resize(size, Resize::nearest()), || nearest(&x, size))
    });
    let filters =
        (0..8).map(|bits| Filter { cubic: bits & 1 != 0, antialias: bits & 2 != 0, align_corners: bits & 4 != 0 });
    let sizes = filters.flat_map(|filter| SIZES.map(|size| (size, filter)));
    conform(suite, "resize", Vec::from_iter(sizes), |case, &((shape, size), filter)| {
        let x = case.input(&shape, Values::FINITE)?;
        case.check(|| x.tensor.resize(size, filter.options()), || filter.apply(&x, size))
    });
    tests_on!(suite, Target::ALL; an_infinity_does_not_spread_along_an_axis_that_keeps_its_size);
    tests!(suite; images_that_cannot_be_resized_are_refused);
}

pub fn nearest(x: &Array, size: [usize; 2]) -> Array {
    x.rearranged(&[x.shape[0], x.shape[1], size[0], size[1]], |index| {
        (2..4).for_each(|axis| index[axis] = index[axis] * x.shape[axis] / size[axis - 2]);
    })
}

impl Filter {
    fn options(self) -> Resize {
        let mode = if self.cubic { Resize::bicubic() } else { Resize::bilinear() };
        mode.antialias(self.antialias).align_corners(self.align_corners)
    }

    /// The triangle filter, or Keys' cubic filter. PyTorch uses a = -0.75 for the cubic, and Pillow's -0.5 when it
    /// antialiases.
    fn weight(self, distance: f64) -> f64 {
        let (t, a) = (distance.abs(), if self.antialias { -0.5 } else { -0.75 });
        match t {
            _ if !self.cubic => (1.0 - t).max(0.0),
            ..1.0 => ((a + 2.0) * t - (a + 3.0)) * t * t + 1.0,
            ..2.0 => a * (((t - 5.0) * t + 8.0) * t - 4.0),
            _ => 0.0,
        }
    }

    /// The inputs and weights of output `i`, along an axis that goes from `from` to `to` pixels.
    fn taps(self, i: usize, from: usize, to: usize) -> Vec<(usize, f64)> {
        let ratio = match self.align_corners {
            true if to == 1 => 0.0,
            true => (from - 1) as f64 / (to - 1) as f64,
            false => from as f64 / to as f64,
        };
        let centre = (i as f64 + 0.5) * ratio - 0.5;
        if self.antialias {
            // The filter widens, and is cut at the borders. Aligned corners change only the ratio.
            let weights = (0..from).map(|j| self.weight((j as f64 - centre) / ratio.max(1.0)));
            let total: f64 = weights.clone().sum();
            return weights.map(|weight| weight / total).enumerate().filter(|tap| tap.1 != 0.0).collect();
        }
        let centre = if self.align_corners { i as f64 * ratio } else { centre };
        let near = (-1..=2).map(|step| centre.floor() + f64::from(step));
        near.map(|j| ((j as usize).min(from - 1), self.weight(j - centre))).collect()
    }

    pub fn apply(self, x: &Array, size: [usize; 2]) -> Expected {
        let taps =
            [0, 1].map(|axis| Vec::from_iter((0..size[axis]).map(|i| self.taps(i, x.shape[2 + axis], size[axis]))));
        let largest = x.values.iter().map(|x| x.float().abs()).fold(0.0, f64::max);
        Array::from_fn(x.dtype, &[x.shape[0], x.shape[1], size[0], size[1]], |index| {
            let row = |&(row, down): &(usize, f64)| {
                let pixel = move |column| x.at(&[index[0], index[1], row, column]).float();
                taps[1][index[3]].iter().map(move |&(column, across)| down * across * pixel(column))
            };
            Want::scaled(Sum::of(taps[0][index[2]].iter().flat_map(row)).total(), largest)
        })
    }
}

fn images_that_cannot_be_resized_are_refused() -> Outcome {
    let device = Target::Cpu.open()?;
    let resize = |shape: &[usize], size| ones(shape, &device)?.resize(size, Resize::bilinear());
    refuses(resize(&[5, 5], [2, 2]), ErrorKind::Shape, "resize", &["[5, 5]"]);
    refuses(resize(&[1, 1, 0, 5], [2, 2]), ErrorKind::Shape, "resize", &["[1, 1, 0, 5]"]);
    refuses(resize(&[1, 1, 5, 5], [1 << 16, 1 << 16]), ErrorKind::Unsupported, "resize", &["65536"]);
    Ok(())
}

fn an_infinity_does_not_spread_along_an_axis_that_keeps_its_size(target: Target) -> Outcome {
    let inf = f64::INFINITY;
    let x = vector(&[1.0, 3.0, f32::INFINITY, 4.0], &target.open()?)?.reshape([1, 1, 2, 2])?;
    assert_values(&x.resize([2, 2], Resize::bicubic())?, &[1.0, 3.0, inf, 4.0], 0.0)?;
    assert_values(&x.resize([2, 1], Resize::bilinear())?, &[2.0, inf], 0.0)?;
    let transposed = x.transpose(2, 3)?;
    assert_values(&transposed.resize([1, 2], Resize::bilinear())?, &[2.0, inf], 0.0)
}
