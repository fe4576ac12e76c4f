//! What the ops can do beyond the public methods: whole epilogues, three spatial axes, and padding for each side.

use ndarray::{ArrayD, Dimension, IxDyn};

use crate::op::{Epilogue, Function, Pooling, WindowAxis};
use crate::testing::check_close;
use crate::{Api, DType, Device, Result, Tensor};

fn on_each_device(test: impl Fn(&Device) -> Result<()>) {
    let mut devices = vec![Device::cpu(), Device::builder().checked(true).open("cpu").unwrap()];
    match crate::devices().into_iter().find(|info| info.api != Api::Cpu) {
        Some(info) => devices.push(Device::open(&info.selector).unwrap()),
        None if cfg!(feature = "wgpu") => super::skip("its GPU part, as there is no adapter"),
        None => {}
    }
    devices.iter().for_each(|device| test(device).unwrap_or_else(|error| panic!("{device}: {error}")));
}

fn values(tensor: &Tensor) -> Result<ArrayD<f64>> {
    Ok(tensor.to_ndarray::<f32>()?.mapv(f64::from))
}

fn check(actual: &Tensor, expected: ArrayD<f64>) -> Result<()> {
    check_close(actual, &Tensor::from_ndarray(&expected.mapv(|value| value as f32), &Device::cpu())?, 1e-5, 1e-5)
}

const WINDOW: [WindowAxis; 3] = [
    WindowAxis { kernel: 2, stride: 1, dilation: 2, padding: [0, 1] },
    WindowAxis { kernel: 3, stride: 2, dilation: 1, padding: [2, 0] },
    WindowAxis { kernel: 2, stride: 3, dilation: 1, padding: [1, 0] },
];

/// Each tap of the window at `position`, and the place that it reads if that is inside `sizes`.
fn taps(position: &[usize], sizes: &[usize]) -> Vec<([usize; 3], Option<[usize; 3]>)> {
    let tap = |tap: [usize; 3]| {
        let place: [usize; 3] = std::array::from_fn(|k| {
            (position[k] * WINDOW[k].stride + tap[k] * WINDOW[k].dilation).wrapping_sub(WINDOW[k].padding[0])
        });
        (tap, (0..3).all(|k| place[k] < sizes[k]).then_some(place))
    };
    ndarray::indices(WINDOW.map(|geometry| geometry.kernel)).into_iter().map(|index| tap(index.into())).collect()
}

#[test]
fn a_matmul_epilogue_adds_the_bias_and_activates_before_or_after_the_residual() {
    on_each_device(|device| {
        for [m, k, n] in [[37, 20, 45], [1, 20, 45], [5, 70_000, 6], [1, 300_000, 2]] {
            let (a, b) =
                (Tensor::randn([2, m, k], 1, device)?, Tensor::randn([k, n], 2, device)?.div((k as f64).sqrt())?);
            let (bias, residual) =
                (Tensor::randn([n], 3, device)?, Tensor::randn([2, n, m], 4, device)?.transpose(1, 2)?);
            let plain = a.matmul(&b)?.add(&bias)?;
            for (name, activates_last) in [("relu", false), ("gelu", false), ("silu", false), ("relu", true)] {
                let activation = Some(Function::find(name, DType::F32)?);
                let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last };
                let expected = match activates_last {
                    true => plain.add(&residual)?.apply(name, &[])?,
                    false => plain.apply(name, &[])?.add(&residual)?,
                };
                check_close(&a.product("matmul", &b, epilogue)?, &expected, 1e-5, 1e-5)?;
            }
        }
        Ok(())
    });
}

#[test]
fn a_convolution_takes_three_axes_padding_for_each_side_and_an_epilogue() {
    on_each_device(|device| {
        // The CPU gives the last of these a channels-last result.
        for filters in [2, 14, 34] {
            let (x, weight) =
                (Tensor::randn([2, 6, 5, 6, 7], 1, device)?, Tensor::randn([filters, 3, 2, 3, 2], 2, device)?);
            let shape = [2, filters, 4, 3, 3];
            let (bias, residual) = (Tensor::randn([filters], 3, device)?, Tensor::randn(shape, 4, device)?.flip(1)?);
            let activation = Some(Function::find("relu", DType::F32)?);
            let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: false };
            let actual = x.conv_general("conv3d", &weight, WINDOW, 2, None, epilogue)?;

            let [x, weight, bias, residual] = [values(&x)?, values(&weight)?, values(&bias)?, values(&residual)?];
            let expected = ArrayD::from_shape_fn(IxDyn(&shape), |at| {
                let mut sum = bias[[at[1]]];
                for ([a, b, c], place) in taps(&at.slice()[2..], &x.shape()[2..]) {
                    let Some([d, h, w]) = place else { continue };
                    let first = at[1] / (filters / 2) * 3;
                    sum += (0..3).map(|k| weight[[at[1], k, a, b, c]] * x[[at[0], first + k, d, h, w]]).sum::<f64>();
                }
                sum.max(0.0) + residual[at]
            });
            check(&actual, expected)?;
        }
        Ok(())
    });
}

#[test]
fn pooling_takes_three_axes_dilation_and_padding_for_each_side() {
    on_each_device(|device| {
        let x = Tensor::randn([2, 3, 5, 6, 7], 1, device)?;
        let array = values(&x)?;
        for pooling in
            [Pooling::Max, Pooling::Average { count_padding: true }, Pooling::Average { count_padding: false }]
        {
            let expected = ArrayD::from_shape_fn(IxDyn(&[2, 3, 4, 3, 3]), |at| {
                let taps = taps(&at.slice()[2..], &array.shape()[2..]);
                let inside: Vec<f64> = taps
                    .iter()
                    .filter_map(|(_, place)| place.map(|[d, h, w]| array[[at[0], at[1], d, h, w]]))
                    .collect();
                match pooling {
                    Pooling::Max => inside.into_iter().fold(f64::MIN, f64::max),
                    Pooling::Average { count_padding } => {
                        inside.iter().sum::<f64>() / if count_padding { taps.len() } else { inside.len() } as f64
                    }
                }
            });
            check(&x.pool("pool3d", WINDOW, pooling, false)?, expected)?;
        }
        Ok(())
    });
}
