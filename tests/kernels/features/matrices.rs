//! Tests cooperative matrices, with each size, type, role and order in memory, against sums worked out in Rust.
//!
//! A wgpu adapter has only some sizes and types, and a kernel with others falls back.

use test_support::{Outcome, Target};
use wgtensor::{Api, DType, Device, Kernel, Tensor};

/// The types of one kernel: the side, and the scalars of the factors and of the sums.
#[derive(Clone, Copy, Debug)]
struct Types(usize, DType, DType);

const TYPES: [Types; 5] = [
    Types(16, DType::F16, DType::F32),
    Types(8, DType::F16, DType::F32),
    Types(16, DType::F32, DType::F32),
    Types(8, DType::F32, DType::F32),
    Types(16, DType::F16, DType::F16),
];

impl Types {
    /// A kernel of `items` and `body`, which every subgroup but the first skips. Its buffers are `a` and `b`, of
    /// factors, and `y`, of sums.
    fn kernel(self, items: &str, body: &str) -> Outcome<Kernel> {
        let (side, [factor, sum]) = (self.0, [self.1, self.2].map(|dtype| dtype.to_string().to_lowercase()));
        let source = format!(
            "enable f16; enable wgpu_cooperative_matrix; diagnostic(off, derivative_uniformity);
            const SIDE = {side}u; alias Factor = {factor}; alias Sum = {sum};
            alias Left = coop_mat{side}x{side}<Factor, A>; alias Right = coop_mat{side}x{side}<Factor, B>;
            alias Sums = coop_mat{side}x{side}<Sum, C>;
            {items}
            @compute @workgroup_size(64) fn main(@builtin(subgroup_id) subgroup: u32) {{
                if subgroup == 0u {{ {body} }}
            }}"
        );
        Ok(Kernel::from_wgsl(&source, "main")?)
    }

    /// Runs a kernel, and returns its `y`, which starts as `y`. It may fall back only for types that the device lacks.
    fn run(self, kernel: &Kernel, device: &Device, [a, b, y]: [&[f32]; 3]) -> Outcome<Vec<f32>> {
        let tensor = |values: &[f32], dtype| Tensor::from_slice(values, [values.len()], device)?.cast(dtype)?.eval();
        let (a, b, mut y) = (tensor(a, self.1)?, tensor(b, self.1)?, tensor(y, self.2)?);
        let (_, trace) =
            device.trace(|| kernel.launch(device).input("a", &a).input("b", &b).update("y", &mut y).run([1, 1, 1]))?;
        for why in trace.events.iter().filter_map(|event| event.fallback.as_ref()) {
            let is_offered =
                why.contains(&format!("are {0}×{0} of f16", self.0)) && (self.1, self.2) == (DType::F16, DType::F32);
            assert!(device.info().api != Api::Cuda && (!is_offered || why.contains("an array of vectors")), "{why}");
        }
        Ok(y.cast(DType::F32)?.to_vec()?)
    }
}

const BUFFERS: &str = "@group(0) @binding(0) var<storage> a: array<Factor>;
    @group(0) @binding(1) var<storage> b: array<Factor>;
    @group(0) @binding(2) var<storage, read_write> y: array<Sum>;";

/// Small whole numbers, whose products sum exactly even in f16.
fn numbers(len: usize, seed: usize) -> Vec<f32> {
    (0..len).map(|at| ((at + seed).wrapping_mul(2_654_435_761) % 1_000_003 % 7) as f32 - 3.0).collect()
}

/// Where a matrix lies in an array: its start, and the steps to its next row and to its next column.
#[derive(Clone, Copy)]
struct Place(usize, usize, usize);

impl Place {
    fn at(self, row: usize, column: usize) -> usize {
        self.0 + row * self.1 + column * self.2
    }
}

/// Adds `scale` times a product to the matrix in `y`.
fn add_product(side: usize, scale: f32, a: (&[f32], Place), b: (&[f32], Place), y: (&mut [f32], Place)) {
    for (row, column) in (0..side * side).map(|at| (at / side, at % side)) {
        let sum: f32 = (0..side).map(|k| a.0[a.1.at(row, k)] * b.0[b.1.at(k, column)]).sum();
        y.0[y.1.at(row, column)] += scale * sum;
    }
}

pub fn cooperative_matrices_multiply_in_each_order_and_type(target: Target) -> Outcome {
    // The matrices pass through a function, an array and each operator. `stride` is not a constant.
    let items = format!("{BUFFERS} fn product(l: Left, r: Right) -> Sums {{ return coopMultiplyAdd(l, r, Sums()); }}");
    let body = "let stride = arrayLength(&a) / 20u;
        var sums = array(coopLoadT<Sums>(&y[8], 24), coopLoad<Sums>(&y[400]));
        sums[0] = coopMultiplyAdd(coopLoadT<Left>(&a[8], stride), coopLoadT<Right>(&b[0]), sums[0]);
        let extra = product(coopLoad<Left>(&a[16], stride), coopLoad<Right>(&b[stride], 2u * stride));
        for (var k = 1u; k < stride / 12u; k++) { sums[k] = sums[k] + extra * Sum(4) - Sum(2) * extra; }
        coopStoreT(sums[0], &y[stride - 16u], stride + 0u * stride);
        coopStore(sums[1], &y[400]);";
    for types @ Types(side, ..) in TYPES {
        let (device, [a, b, mut y]) = (target.open()?, [numbers(480, 1), numbers(800, 2), numbers(660, 3)]);
        let found = types.run(&types.kernel(&items, body)?, &device, [&a, &b, &y])?;
        add_product(side, 1.0, (&a, Place(8, 24, 1)), (&b, Place(0, side, 1)), (&mut y, Place(8, 24, 1)));
        add_product(side, 2.0, (&a, Place(16, 1, 24)), (&b, Place(24, 1, 48)), (&mut y, Place(400, 1, side)));
        assert_eq!(found, y, "{types:?}");
    }
    Ok(())
}

pub fn cooperative_matrices_lie_in_vectors_structs_and_nested_arrays(target: Target) -> Outcome {
    let items = "struct Factors { skipped: vec4<Factor>, also: vec4<Factor>, rest: array<vec2<Factor>> }
        @group(0) @binding(0) var<storage> a: Factors;
        @group(0) @binding(1) var<storage> b: array<array<Factor, 256>>;
        @group(0) @binding(2) var<storage, read_write> y: array<vec4<Sum>>;
        fn right(which: i32) -> Right { return coopLoad<Right>(&b[which][0], SIDE); }
        fn multiply() -> Sums { return coopMultiplyAdd(coopLoadT<Left>(&a.rest[4], 12u), right(1), Sums()); }";
    for types @ Types(side, ..) in [TYPES[0], TYPES[1]] {
        let (device, [a, b, mut y]) = (target.open()?, [numbers(400, 1), numbers(512, 2), vec![0.0; 324]]);
        let found = types.run(&types.kernel(items, "coopStoreT(multiply(), &y[1], 5u);")?, &device, [&a, &b, &y])?;
        add_product(side, 1.0, (&a, Place(16, 24, 1)), (&b, Place(256, 1, side)), (&mut y, Place(4, 20, 1)));
        assert_eq!(found, y, "{types:?}");
    }
    Ok(())
}

/// Only a matrix that is wholly inside its array has a defined effect. Others must leave the device usable.
pub fn a_cooperative_matrix_past_its_array_reaches_no_other_memory(target: Target) -> Outcome {
    // `y[0]` picks the case. The first ends exactly at the end of its arrays.
    let body = "let pick = u32(y[0]);
        let start = array(8u, 16u, 8u, 8u, 0xfffffff8u, 0x40000000u)[pick];
        let stride = array(SIDE, SIDE, SIDE + 8u, 0x80000000u, SIDE, SIDE)[pick];
        let sums = coopMultiplyAdd(coopLoadT<Left>(&a[start], stride), coopLoad<Right>(&b[start], stride), Sums());
        coopStoreT(sums, &y[start], stride);";
    for types @ Types(side, ..) in [TYPES[0], TYPES[1]] {
        let (device, kernel, ones) = (target.open()?, types.kernel(BUFFERS, body)?, vec![1.0; 8 + side * side]);
        let neighbour = Tensor::from_slice(&ones, [ones.len()], &device)?;
        for pick in [1, 2, 3, 4, 5, 0] {
            let y = vec![pick as f32; ones.len()];
            let found = types.run(&kernel, &device, [&ones, &ones, &y])?;
            if pick == 0 {
                assert_eq!(found[8..], vec![side as f32; side * side], "{types:?}");
            } else if !target.is_cpu() && device.stats().fallbacks == 0 {
                // A GPU checks the whole matrix, where the CPU checks each element.
                assert_eq!(found, y, "{types:?}, case {pick}");
            }
        }
        assert_eq!(neighbour.to_vec::<f32>()?, ones);
    }
    Ok(())
}
