//! Runs hand-written shaders on the mock driver, which traps on undefined behaviour, and checks WGSL's semantics.

use std::sync::Arc;

use super::translate;
use crate::backend::adapter::GpuOptions;
use crate::backend::cuda::mock::with_mock;
use crate::backend::cuda::{Cuda, adapters};
use crate::backend::{Backend, Binding, Dispatch};
use crate::kernel::Shader;
use crate::{ErrorKind, Result};

const OUT: &str = "@group(0) @binding(1) var<storage, read_write> out: array<u32>;\n";
/// The value that buffers hold before a launch, and beyond their bindings.
const UNTOUCHED: u32 = 0xdead_beef;

/// A shader with all the guarantees of a user's kernel.
fn parse_shader(text: &str) -> Arc<Shader> {
    Arc::new(Shader { is_users: true, ..Shader::clone(&crate::tests::parse_shader(text)) })
}

/// Launches a shader on one buffer, of which all but the last four words are bound, and returns the buffer's content.
fn launch(shader: &Arc<Shader>, params: &[u32], buffer: &[u32], grid: [u32; 3]) -> Result<Vec<u32>> {
    let cuda = Cuda::open(&adapters()?[0], GpuOptions::default())?;
    let mut words = buffer.to_vec();
    let bytes = 4 * words.len() as u64;
    let memory = cuda.alloc(bytes.next_multiple_of(256))?;
    cuda.write(&memory, bytemuck::cast_slice(&words))?;
    cuda.launch(&Dispatch {
        program: &cuda.compile(shader)?,
        params,
        bindings: &[Binding { memory: &memory, bytes: 0..bytes - 16 }],
        grid,
        work: 1,
    })?;
    cuda.read(&memory, 0..bytes)?.finish(bytemuck::cast_slice_mut(&mut words))?;
    Ok(words)
}

/// Conditions that must hold in the last invocation of a workgroup, after some statements.
struct Claims {
    items: &'static str,
    statements: &'static str,
    /// The conditions, one on each line.
    conditions: &'static str,
}

impl Claims {
    fn conditions(&self) -> impl Iterator<Item = &str> {
        self.conditions.trim().lines().map(str::trim)
    }

    fn shader(&self) -> Arc<Shader> {
        let store = |(index, condition)| format!("out[{index}] = u32(all({condition}));\n");
        let stores: String = self.conditions().enumerate().map(store).collect();
        // The numbers are variables so that naga does not fold them, since it refuses overflow and division by zero.
        parse_shader(&format!(
            "enable wgpu_f64, f16;\n{OUT}{}\n@compute @workgroup_size(64)\n\
            fn main(@builtin(local_invocation_index) local: u32) {{\n\
            var i = 1i; var u = 1u; var f = 1.0f; var d = 1.0lf;\n\
            let top = 2147483647 * i; let bottom = -top - 1; let nan = (f - f) / (f - f);\n\
            {}\nif local == 63u {{\n{stores}}}\n}}",
            self.items, self.statements
        ))
    }

    fn check(&self) {
        with_mock(false, &[], || {
            let words = launch(&self.shader(), &[], &[UNTOUCHED; 128], [1; 3])?;
            let failed: Vec<_> = self.conditions().zip(words).filter(|&(_, word)| word != 1).collect();
            assert!(failed.is_empty(), "{failed:#?}");
            Ok(())
        });
    }
}

macro_rules! claims {
    ($($name:ident: $items:expr, $statements:expr, $conditions:expr;)*) => {
        const CLAIMS: &[Claims] = &[$(Claims { items: $items, statements: $statements, conditions: $conditions }),*];
        $(
            #[test]
            fn $name() {
                Claims { items: $items, statements: $statements, conditions: $conditions }.check();
            }
        )*
    };
}

claims! {
    integers_wrap: "", "", "
        top + i == bottom
        bottom - i == top
        top * top == 1
        -bottom == bottom
        abs(bottom) == bottom
        0u - u == 0xffffffffu
        vec2(top, 5) + i == vec2(bottom, 6)
        dot(vec2(top, top), vec2(2 * i, 1)) == top - 2";

    division_by_zero_gives_the_dividend_and_no_remainder: "", "", "
        7 / (i - 1) == 7
        7 % (i - 1) == 0
        7u / (u - 1u) == 7u
        7u % (u - 1u) == 0u
        bottom / -i == bottom
        bottom % -i == 0
        -7 * i / 2 == -3
        -7 * i % 2 == -1
        vec2(7u, 8u) / vec2(u - 1u, 2u) == vec2(7u, 4u)
        -7.5 * f % 2.0 == -1.5";

    shifts_are_masked: "", "", "
        (u << (33u * u)) == 2u
        (8u >> (34u * u)) == 2u
        (-i << (63u * u)) == bottom
        (bottom >> (63u * u)) == -1
        (vec2(u, 3u) << vec2(32u * u, 1u)) == vec2(1u, 6u)";

    casts_from_floats_saturate: "", "", "
        i32(3e9 * f) == 2147483520
        i32(-3e9 * f) == bottom
        u32(5e9 * f) == 4294967040u
        u32(-f) == 0u
        i32(nan) == 0
        u32(f / (f - f)) == 4294967040u
        i32(3e9 * d) == top
        u32(5e9 * d) == 0xffffffffu
        vec2<i32>(vec2(-1.9, 1.9) * f) == vec2(-1, 1)
        u32(-i) == 0xffffffffu
        bool(nan) & !bool(f - f)
        bitcast<vec2<u32>>(vec2(f, -f)) == vec2(0x3f800000u, 0xbf800000u)";

    only_a_product_written_in_a_sum_is_fused: "fn times(a: f32, b: f32) -> f32 { return a * b; }",
        "let x = f + 0x1p-12f; let rounded = x * x;", "
        x * x - rounded == 0x1p-24f
        rounded - x * x == -0x1p-24f
        times(x, x) - rounded == 0.0
        -rounded + rounded == 0.0";

    variables_start_as_zero: "
        struct Both { flag: bool, rows: array<array<vec3<f32>, 5>, 30>, count: atomic<u32> }
        var<workgroup> both: array<Both, 2>;
        var<private> mine: array<i32, 3>;
        var<private> given = vec2(3u, 4u);", "
        var fresh: mat2x3<f32>;
        var total = 0u;
        for (var k = 0u; k < 3u; k++) { var again: u32; again += 1u; total += again; }
        var sum = vec3<f32>();
        for (var k = 0u; k < 300u; k++) { sum += both[k / 150u].rows[k / 5u % 30u][k % 5u]; }
        mine[1] += 1;", "
        sum == vec3(0.0)
        !both[1].flag & (atomicLoad(&both[1].count) == 0u)
        (mine[1] == 1) & (mine[2] == 0) & (given.y == 4u)
        fresh[1] == vec3(0.0)
        total == 3u";

    atomics_and_barriers_order_a_workgroup: "
        var<workgroup> cells: array<u32, 64>;
        var<workgroup> counts: array<atomic<u32>, 5>;
        var<workgroup> extremes: array<atomic<i32>, 2>;", "
        cells[local] = local;
        for (var reach = 32u; reach > 0u; reach /= 2u) {
            workgroupBarrier();
            if local < reach { cells[local] += cells[local + reach]; }
        }
        let sum = workgroupUniformLoad(&cells[0]);
        atomicAdd(&counts[0], local); atomicSub(&counts[1], 1u); atomicOr(&counts[2], 1u << (local % 8u));
        atomicXor(&counts[3], local + 1u); atomicMin(&extremes[0], -i32(local)); atomicMax(&extremes[1], i32(local) - 9);
        if atomicCompareExchangeWeak(&counts[4], 0u, 1u).exchanged { atomicAdd(&counts[4], 10u); }
        storageBarrier(); workgroupBarrier();", "
        sum == 2016u
        atomicLoad(&counts[0]) == 2016u
        atomicExchange(&counts[1], 6u) == 0xffffffc0u
        atomicAnd(&counts[1], 3u) + atomicLoad(&counts[1]) == 8u
        atomicLoad(&counts[2]) + atomicLoad(&counts[3]) == 255u + 64u
        vec2(atomicLoad(&extremes[0]), atomicLoad(&extremes[1])) == vec2(-63, 54)
        atomicCompareExchangeWeak(&counts[4], 0u, 1u).old_value == 11u";

    control_flow_takes_every_form: "
        fn pick(k: i32) -> i32 {
            switch k { case 1, 2: { return 10; } case -2147483648: { return 20; } case 3, default: { if k == 3 { break; } return 30; } }
            return 40;
        }", "
        var odd = 0; var k = 0;
        loop {
            let next = k + 1;
            switch k % 2 { case 0: { continue; } default: {} }
            let added = k; odd += added;
            continuing { k = next; break if k == 8; }
        }
        var pairs = 0;
        for (var a = 0; a < 4; a++) { if a == 1 { continue; } for (var b = 0; ; b++) { if b == a { continue; } if b > 3 { break; } pairs++; } }
        var halved = 100u;
        while halved > 3u { halved /= 2u; if halved > 9u { continue; } halved -= 1u; }
        // As C, these conditions start as a declaration with two parameters of one name would.
        var like_declarations = 0;
        if u32(i32(u) % i32(u)) < 8u { like_declarations++; }
        switch u32(i32(u) / i32(u)) { case 1u: { like_declarations++; } default: {} }
        loop { continuing { break if u32(i32(u) % i32(u)) < 8u; } }", "
        like_declarations == 2
        vec4(pick(2), pick(bottom), pick(9), pick(3)) == vec4(10, 20, 30, 40)
        odd == 16
        pairs == 9
        halved == 1u";

    values_are_taken_in_the_order_written: "
        var<private> counter: u32;
        fn bump() -> u32 { counter += 1u; return counter; }
        fn peek() -> u32 { return counter; }
        fn double(p: ptr<function, u32>) -> bool { *p *= 2u; return true; }", "
        let order = vec4(counter, peek(), bump(), peek() + 10u * bump());
        var list = array(1u, 2u, 3u); var at = 0u;
        let first = &list[at]; at = 2u; *first = 7u;
        let skipped = (u == 0u) && double(&list[1]);
        let taken = (u == 0u) || double(&list[at]);
        var v = vec3(1u, 2u, 3u); v = v.zxy; v[at] += v.x;", "
        order == vec4(0u, 0u, 1u, 21u)
        vec3(list[0], list[1], list[2]) == vec3(7u, 2u, 6u)
        taken & !skipped
        v == vec3(3u, 1u, 5u)";

    no_name_clashes_with_c_or_cuda: "
        struct float4 { int: i32, float4: i32, int_: i32 }
        const M_PI = array(5, 6); const INFINITY = 7;
        var<private> threadIdx: i32;
        fn wgtensor_main(uniform: i32, add_i32: i32) -> float4 { return float4(uniform, add_i32, INFINITY); }", "
        let t1 = 1; let t1_ = 2 * i; let _t1 = 3 * i; let größe = 4 * i; let grüße = 5 * i;
        { let t1 = 9 * i; threadIdx = t1; }
        let made = wgtensor_main(t1_, _t1);", "
        vec3(made.int, made.float4, made.int_) == vec3(2, 3, 7)
        vec4(größe, grüße, threadIdx, M_PI[i]) == vec4(4, 5, 9, 6)";

    matrices_multiply_by_columns: "", "
        let m = mat2x3(f, 2, 3, 4, 5, 6); let square = mat3x3(2 * f, 0, 1, 1, 3, 2, 1, 1, 4);
        var changed = m; changed[i][2] = 9.0;", "
        m * vec2(1.0, 10.0) == vec3(41.0, 52.0, 63.0)
        vec3(1.0, 10.0, 100.0) * m == vec2(321.0, 654.0)
        (transpose(m) * m)[1] == vec2(32.0, 77.0)
        (square * m)[0] == vec3(7.0, 9.0, 17.0)
        (2.0 * m + m * 3.0 - changed)[1] == vec3(16.0, 20.0, 21.0)
        determinant(square) == 18.0
        determinant(mat4x4(f, 2, 0, 0, 3, 4, 0, 0, 0, 0, 0, 5, 0, 0, 1, 0)) == 10.0
        mat2x3<f64>(m)[1].z == 6.0lf";

    the_numeric_built_ins_have_their_values: "fn near(a: vec4<f32>, b: vec4<f32>) -> bool { return all(abs(a - b) < vec4(1e-5)); }",
        "let h = 0.5 * f; let v = vec2(3.0, 4.0) * f;", "
        round(vec4(0.5, 1.5, 2.5, -2.5) * f) == vec4(0.0, 2.0, 2.0, -2.0)
        vec4(floor(-h), ceil(h), trunc(-3.0 * h), fract(-0.25 * f)) == vec4(-1.0, 1.0, -1.0, 0.75)
        vec4(sign(-h), saturate(3.0 * f), step(h, h), clamp(f, -h, h)) == vec4(-1.0, 1.0, 1.0, 0.5)
        vec3(sign(-5 * i), clamp(9 * i, 1, 3), max(-i, -2)) == vec3(-1, 3, -1)
        mix(v, 3.0 * v, h) == 2.0 * v
        vec3(smoothstep(0.0, 4.0, f), ldexp(h, 3), fma(h, 4.0, f)) == vec3(0.15625, 4.0, 3.0)
        near(vec4(sin(h), cos(h), tan(h), atan2(f, -f)), vec4(0.479426, 0.877583, 0.546302, 2.356194))
        near(vec4(asin(h), acos(h), atan(h), radians(90.0 * f)), vec4(0.523599, 1.047198, 0.463648, 1.570796))
        near(vec4(sinh(h), cosh(h), tanh(h), degrees(0.01 * f)), vec4(0.521095, 1.127626, 0.462117, 0.572958))
        near(vec4(asinh(h), acosh(2.0 * f), atanh(h), pow(h, 3.0)), vec4(0.481212, 1.316958, 0.549306, 0.125))
        near(vec4(exp(h), exp2(h), log(h), log2(h)), vec4(1.648721, 1.414214, -0.693147, -1.0))
        near(vec4(normalize(v), inverseSqrt(4.0 * f), f32(sqrt(9.0 * d))), vec4(0.6, 0.8, 0.5, 3.0))
        vec4(length(v), length(-h), distance(v, -v), dot(v, v)) == vec4(5.0, 0.5, 10.0, 25.0)
        cross(vec3(f, 2.0, 3.0), vec3(4.0, 5.0, 6.0)) == vec3(-3.0, 6.0, -3.0)
        vec4(reflect(v, vec2(0.0, f)), faceForward(v, v, v)) == vec4(3.0, -4.0, -3.0, -4.0)
        near(vec4(refract(vec2(0.6, -0.8), vec2(0.0, f), 0.5), refract(vec2(0.8, -0.6), vec2(0.0, f), 2.0)), vec4(0.3, -0.953939, 0.0, 0.0))
        vec4(modf(v / -2.0).fract, modf(v / -2.0).whole) == vec4(-0.5, 0.0, -1.0, -2.0)
        (frexp(12.0 * f).fract == 0.75) & all(frexp(v).exp == vec2(2, 3))
        select(v, -v, vec2(true, f < h)) == vec2(-3.0, 4.0)
        any(v > vec2(3.5)) & !all(v > vec2(3.5))";

    the_bit_and_packing_built_ins_have_their_values: "", "let none = u - 1u;", "
        vec4(countLeadingZeros(none), countTrailingZeros(none), countTrailingZeros(8u * u), countOneBits(~none)) == vec4(32u, 32u, 3u, 32u)
        vec4(firstLeadingBit(none), firstTrailingBit(none), firstLeadingBit(12u * u), reverseBits(u)) == vec4(~0u, ~0u, 3u, 0x80000000u)
        firstLeadingBit(vec3(-i, -9, 9)) == vec3(-1, 3, 3)
        vec3(extractBits(0xf0 * i, 4u, 4u), extractBits(bottom, 30u * u, 9u), extractBits(-i, 40u * u, 1u)) == vec3(-1, -2, 0)
        extractBits(vec2(0xabcdu * u, ~0u), 4u, 8u) == vec2(0xbcu, 0xffu)
        vec3(insertBits(~none, 0u, 4u, 8u), insertBits(none, 7u, 30u * u, 9u), insertBits(u, 9u, 0u, 32u * u)) == vec3(0xfffff00fu, 0xc0000000u, 9u)
        vec2(pack4x8unorm(vec4(0.0, 0.5, 2.0, -f)), pack4x8snorm(vec4(0.0, 0.5, 2.0, -f))) == vec2(0x00ff8000u, 0x817f4000u)
        vec3(pack2x16unorm(vec2(0.5, f)), pack2x16snorm(vec2(-f, f)), pack2x16float(vec2(f, -2.0))) == vec3(0xffff8000u, 0x7fff8001u, 0xc0003c00u)
        vec4(pack4xI8(vec4(-i, 2, 3, 260)), pack4xU8(vec4(u, 2u, 3u, 260u)), pack4xI8Clamp(vec4(-i, -200, 3, 260)), pack4xU8Clamp(vec4(u, 2u, 3u, 260u))) == vec4(0x040302ffu, 0x04030201u, 0x7f0380ffu, 0xff030201u)
        unpack4x8unorm(0xff0000ffu * u) + unpack4x8snorm(0x00807f00u * u) == vec4(1.0, 1.0, -1.0, 1.0)
        vec4(unpack2x16unorm(0xffffu * u), unpack2x16snorm(0x80007fffu * u)) == vec4(1.0, 0.0, 1.0, -1.0)
        vec3(unpack2x16float(0xc0003c00u * u), quantizeToF16(2049.0 * f)) == vec3(1.0, -2.0, 2048.0)
        unpack4xI8(0x040302ffu * u) + vec4<i32>(unpack4xU8(0xffu * u)) == vec4(254, 2, 3, 4)
        (dot4I8Packed(0x02ffu * u, 0x0304u) == 2) & (dot4U8Packed(0x02ffu * u, 0x0304u) == 1026u)";

    f16_is_rounded_after_each_operation: "
        const THIRD = 0.333h; const STEPS = array(vec3(1h, 2h, 3h), vec3(4h));
        var<workgroup> halves: array<mat2x3<f16>, 2>;", "let h = f16(f); let v = vec3(h, 2h, -3h);", "
        2048h * h + h + h == 2048h
        (h + 0x1p-10) * (h + 0x1p-10) - (h + 0x1p-9) == 0h
        vec3(f32(THIRD * h), f32(f16(2051u * u)), f32(f16(0.1 * d))) == vec3(0.3330078125, 2052.0, 0.0999755859375)
        vec2(i32(v.z), i32(h / (h - h))) == vec2(-3, 65504)
        sign(v) + abs(v) % 2h + select(v, STEPS[i], v < vec3(2h)) == vec3(6h, 3h, 4h)
        vec4(dot(v, v), length(v.xx - h), modf(v / 2h).fract.z, ldexp(v.z, -2 * i)) == vec4(14h, 0h, -0.5h, -0.75h)
        (halves[i] + mat2x3(v, cross(v, v.zxy))) * vec2(h) == vec3(8h, 9h, 4h)
        bitcast<vec2<u32>>(v.xyzx) == vec2(0x40003c00u, 0x3c00c200u)
        bitcast<vec2<f16>>(f) == vec2(0h, 1.875h)";

    subgroups_are_warps_and_follow_each_path: "
        fn others(local: u32) -> u32 { for (var k = 0u; k < 4u; k++) { if local % 8u == k { return 0u; } } return subgroupAdd(1u); }", "
        var seen = vec3(0u);
        for (var k = 0u; k < 3u; k++) {
            switch local % 4u { case 0u: { continue; } case 1u: { if k == 1u { break; } seen.x++; } default: { seen.y += subgroupBallot().x & 0xffu; } }
            if local < 40u + k { break; }
            seen.z += subgroupExclusiveAdd(1u);
        }
        let counted = others(local);
        subgroupBarrier();
        let whole = vec4(subgroupInclusiveAdd(local), subgroupExclusiveMul(1u + local / 62u), subgroupShuffleUp(local, 3u), quadSwapY(local));
        let floats = vec3(f32(subgroupMin(vec2(f16(local))).y), f32(subgroupAdd(d)), subgroupBroadcastFirst(f32(local)));
        let votes = vec2(subgroupAll(local < 63u), subgroupAny(local == 40u));", "
        seen == vec3(0u, 0xccu, 17u + 17u + 16u)
        counted == 16u
        whole == vec4(1520u, 2u, 60u, 61u)
        floats == vec3(32.0, 32.0, 32.0)
        votes == vec2(false, true)";
}

const LAYOUT: &str = "
    struct Item { a: u32, v: vec3<u32>, b: u32, @size(8) c: u32, pair: vec2<u32>, list: array<vec3<u32>, 2> }
    struct All { first: u32, m: mat2x3<f32>, items: array<Item> }
    @group(0) @binding(0) var<uniform> given: Item;
    @group(0) @binding(1) var<storage, read_write> data: All;
    @compute @workgroup_size(1) fn main() {
        data.first = arrayLength(&data.items);
        data.m = mat2x3<f32>();
        data.items[0] = given;
        data.items[1] = Item(1u, vec3(2u), 3u, 4u, vec2(5u), array(vec3(6u), given.list[1]));
    }";

#[test]
fn structs_have_the_layout_of_wgsl_and_their_padding_is_never_written() {
    const X: u32 = UNTOUCHED;
    with_mock(false, &[], || {
        let words = launch(&parse_shader(LAYOUT), &Vec::from_iter(100..120), &[X; 60], [1; 3])?;
        assert_eq!(words[..12], [2, X, X, X, 0, 0, 0, X, 0, 0, 0, X]);
        let copied = [100, X, X, X, 104, 105, 106, 107, 108, X, 110, 111, 112, 113, 114, X, 116, 117, 118, X];
        assert_eq!(words[12..32], copied);
        assert_eq!(words[32..52], [1, X, X, X, 2, 2, 2, 3, 4, X, 5, 5, 6, 6, 6, X, 116, 117, 118, X]);
        Ok(())
    });
}

/// This shader is only compiled, by the real NVRTC. `tests/kernels` checks the values of such layouts.
const HALF_LAYOUT: &str = "enable f16;
    struct Item { a: f16, v: vec3<f16>, @size(4) b: f16, list: array<vec3<f16>, 2> }
    struct All { first: f16, items: array<Item> }
    @group(0) @binding(0) var<uniform> given: vec4<f16>;
    @group(0) @binding(1) var<storage, read_write> data: All;
    @compute @workgroup_size(1) fn main() { data.first = given.w; data.items[1] = data.items[0]; }";

const OUT_OF_BOUNDS: &str = "
    struct All { results: array<u32, 4>, cells: array<atomic<u32>> }
    @group(0) @binding(1) var<storage, read_write> data: All;
    @compute @workgroup_size(1) fn main() {
        let past = arrayLength(&data.cells);
        var before = -1;
        atomicStore(&data.cells[past], 1u);
        atomicStore(&data.cells[before], 1u);
        atomicAdd(&data.cells[past + 1u], 1u);
        data.results[0] = atomicLoad(&data.cells[past]) + atomicMax(&data.cells[0x40000000u * past + 99u], 1u);
        var list = array(1u, 2u, 3u);
        list[past] = 9u;
        data.results[1] = list[before];
        data.results[2] = vec2(5u, 6u)[past];
        data.results[past + 1u] = past;
    }";

#[test]
fn an_index_out_of_bounds_touches_nothing_outside() {
    with_mock(false, &[], || {
        let words = launch(&parse_shader(OUT_OF_BOUNDS), &[], &[UNTOUCHED; 12], [1; 3])?;
        assert_eq!(words[..4], [0, 9, 6, 4]);
        assert_eq!(words[4..], [UNTOUCHED; 8]);
        Ok(())
    });
}

const POSITIONS: &str = "
    @group(0) @binding(1) var<storage, read_write> out: array<vec4<u32>>;
    struct Ids { @builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_id) local: vec3<u32> }
    fn digits(v: vec3<u32>) -> u32 { return dot(v, vec3(100u, 10u, 1u)); }
    @compute @workgroup_size(2, 3, 2)
    fn main(ids: Ids, @builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>, @builtin(local_invocation_index) index: u32) {
        out[(id.z * 3u + id.y) * 4u + id.x] = vec4(digits(ids.group), digits(ids.local), digits(grid), index);
    }";

#[test]
fn invocations_know_their_place_in_three_dimensions() {
    with_mock(false, &[], || {
        let words = launch(&parse_shader(POSITIONS), &[], &[UNTOUCHED; 4 * 73], [2, 1, 3])?;
        for (position, found) in (0..72).zip(words.chunks(4)) {
            let (x, y, z) = (position % 4, position / 4 % 3, position / 12);
            let local = x % 2 * 100 + y * 10 + z % 2;
            assert_eq!(found, [x / 2 * 100 + z / 2, local, 213, z % 2 * 6 + y * 2 + x % 2]);
        }
        Ok(())
    });
}

#[test]
fn what_cuda_cannot_take_is_refused_by_name() {
    let cases = [
        ("override n = 1u;", "1", "out[0] = n;", "Override"),
        ("override n = 1u;", "n", "out[0] = 1u;", "override"),
        ("@group(0) @binding(0) var t: texture_2d<u32>;", "1", "out[0] = textureNumLevels(t);", "textures"),
        ("@group(1) @binding(0) var<uniform> p: u32;", "1", "out[0] = p;", "@group(1)"),
        ("var<workgroup> big: array<u32, 12289>;", "1", "out[0] = big[0];", "49168 bytes"),
        ("", "64, 17", "out[0] = 1u;", "1088 invocations"),
    ];
    for (items, size, body, name) in cases {
        let shader = parse_shader(&format!("{items}\n{OUT}@compute @workgroup_size({size}) fn main() {{ {body} }}"));
        let fault = translate(&shader).unwrap_err();
        let kind = if name.starts_with(char::is_numeric) { ErrorKind::Unsupported } else { ErrorKind::Kernel };
        assert!(fault.kind() == kind && fault.to_string().contains(name), "{fault}");
    }
}

#[test]
fn every_variant_translates_and_leaves_out_what_only_wgpu_needs() {
    let shaders = crate::tests::variants::plain_shaders();
    let translated = Vec::from_iter(shaders.iter().map(|shader| translate(shader).unwrap()));
    // Names from the bodies of `rounded_quotient` and `opaque_to_driver_bits`.
    for name in [" doubled = ", " unseen_zero = "] {
        assert!(shaders.iter().any(|shader| shader.source.text().contains(name)), "{name}");
        assert!(!translated.iter().any(|text| text.contains(name)), "{name}");
    }
}

/// The shaders of these tests, for the real compiler.
pub(in crate::backend::cuda) fn shaders() -> Vec<Arc<Shader>> {
    let others = [LAYOUT, HALF_LAYOUT, OUT_OF_BOUNDS, POSITIONS].map(parse_shader);
    CLAIMS.iter().map(Claims::shader).chain(others).chain(crate::backend::matrix_trial::shaders()).collect()
}
