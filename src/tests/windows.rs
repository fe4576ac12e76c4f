//! Checks that each way to lower a convolution or a pool is taken and is right, in both orders of memory.

use super::candidates::{Subject, exact_values};
use super::test_device::TestDevice;
use crate::DType::{self, BF16, F16, F32};
use crate::backend::cpu::isa::Isa;
use crate::op::{Epilogue, Function, Pooling, WindowAxis};
use crate::{Conv, Device, Result, Tensor};

/// How an image, or a convolution's filters, lie in memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Order {
    RowMajor,
    ChannelsLast,
    /// Axis 0 is innermost, as a GPU holds depthwise filters.
    FiltersLast,
    /// Channels-last, from an odd offset and backwards along the last axis.
    Unaligned,
}
use Order::{ChannelsLast, FiltersLast, RowMajor, Unaligned};

fn image(shape: &[usize], order: Order, dtype: DType, device: &Device) -> Result<Tensor> {
    let last = shape.len() as isize - 1;
    let (moved, extra) = match order {
        RowMajor => (last, 0),
        ChannelsLast => (1, 0),
        FiltersLast => (0, 0),
        Unaligned => (1, 1),
    };
    let mut stored = shape.to_vec();
    let innermost = stored.remove(moved as usize);
    stored.push(innermost + extra);
    let values = exact_values(&stored, shape[0], 0.25, dtype, device)?.narrow(-1, extra, innermost)?;
    let values = values.permute(Vec::from_iter((0..moved).chain([last]).chain(moved..last)))?;
    if extra > 0 { values.flip(-1) } else { Ok(values) }
}

/// A window's kernel, stride, dilation and padding. The padding after the input is one less than before it.
fn axis([kernel, stride, dilation, padding]: [usize; 4]) -> WindowAxis {
    WindowAxis { kernel, stride, dilation, padding: [padding, padding.saturating_sub(1)] }
}

/// A convolution of an input of shape `x`, with the whole epilogue.
#[derive(Clone, Copy, Debug)]
pub(super) struct Case<'a> {
    pub x: &'a [usize],
    pub outputs: usize,
    pub groups: usize,
    pub window: &'a [[usize; 4]],
    /// Of the input, and of the filters.
    pub orders: [Order; 2],
    pub dtype: DType,
}

pub(super) const SAME: [usize; 4] = [3, 1, 1, 1];
const POINT: [usize; 4] = [1, 1, 1, 0];
pub(super) const CASE: Case =
    Case { x: &[2, 8, 6, 7], outputs: 8, groups: 1, window: &[SAME; 2], orders: [ChannelsLast; 2], dtype: F32 };

impl Case<'_> {
    pub fn run(self, device: &Device) -> Result<Tensor> {
        let window = Vec::from_iter(self.window.iter().copied().map(axis));
        let (mut filters, mut result) = (vec![self.outputs, self.x[1] / self.groups], vec![self.x[0], self.outputs]);
        for (axis, &size) in window.iter().zip(&self.x[2..]) {
            filters.push(axis.kernel);
            result.push(axis.output_size("conv", size, false)?);
        }
        let x = image(self.x, self.orders[0], self.dtype, device)?;
        let weight = image(&filters, self.orders[1], self.dtype, device)?;
        let bias = exact_values(&[self.outputs + 4], 3, 1.0, self.dtype, device)?.narrow(0, 4, self.outputs)?;
        let residual = image(&result, self.orders[0], self.dtype, device)?;
        let activation = Some(Function::known("abs", F32));
        let epilogue = Epilogue { bias: Some(&bias), activation, residual: Some(&residual), activates_last: true };
        x.conv_general("conv", &weight, window, self.groups, None, epilogue)
    }

    pub fn check(self, subject: &Subject) {
        subject.check(&format!("{self:?}"), 0.0, |device| self.run(device));
    }
}

fn checked() -> Subject {
    Subject::new(TestDevice::checked().ordering_as_wgpu(), false)
}

fn check_each(cases: &[(Case, &[&str])]) {
    for (case, marks) in cases {
        let subject = checked();
        case.check(&subject);
        assert!(subject.has_compiled(marks), "{case:?} has no shader with {marks:?}");
    }
}

#[test]
fn depthwise_filters_are_right_in_each_order_and_rank() {
    const DEPTHWISE: Case = Case { groups: 8, ..CASE };
    const VECTORS: &str = "fn four_inputs";
    const ELEMENTS: &str = "fn one_input";
    const SLIDING: &str = "OVERLAPS = true";
    check_each(&[
        (
            Case { orders: [ChannelsLast, FiltersLast], ..DEPTHWISE },
            &[VECTORS, "SIDE = 3u", SLIDING, "fn vector_weight"],
        ),
        (Case { window: &[[5, 2, 1, 2]; 2], dtype: F16, ..DEPTHWISE }, &[VECTORS, "SIDE = 5u", "OVERLAPS = false"]),
        (Case { window: &[[2, 2, 2, 1], [3, 1, 2, 3]], dtype: BF16, ..DEPTHWISE }, &[VECTORS, "SIDE = 0u", SLIDING]),
        (Case { window: &[[7, 1, 1, 3]; 2], orders: [RowMajor; 2], ..DEPTHWISE }, &[ELEMENTS, "SIDE = 7u"]),
        (Case { orders: [Unaligned; 2], dtype: F16, ..DEPTHWISE }, &[ELEMENTS, "DENSE_PIXELS = true"]),
        (Case { outputs: 24, window: &[[3, 2, 1, 1]; 2], ..DEPTHWISE }, &[ELEMENTS]),
        (Case { x: &[2, 8, 23], window: &[[4, 1, 1, 3]], ..DEPTHWISE }, &[VECTORS, "SPATIAL_RANK = 1u"]),
        (Case { x: &[2, 8, 23], window: &[[4, 3, 2, 1]], orders: [RowMajor; 2], ..DEPTHWISE }, &[ELEMENTS]),
        (
            Case { x: &[2, 8, 4, 6, 3], window: &[[2, 2, 1, 1], SAME, SAME], ..DEPTHWISE },
            &[VECTORS, "SPATIAL_RANK = 3u"],
        ),
        (Case { x: &[1, 8, 0, 3], window: &[[1, 1, 1, 2], SAME], ..DEPTHWISE }, &[ELEMENTS]),
    ]);
}

#[test]
fn a_pointwise_convolution_is_a_matmul_where_its_pixels_are_rows() {
    const POINTWISE: Case = Case { window: &[POINT; 2], ..CASE };
    check_each(&[
        (POINTWISE, &["fn matmul_tiles", "fn store_vec4"]),
        (Case { x: &[1, 9, 5, 7], outputs: 6, orders: [RowMajor; 2], dtype: F16, ..POINTWISE }, &["fn matmul_tiles"]),
        (Case { orders: [RowMajor; 2], ..POINTWISE }, &["fn conv_tiles"]),
        (Case { window: &[POINT, [1, 2, 1, 0]], ..POINTWISE }, &["fn conv_tiles"]),
        (Case { outputs: 12, groups: 2, ..POINTWISE }, &["fn conv_tiles"]),
    ]);
}

#[test]
fn taps_follow_the_order_of_the_filters_in_each_rank() {
    const INNERMOST: &str = "CHANNELS_INNERMOST = true";
    const OUTERMOST: &str = "CHANNELS_INNERMOST = false";
    let shapes: [(&[usize], &[[usize; 4]]); 3] = [
        (&[2, 6, 19], &[[5, 2, 2, 3]]),
        (&[2, 6, 6, 7], &[[2, 1, 2, 1], [3, 2, 1, 1]]),
        (&[2, 6, 4, 5, 6], &[[2, 1, 1, 1], [3, 2, 1, 1], [4, 1, 1, 2]]),
    ];
    for (x, window) in shapes {
        for (outputs, entry) in [(14, "fn conv_tiles"), (4, "fn conv_direct")] {
            let case = |orders| Case { x, window, outputs, groups: 2, orders, ..CASE };
            check_each(&[
                (case([Unaligned, ChannelsLast]), &[entry, INNERMOST]),
                (case([RowMajor; 2]), &[entry, OUTERMOST]),
                (case([ChannelsLast, Unaligned]), &[entry, OUTERMOST]),
            ]);
        }
    }
}

/// The shader multiplies by a reciprocal in place of a division, which is exact only up to some length of filter.
#[test]
fn the_taps_of_very_long_filters_are_found() {
    for (channels, mark) in [(1023, "LONG_FILTERS = false"), (1024, "LONG_FILTERS = true")] {
        let convolve = |device: &Device| {
            let of = |seed| exact_values(&[1, channels, 1025], seed, 1.0, F32, device);
            of(1)?.conv1d(&of(2)?, None, Conv::default())
        };
        let is_full = super::is_full_run();
        let subject =
            Subject::new(if is_full { TestDevice::interpreting(Isa::best()) } else { TestDevice::idle() }, false);
        if is_full {
            subject.check(mark, 0.0, convolve);
        } else {
            drop(convolve(&subject.device).unwrap());
        }
        subject.assert_compiled(&[mark]);
    }
}

#[cfg(feature = "wgpu")]
#[test]
fn a_gpu_holds_a_models_filters_in_the_order_that_it_reads() -> Result<()> {
    let Some(adapter) = crate::backend::wgpu::adapters().into_iter().next() else {
        super::skip("no GPU adapter");
        return Ok(());
    };
    let device = Device::builder().allow_software(true).open(&adapter.api.keyword())?;
    for (shape, groups, strides) in [([6, 4, 3, 2], 1, [24, 1, 8, 4]), ([8, 1, 3, 2], 8, [1, 48, 16, 8])] {
        let filters = image(&shape, RowMajor, F32, &device)?;
        let held = crate::Weight::of_filters(filters.clone(), groups)?.into_operand();
        assert_eq!(held.layout().strides[..], strides);
        assert_eq!(held.to_vec::<f32>()?, filters.to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
fn pools_are_right_in_each_order() {
    const VECTORS: &[&str] = &["fn pool_windows", "fn load_four"];
    const ELEMENTS: &[&str] = &["fn pool_windows", "fn load_one"];
    let cases: [(&[usize], _, _, _, &[&str]); 8] = [
        (&[2, 8, 7, 9], [3, 2, 1, 1], ChannelsLast, F32, VECTORS),
        (&[2, 12, 7, 9], [2, 1, 3, 1], ChannelsLast, F16, VECTORS),
        (&[2, 4, 11], [4, 3, 1, 2], ChannelsLast, BF16, VECTORS),
        (&[2, 8, 7, 9], [3, 2, 1, 1], Unaligned, F32, ELEMENTS),
        (&[2, 3, 7, 5, 6], [3, 2, 2, 1], RowMajor, F32, ELEMENTS),
        (&[2, 3, 12, 9], [9, 1, 1, 1], ChannelsLast, F32, &["fn pool_teams"]),
        (&[2, 20, 7, 7], [7, 1, 1, 0], ChannelsLast, F16, &["fn reduce_pass"]),
        (&[2, 20, 7, 7], [7, 1, 1, 0], RowMajor, F32, &["fn reduce_pass"]),
    ];
    for case @ (shape, window, order, dtype, marks) in cases {
        let subject = checked();
        for pooling in
            [Pooling::Max, Pooling::Average { count_padding: false }, Pooling::Average { count_padding: true }]
        {
            subject.check(&format!("{pooling:?} of {case:?}"), if dtype == F32 { 1e-6 } else { 1e-2 }, |device| {
                let x = image(shape, order, dtype, device)?;
                x.pool("pool", vec![axis(window); shape.len() - 2], pooling, true)
            });
        }
        subject.assert_compiled(marks);
    }
}
