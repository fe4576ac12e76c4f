//! Shows on the mock driver that the tile kernels are taken, in each form and tile, and give the CPU's answers.

use ndarray::s;

use super::tests::{FLOATS, SHADER, check, layer, on_cuda, random};
use crate::DType::{BF16, F16, F32};
use crate::backend::cuda::mock::{calls_of, with_mock};
use crate::op::{Epilogue, Function, WindowAxis};
use crate::{Conv, Device, Result, Tensor};

const MATMUL: &str = "matmul_tiles";
const CONV: &str = "conv_tiles";

/// [`check`], after a first run in which the kernel may have its trial launch.
#[track_caller]
fn check_again(
    device: &Device,
    inputs: &[&Tensor],
    expected: &[&str],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<()> {
    let _ = op(&inputs.iter().map(|input| input.to_device(device)).collect::<Result<Vec<_>>>()?)?;
    check(device, inputs, expected, op)
}

/// A view of `[batch, spatial.., channels]` as a channels-last image.
fn image(pixels: &Tensor) -> Result<Tensor> {
    (1..pixels.rank() as isize - 1).rev().try_fold(pixels.clone(), |x, axis| x.transpose(axis, axis + 1))
}

#[test]
fn a_matmul_reads_each_order_of_operands_aligned_or_not() {
    on_cuda(false, |device| {
        for dtype in FLOATS {
            let (a, b) = (random(&[96, 96], dtype)?, random(&[97, 96], dtype)?);
            for (turns, start) in [([0, 0], 0), ([1, 1], 0), ([0, 1], 1), ([1, 0], 1)] {
                let view = |x: &Tensor, turn: isize, [rows, columns]: [usize; 2]| {
                    x.transpose(0, turn)?.narrow(0, start, rows - start)?.narrow(1, start, columns - start)
                };
                check_again(device, &[&a, &b], &[MATMUL], |x| {
                    view(&x[0], turns[0], [72, 88])?.matmul(&view(&x[1], turns[1], [88, 56])?)
                })?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_matmul_applies_its_epilogue_after_it_adds_up_its_splits() {
    on_cuda(false, |device| {
        for ([m, k, n], [a, b], launch) in
            [([9, 20, 13], [F32, BF16], "grid=2,"), ([9, 2050, 13], [F16, F16], "grid=4,")]
        {
            let inputs = [random(&[2, m, k], a)?, random(&[2, k, n], b)?, random(&[n], b)?, random(&[2, n, m], b)?];
            for activates_last in [false, true] {
                check_again(device, &inputs.each_ref(), &[launch], |x| layer(x, activates_last))?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_convolution_takes_any_geometry() {
    on_cuda(false, |device| {
        let axis = |kernel, stride, dilation, padding| WindowAxis { kernel, stride, dilation, padding };
        let (same, odd, long) = (axis(3, 1, 1, [1, 1]), axis(2, 3, 2, [0, 3]), axis(40, 2, 1, [45, 0]));
        // The input as `[batch, spatial.., channels]`, the filters, the groups and the window.
        let cases: [(&[usize], usize, usize, &[WindowAxis]); 5] = [
            (&[2, 7, 9, 16], 24, 1, &[same, odd]),
            (&[2, 6, 5, 24], 21, 3, &[odd, same]),
            (&[3, 50, 8], 8, 1, &[long]),
            (&[1, 4, 5, 6, 16], 16, 2, &[same, odd, same]),
            (&[2, 9, 9, 3], 8, 1, &[same, same]),
        ];
        for ((pixels, filters, groups, window), dtype) in cases.into_iter().flat_map(|case| [(case, F32), (case, F16)])
        {
            let (taps, channels) = (window.iter().map(|axis| axis.kernel), pixels[pixels.len() - 1] / groups);
            let weight = random(&Vec::from_iter([filters].into_iter().chain(taps).chain([channels])), dtype)?;
            let (x, bias) = (random(pixels, dtype)?, random(&[filters], dtype)?);
            let convolve = |x: &[Tensor], epilogue: Epilogue<&Tensor>| {
                image(&x[0])?.flip(2)?.conv_general("conv", &image(&x[1])?, window, groups, None, epilogue)
            };
            let mut shape = convolve(&[x.clone(), weight.clone()], Epilogue::NONE)?.shape().to_vec();
            shape[1..].rotate_left(1);
            check_again(device, &[&x, &weight, &bias, &random(&shape, dtype)?], &[CONV], |x| {
                let (bias, residual, activation) = (x[2].flip(0)?, image(&x[3])?, Some(Function::find("relu", F32)?));
                let epilogue =
                    Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: true };
                let y = convolve(x, epilogue)?;
                // Reading the result in its own order takes no launch.
                (1..y.rank() as isize - 1).try_fold(y, |y, axis| y.transpose(axis, axis + 1))
            })?;
        }
        Ok(())
    });
}

#[test]
fn a_convolution_copies_operands_to_channels_last_and_keeps_the_filters() {
    on_cuda(false, |device| {
        let launches = |x: &Tensor, weight: &Tensor| {
            let (_, calls) = calls_of(|| x.conv2d(weight, None, Conv::default()))?;
            assert!(calls.last().is_some_and(|call| call.contains(CONV)), "{calls:?}");
            Ok::<_, crate::Error>(calls.iter().filter(|call| call.contains(SHADER)).count())
        };
        let (x, weight) =
            (random(&[1, 8, 8, 8], F32)?.to_device(device)?, random(&[8, 8, 3, 3], F32)?.to_device(device)?);
        let pixels = image(&x)?;
        assert_eq!([launches(&pixels, &weight)?, launches(&pixels, &weight)?, launches(&pixels, &weight)?], [1, 1, 0]);
        assert_eq!(launches(&x, &weight)?, 1);
        // Three channels are gathered in place, in the order of the filters.
        assert_eq!(launches(&x.slice(s![.., ..3, .., ..])?, &random(&[8, 3, 3, 3], F32)?.to_device(device)?)?, 0);
        Ok(())
    });
}

#[test]
fn matrix_units_that_fail_their_trial_are_not_used() {
    with_mock(false, &[("MOCK_FAIL", "mma=1")], || {
        let (x, device) = (random(&[40, 64], F16)?, Device::open("cuda:0")?);
        check_again(&device, &[&x], &[MATMUL], |x| x[0].linear(&x[0], None))?;
        let _ = BF16;
        Ok(())
    });
}
