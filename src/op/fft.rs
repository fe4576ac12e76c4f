//! The discrete Fourier transform of F32 or F64 lines of any length. `shaders/fft.wgsl` describes the algorithm.

use super::limits::memory_work;
use super::shader::{ShaderFile, shader_file};
use super::{Kind, Op, Plan, ShaderLaunch, Slot, Spec};
use crate::Result;
use crate::error::ensure;
use crate::layout::{Walk, checked_shape};

static FILE: ShaderFile = shader_file!("fft.wgsl");

const GROUP: usize = 128;
/// The radices that have a pass, in the order in which they are tried.
const RADICES: [usize; 5] = [4, 2, 3, 5, 7];
/// The shader's integer arithmetic on angles holds up to this length.
const MAX_LEN: usize = 1 << 26;

/// The op has one input. A real line is the last axis, and a complex one is the last two, of which the second is 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fft {
    /// The length of the signal.
    pub len: usize,
    /// Whether it goes from the spectrum to the signal, and so divides by `len`.
    pub is_inverse: bool,
    /// Whether the signal is real. Its spectrum then holds only the first `len / 2 + 1` frequencies.
    pub is_real: bool,
}

impl Fft {
    /// The shapes of one line of the input and of the output.
    pub fn line_shapes(self) -> [Vec<usize>; 2] {
        let signal = if self.is_real { vec![self.len] } else { vec![self.len, 2] };
        let spectrum = vec![if self.is_real { self.len / 2 + 1 } else { self.len }, 2];
        if self.is_inverse { [spectrum, signal] } else { [signal, spectrum] }
    }

    pub fn into_op(self, name: &'static str, x: &Spec) -> Result<Op> {
        let (len, shape) = (self.len, x.shape());
        ensure!((1..=MAX_LEN).contains(&len), Shape, "{name}: the length is {len}, and must be from 1 to {MAX_LEN}");
        let [input, output] = self.line_shapes();
        ensure!(shape.ends_with(&input), Shape, "{name}: for a length of {len}, {shape:?} must end with {input:?}");
        let batch = &shape[..shape.len() - input.len()];
        checked_shape(name, &[batch.iter().product::<usize>() + 1, self.padded_len(), 2])?;
        let output = Spec::dense(x.dtype, checked_shape(name, &[batch, &output].concat())?);
        Ok(Op::new(name, [x.clone()], [output], Kind::Fft(self)))
    }

    /// The walk over the input's lines, the stride along a line, and that from a real part to its imaginary part.
    pub fn lines(self, x: &Spec) -> (Walk, [isize; 2]) {
        let axis = x.layout.rank() - self.line_shapes()[0].len();
        let strides = [axis, axis + 1].map(|axis| x.layout.strides.get(axis).copied().unwrap_or(0));
        (Walk::new(&[&x.layout.select(0..axis)]), strides)
    }

    /// The length that the passes transform. Bluestein's algorithm needs one that holds a convolution of two lines.
    fn padded_len(self) -> usize {
        let has_passes = radices(self.len).product::<usize>() == self.len;
        if has_passes { self.len } else { (2 * self.len - 1).next_power_of_two() }
    }

    pub(super) fn lower(&self, op: &Op, plan: &mut Plan) {
        let (dtype, padded, (walk, [stride, part_stride])) =
            (op.inputs[0].dtype, self.padded_len(), self.lines(&op.inputs[0]));
        let (lines, chirps) = (walk.len(), padded != self.len);
        let with_filter = lines + usize::from(chirps);
        let step = |entry, [from, to]: [Slot; 2], count: usize, span: usize| {
            let launch =
                ShaderLaunch::new(&FILE, entry).element(dtype).input("x", from, dtype).output("out", to, dtype);
            let launch = [count, self.len, padded, lines, span].into_iter().fold(launch, ShaderLaunch::param);
            let work = 16 * memory_work(with_filter * padded);
            launch.param(stride).param(part_stride).param_walk(&walk).groups(count.div_ceil(GROUP), work)
        };
        let with_flags = |launch: ShaderLaunch| {
            launch.flag("REAL", self.is_real).flag("INVERSE", self.is_inverse).flag("CHIRPS", chirps)
        };

        // Each launch reads the first of these and writes the second, and they then change places.
        let mut buffers = [(); 2].map(|()| plan.temporary(dtype, 2 * with_filter * padded));
        plan.push(with_flags(step("fft_load", [Slot::Input(0), buffers[0]], with_filter * padded, 0)));
        let transform = |plan: &mut Plan, buffers: &mut [Slot; 2], lines: usize| {
            let mut span = 1;
            for radix in radices(padded) {
                plan.push(step("fft_pass", *buffers, lines * padded / radix, span).constant("RADIX", radix));
                buffers.reverse();
                span *= radix;
            }
        };
        transform(plan, &mut buffers, with_filter);
        if chirps {
            plan.push(step("fft_filter", buffers, lines * padded, 0));
            buffers.reverse();
            transform(plan, &mut buffers, lines);
        }
        let results = self.line_shapes()[1][0];
        plan.push(with_flags(step("fft_store", [buffers[0], Slot::Output(0)], lines * results, results)));
    }
}

/// The factors of `len` that have a pass. Their product is less than `len` if it has another prime factor.
fn radices(mut len: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        RADICES.into_iter().find(|&radix| len.is_multiple_of(radix)).inspect(|radix| len /= radix)
    })
}
