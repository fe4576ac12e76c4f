//! Tests 1-D and 2-D convolutions and transposed convolutions against a direct reference in f64.

use test_support::{Outcome, Suite, Target, tests, tests_on};
use wgtensor::{Conv, DType, Device, ErrorKind, Tensor};

use crate::kit::*;

/// A convolution's options, each as `[height, width]`.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
    /// Used by transposed convolutions only.
    pub output_padding: [usize; 2],
}

/// The input's NCHW shape, the number of output channels, the filter's height and width, and the options.
type Size = ([usize; 4], usize, [usize; 2], Geometry);

const PLAIN: Geometry =
    Geometry { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1, output_padding: [0; 2] };
pub const SAME: Geometry = Geometry { padding: [1; 2], ..PLAIN };

#[rustfmt::skip]
const SIZES: [Size; 24] = [
    ([2, 3, 5, 7], 4, [3, 2], PLAIN),
    ([1, 1, 1, 1], 1, [1, 1], PLAIN),
    ([0, 2, 4, 4], 3, [3, 3], SAME),
    ([1, 2, 3, 3], 2, [3, 3], PLAIN),
    ([1, 3, 2, 2], 5, [3, 3], SAME),
    ([1, 2, 9, 9], 3, [2, 2], Geometry { padding: [3, 4], ..PLAIN }),
    ([2, 3, 9, 11], 5, [3, 3], Geometry { stride: [2, 3], output_padding: [1, 2], ..SAME }),
    ([1, 2, 10, 11], 3, [3, 2], Geometry { dilation: [2, 3], padding: [1, 3], ..PLAIN }),
    ([1, 2, 8, 9], 2, [2, 3], Geometry { stride: [3, 2], dilation: [2, 2], output_padding: [0, 1], ..SAME }),
    ([1, 3, 20, 20], 16, [7, 7], Geometry { stride: [2, 2], padding: [3, 3], ..PLAIN }),
    ([1, 3, 16, 16], 8, [4, 4], Geometry { stride: [4, 4], ..PLAIN }),
    ([1, 16, 8, 8], 16, [3, 3], SAME),
    ([2, 17, 5, 13], 15, [3, 3], SAME),
    ([1, 32, 7, 9], 65, [1, 1], PLAIN),
    ([2, 33, 8, 8], 31, [1, 1], Geometry { stride: [2, 2], ..PLAIN }),
    ([1, 64, 4, 4], 64, [3, 3], SAME),
    ([1, 513, 3, 3], 3, [3, 3], PLAIN),
    ([1, 2, 1, 1025], 4, [1, 5], Geometry { padding: [0, 2], ..PLAIN }),
    ([1, 1, 33, 31], 1, [5, 5], SAME),
    ([2, 6, 6, 5], 9, [3, 3], Geometry { groups: 3, ..SAME }),
    ([1, 32, 5, 5], 34, [1, 1], Geometry { groups: 2, ..PLAIN }),
    ([2, 17, 9, 33], 17, [3, 3], Geometry { groups: 17, ..SAME }),
    ([1, 8, 16, 16], 8, [5, 5], Geometry { groups: 8, stride: [2, 2], padding: [2, 2], ..PLAIN }),
    ([1, 3, 7, 8], 6, [3, 3], Geometry { groups: 3, dilation: [2, 2], ..SAME }),
];

pub fn register(suite: &mut Suite) {
    conform(suite, "conv1d", SIZES, |case, size| check(case, *size, 1, false));
    conform(suite, "conv2d", SIZES, |case, size| check(case, *size, 2, false));
    conform(suite, "conv_transpose1d", SIZES, |case, size| check(case, *size, 1, true));
    conform(suite, "conv_transpose2d", SIZES, |case, size| check(case, *size, 2, true));
    tests_on!(suite, Target::ALL;
        the_identity_filter_gives_its_input_beside_huge_values,
        an_error_follows_the_window_and_not_its_neighbours,
        a_depthwise_filter_multiplies_its_padding,
        an_infinite_weight_times_zero_padding_gives_nan,
        an_infinite_weight_of_a_transposed_convolution_meets_only_inputs,
    );
    tests!(suite; kernels_that_do_not_fit_are_named);
}

/// Tests one size with `axes` spatial axes. A 1-D convolution uses the size's width, and is checked as an image of
/// height 1.
fn check(
    case: &mut Case,
    (mut shape, outputs, mut kernel, mut geometry): Size,
    axes: usize,
    transposed: bool,
) -> Outcome {
    if axes == 1 {
        (shape[2], kernel[0]) = (1, 1);
        (geometry.padding[0], geometry.output_padding[0]) = (0, 0);
    }
    if !transposed {
        geometry.output_padding = [0; 2];
    }
    let Geometry { stride, padding, dilation, groups, output_padding } = geometry;
    let channels = if transposed { [shape[1], outputs / groups] } else { [outputs, shape[1] / groups] };
    let weight_shape = [channels[0], channels[1], kernel[0], kernel[1]];
    let given = |shape: [usize; 4]| [&shape[..2], &shape[4 - axes..]].concat();
    let x = case.input(&given(shape), Values::SPIKED)?;
    let weight = case.input(&given(weight_shape), Values::FINITE)?;
    let bias = case.sometimes(|case| case.input(&[outputs], Values::FINITE))?;

    let op = || {
        let options = Conv::default().groups(groups);
        let options = match axes {
            1 => {
                options.stride(stride[1]).padding([padding[1]]).dilation(dilation[1]).output_padding(output_padding[1])
            }
            _ => options.stride(stride).padding(padding).dilation(dilation).output_padding(output_padding),
        };
        let (x, weight, bias) = (&x.tensor, &weight.tensor, bias.as_ref().map(|bias| &bias.tensor));
        match (axes, transposed) {
            (1, false) => x.conv1d(weight, bias, options),
            (1, true) => x.conv_transpose1d(weight, bias, options),
            (_, false) => x.conv2d(weight, bias, options),
            (_, true) => x.conv_transpose2d(weight, bias, options),
        }
    };
    case.check(op, || {
        let (x, weight) = (x.array.clone().reshaped(&shape), weight.array.clone().reshaped(&weight_shape));
        let y = reference(&x, &weight, bias.as_deref(), geometry, transposed);
        let shape = given(y.shape[..].try_into().expect("an image"));
        y.reshaped(&shape)
    })
}

/// The reference for both `conv2d` and `conv_transpose2d`.
///
/// Both connect the same pairs of pixels, in opposite directions. The loop visits the side that steps by `stride` (the
/// output, or the input if `transposed`), and each filter tap gives a pixel of the other side. Only the ordinary
/// convolution multiplies its zero padding, which matters when a weight is infinite.
pub fn reference(x: &Array, weight: &Array, bias: Option<&Array>, geometry: Geometry, transposed: bool) -> Expected {
    let Geometry { stride, padding, dilation, groups, output_padding } = geometry;
    let length = |axis: usize| {
        let (input, span) = (x.shape[2 + axis], dilation[axis] * (weight.shape[2 + axis] - 1) + 1);
        if transposed {
            (input - 1) * stride[axis] + span + output_padding[axis] - 2 * padding[axis]
        } else {
            (input + 2 * padding[axis] - span) / stride[axis] + 1
        }
    };
    let outputs = if transposed { weight.shape[1] * groups } else { weight.shape[0] };
    let mut sums = Array::from_fn(x.dtype, &[x.shape[0], outputs, length(0), length(1)], |index| {
        Sum::of(bias.map(|bias| bias.values[index[1]].float()))
    });
    let (strided, dense) =
        if transposed { (x.shape.clone(), sums.shape.clone()) } else { (sums.shape.clone(), x.shape.clone()) };
    for_each_index(&strided, &mut |at| {
        let first_channel = at[1] / (strided[1] / groups) * weight.shape[1];
        for_each_index(&weight.shape[1..], &mut |tap| {
            let reach = |axis: usize| {
                (at[2 + axis] * stride[axis] + tap[1 + axis] * dilation[axis]).wrapping_sub(padding[axis])
            };
            let other = [at[0], first_channel + tap[0], reach(0), reach(1)];
            let is_inside = other[2] < dense[2] && other[3] < dense[3];
            if is_inside || !transposed {
                let (from, to) = if transposed { (at, &other[..]) } else { (&other[..], at) };
                let (value, place) = (if is_inside { x.at(from) } else { Num::Float(0.0) }, sums.position(to));
                sums.values[place].add_product(value, weight.at(&[at[1], tap[0], tap[1], tap[2]]));
            }
        });
    });
    sums.map(x.dtype, |sum| sum.want(x.dtype))
}

fn floats(shape: &[usize], mut value: impl FnMut(&[usize]) -> f64) -> Array {
    Array::from_fn(DType::F32, shape, |index| DType::F32.fit(Num::Float(value(index))))
}

/// The same image on the device, with its channels last in memory.
fn channels_last(x: &Array, device: &Device) -> Outcome<Tensor> {
    Ok(x.permuted(&[0, 2, 3, 1]).upload(device)?.permute([0, 3, 1, 2])?)
}

fn the_identity_filter_gives_its_input_beside_huge_values(target: Target) -> Outcome {
    let (device, mut rng) = (target.open()?, Rng::seeded("identity"));
    let x = floats(&[1, 32, 16, 16], |at| match at[1..] {
        [0, ..] | [1, 5, 6] => 1e5,
        _ => rng.between(-1.0, 1.0).max(0.0),
    });
    let identity = floats(&[32, 32, 3, 3], |at| f64::from(at[0] == at[1] && at[2..] == [1, 1]));
    let y = x.upload(&device)?.conv2d(&identity.upload(&device)?, None, Conv::default().padding(1))?;
    assert_within("the identity", &y, &x.map(x.dtype, Want::either_zero), 0.0)
}

/// On the CPU these sizes use Winograd's method, which mixes the inputs of neighbouring windows. Each output's error
/// must still be within 128 epsilons of its own window's terms, as `docs/ops.md` promises.
fn an_error_follows_the_window_and_not_its_neighbours(target: Target) -> Outcome {
    /// Gives the factor by which the random weight or input at this index is multiplied.
    type Factor = fn(&[usize], &mut Rng) -> f64;
    let (one, spanning): (Factor, Factor) = (|_, _| 1.0, |_, rng| rng.between(-20.0, 20.0).exp2());
    let outlier: Factor = |at, _| if at[1..] == [3, 6, 6] { 1e6 } else { 1.0 };
    let cases: [(&str, Factor, Factor); 6] = [
        ("pruned at random", |_, rng| f64::from(rng.one_in(20)), |_, rng| f64::from(rng.one_in(3))),
        ("one pruned tap", |at, _| f64::from(at != [7, 3, 0, 0]), outlier),
        ("a pruned channel", |at, _| f64::from(at[1] != 3), outlier),
        ("inputs of many magnitudes", one, spanning),
        ("both of many magnitudes", spanning, spanning),
        (
            "a huge channel with tiny weights",
            |at, _| if at[1] == 0 { 1e-5 } else { 1.0 },
            |at, _| match at[1..] {
                [0, ..] | [1, 5, 6] => 1e5,
                _ => 1.0,
            },
        ),
    ];
    let device = target.open()?;
    for (what, weight_factor, input_factor) in cases {
        let mut rng = Rng::seeded(what);
        let weight = floats(&[16, 32, 3, 3], |at| weight_factor(at, &mut rng) * rng.between(-1.0, 1.0));
        let x = floats(&[1, 32, 12, 12], |at| input_factor(at, &mut rng) * rng.between(-1.0, 1.0));
        let (expected, x, weight) =
            (reference(&x, &weight, None, SAME, false), x.upload(&device)?, weight.upload(&device)?);
        // Three runs cover the CPU's cache of packed weights: before the weight is cached, while it is added, and
        // after.
        for _ in 0..3 {
            assert_within(what, &x.conv2d(&weight, None, Conv::default().padding(1))?, &expected, 128.0)?;
        }
    }
    Ok(())
}

fn a_depthwise_filter_multiplies_its_padding(target: Target) -> Outcome {
    let device = target.open()?;
    let weight = floats(&[16, 1, 3, 3], |at| if at == [0; 4] { f64::INFINITY } else { 1.0 }).upload(&device)?;
    let x = channels_last(&floats(&[1, 16, 2, 2], |_| 1.0), &device)?;
    let y = x.conv2d(&weight, None, Conv::default().groups(16).padding(1))?;
    assert_values(&y.narrow(1, 0, 2)?, &[f64::NAN, f64::NAN, f64::NAN, f64::INFINITY, 4.0, 4.0, 4.0, 4.0], 0.0)
}

fn an_infinite_weight_times_zero_padding_gives_nan(target: Target) -> Outcome {
    // Channels, filters and groups, chosen to reach the CPU's planar, depthwise, direct and Winograd kernels, and both
    // shaders.
    let sizes = [[3, 2, 1], [3, 3, 3], [17, 17, 17], [3, 17, 1], [32, 32, 1]];
    check_infinite_weights(target, &sizes, &[SAME, Geometry { stride: [2, 1], dilation: [1, 2], ..SAME }], false)
}

fn an_infinite_weight_of_a_transposed_convolution_meets_only_inputs(target: Target) -> Outcome {
    let geometries = [PLAIN, Geometry { stride: [2, 3], dilation: [1, 2], output_padding: [1, 0], ..SAME }];
    check_infinite_weights(target, &[[3, 2, 1], [3, 3, 3], [3, 17, 1], [64, 40, 1]], &geometries, true)
}

/// Checks convolutions whose first and last weights are infinite, on images with channels first and with channels last.
fn check_infinite_weights(target: Target, sizes: &[[usize; 3]], geometries: &[Geometry], transposed: bool) -> Outcome {
    let (device, mut rng) = (target.open()?, Rng::seeded("infinite weights"));
    for (&[channels, filters, groups], &geometry) in
        sizes.iter().flat_map(|size| geometries.iter().map(move |g| (size, g)))
    {
        let shape = if transposed { [channels, filters / groups, 3, 3] } else { [filters, channels / groups, 3, 3] };
        let mut weight = floats(&shape, |_| rng.between(-1.0, 1.0));
        let last = weight.values.len() - 1;
        (weight.values[0], weight.values[last]) = (Num::Float(f64::INFINITY), Num::Float(f64::NEG_INFINITY));
        // A zero in the image times an infinite weight must give NaN, so no kernel may skip zeros.
        let x = floats(&[2, channels, 8, 8], |at| if at == [1, 0, 3, 4] { 0.0 } else { rng.between(-1.0, 1.0) });
        let expected = reference(&x, &weight, None, Geometry { groups, ..geometry }, transposed);
        let Geometry { stride, padding, dilation, output_padding, .. } = geometry;
        let options = Conv::default().groups(groups).stride(stride).padding(padding).dilation(dilation);
        let convolve = if transposed { Tensor::conv_transpose2d } else { Tensor::conv2d };
        for x in [x.upload(&device)?, channels_last(&x, &device)?] {
            let y = convolve(&x, &weight.upload(&device)?, None, options.clone().output_padding(output_padding))?;
            assert_within(&format!("{shape:?} {geometry:?}"), &y, &expected, Contract::of("conv2d").tolerance)?;
        }
    }
    Ok(())
}

fn kernels_that_do_not_fit_are_named() -> Outcome {
    use ErrorKind::{InvalidArgument, Shape};
    let device = Target::Cpu.open()?;
    let of = |shape: &[usize]| ones(shape, &device);
    let (x, weight, plain) = (of(&[1, 4, 5, 5])?, of(&[6, 4, 3, 3])?, Conv::default);
    let conv = |weight: &Tensor, options| x.conv2d(weight, None, options);
    refuses(conv(&of(&[6, 3, 3, 3])?, plain()), Shape, "conv2d", &["[1, 4, 5, 5]", "[6, 3, 3, 3]"]);
    refuses(conv(&of(&[6, 4, 7, 7])?, plain()), Shape, "conv2d", &["5", "7"]);
    refuses(conv(&of(&[6, 4, 3])?, plain()), Shape, "conv2d", &["[6, 4, 3]"]);
    refuses(conv(&of(&[6, 1, 3, 3])?, plain().groups(4)), Shape, "conv2d", &["6", "4"]);
    refuses(conv(&weight.cast(DType::F64)?, plain()), ErrorKind::DType, "conv2d", &["F32", "F64"]);
    refuses(conv(&weight, plain().stride(0)), InvalidArgument, "conv2d", &["stride"]);
    refuses(conv(&weight, plain().dilation([1, 0])), InvalidArgument, "conv2d", &["dilation"]);
    refuses(conv(&weight, plain().groups(0)), InvalidArgument, "conv2d", &["group", "0"]);
    refuses(x.conv2d(&weight, Some(&of(&[5])?), plain()), Shape, "conv2d", &["[5]", "6"]);
    refuses(x.conv1d(&weight, None, plain()), Shape, "conv1d", &["[1, 4, 5, 5]"]);
    let transposed = |options| x.conv_transpose2d(&of(&[4, 2, 3, 3])?, None, options);
    refuses(transposed(plain().output_padding(1)), InvalidArgument, "conv_transpose2d", &["output_padding"]);
    refuses(transposed(plain().padding(4)), Shape, "conv_transpose2d", &["4"]);
    for huge in [plain().padding(usize::MAX), plain().padding(1 << 31), plain().dilation(usize::MAX)] {
        assert!(conv(&weight, huge).is_err());
    }
    assert!(transposed(plain().stride(usize::MAX)).is_err());
    Ok(())
}
