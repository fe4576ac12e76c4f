//! Tests the backend directly, with shaders and dispatches that no op would give it.

use super::*;
use crate::backend::Binding;
use crate::tests::parse_shader;

const ADD: &str = "
    @group(0) @binding(0) var<uniform> term: u32;
    @group(0) @binding(1) var<storage> x: array<u32, 8>;
    @group(0) @binding(2) var<storage, read_write> y: array<u32>;
    @compute @workgroup_size(4)
    fn main(@builtin(local_invocation_index) i: u32) { y[i] = x[i] + term; }";

fn open(portable: bool) -> Option<Wgpu> {
    open_with(GpuOptions { portable, ..GpuOptions::default() })
}

fn open_with(options: GpuOptions) -> Option<Wgpu> {
    let Some(adapter) = adapters().into_iter().next() else {
        crate::tests::skip("no GPU adapter");
        return None;
    };
    Some(Wgpu::open(&adapter, options).unwrap())
}

fn launch(gpu: &Wgpu, code: &Executable, params: &[u32], ranges: &[(&Memory, Range<u64>)], groups: u32) -> Result<()> {
    let bindings: Vec<Binding> = ranges.iter().cloned().map(|(memory, bytes)| Binding { memory, bytes }).collect();
    gpu.launch(&Dispatch { program: code, params, bindings: &bindings, grid: [groups, 1, 1], work: 4 })
}

fn read(gpu: &Wgpu, memory: &Memory, bytes: Range<u64>) -> Vec<u8> {
    let mut target = vec![0; (bytes.end - bytes.start) as usize];
    Backend::read(gpu, memory, bytes).unwrap().finish(&mut target).unwrap();
    target
}

#[test]
fn a_bad_dispatch_fails_alone_and_leaves_its_batch_whole() {
    let (Some(gpu), Some(other)) = (open(false), open(false)) else {
        return;
    };
    let program = gpu.compile(&parse_shader(ADD)).unwrap();
    let [x, y, z] = [(); 3].map(|()| gpu.alloc(512).unwrap());
    let foreign = other.alloc(512).unwrap();
    gpu.write(&x, bytemuck::bytes_of(&[1_u32, 2, 3, 4])).unwrap();
    launch(&gpu, &program, &[10], &[(&x, 0..32), (&y, 0..32)], 1).unwrap();
    let bad = [
        ("a missing binding", vec![(&y, 0..32)], 1),
        ("one buffer read and written", vec![(&y, 0..32), (&y, 256..288)], 1),
        ("a binding shorter than its type", vec![(&x, 0..16), (&y, 0..32)], 1),
        ("an empty binding", vec![(&x, 0..32), (&y, 0..0)], 1),
        ("a binding past its buffer", vec![(&x, 0..32), (&y, 256..1024)], 1),
        ("a misaligned binding", vec![(&x, 2..34), (&y, 0..32)], 1),
        ("another device's buffer", vec![(&foreign, 0..32), (&y, 0..32)], 1),
        ("too many workgroups", vec![(&x, 0..32), (&y, 0..32)], 65_536),
    ];
    for (what, ranges, groups) in bad {
        assert!(launch(&gpu, &program, &[0], &ranges, groups).is_err(), "{what}");
    }
    // With no parameters, the uniform reads as zero.
    launch(&gpu, &program, &[], &[(&y, 0..32), (&z, 0..32)], 1).unwrap();
    assert_eq!(read(&gpu, &z, 0..16), bytemuck::bytes_of(&[11_u32, 12, 13, 14]));
}

#[test]
fn each_of_many_dispatches_sees_its_own_parameters() {
    let Some(gpu) = open(false) else { return };
    let program = gpu.compile(&parse_shader(ADD)).unwrap();
    let pair = [(); 2].map(|()| gpu.alloc(256).unwrap());
    gpu.write(&pair[1], &[0; 16]).unwrap();
    for term in 1..=3000 {
        let (from, to) = (&pair[term as usize % 2], &pair[(term as usize + 1) % 2]);
        launch(&gpu, &program, &[term], &[(from, 0..32), (to, 0..32)], 1).unwrap();
        gpu.pace().unwrap();
    }
    assert_eq!(read(&gpu, &pair[1], 0..4), (3000_u32 * 3001 / 2).to_le_bytes());
}

#[test]
fn parameters_that_come_again_are_not_uploaded_again_and_are_right_after_the_buffer_starts_over() {
    let Some(gpu) = open(false) else { return };
    let program = gpu.compile(&parse_shader(ADD)).unwrap();
    let pair = [(); 2].map(|()| gpu.alloc(256).unwrap());
    gpu.write(&pair[0], &[0; 16]).unwrap();
    let add_twice = |term: u32| {
        launch(&gpu, &program, &[term], &[(&pair[0], 0..32), (&pair[1], 0..32)], 1).unwrap();
        launch(&gpu, &program, &[7], &[(&pair[1], 0..32), (&pair[0], 0..32)], 1).unwrap();
    };
    let has_nothing_to_upload = || lock(&gpu.queue).batch.has_room(uniforms::BATCH_BYTES, 0, u64::MAX);
    add_twice(1);
    assert!(!has_nothing_to_upload());
    gpu.synchronize().unwrap();
    add_twice(1);
    assert!(has_nothing_to_upload());
    assert_eq!(read(&gpu, &pair[0], 0..4), 16_u32.to_le_bytes());

    let wide =
        parse_shader(&ADD.replace("term: u32", "terms: array<vec4<u32>, 1024>").replace("+ term", "+ terms[0].x"));
    let wide = gpu.compile(&wide).unwrap();
    let rounds = 3 * (uniforms::BUFFER_BYTES >> 14) as u32;
    for term in 1..=rounds {
        launch(&gpu, &wide, &[term], &[(&pair[0], 0..32), (&pair[1], 0..32)], 1).unwrap();
        launch(&gpu, &program, &[7], &[(&pair[1], 0..32), (&pair[0], 0..32)], 1).unwrap();
    }
    assert_eq!(read(&gpu, &pair[0], 0..4), (16 + 7 * rounds + rounds * (rounds + 1) / 2).to_le_bytes());
}

#[test]
fn finished_work_raises_the_budget_of_its_own_pipeline_unless_the_user_has_fixed_it() {
    for fixed in [None, Some(1 << 20)] {
        let Some(gpu) = open_with(GpuOptions { work_budget: fixed, ..GpuOptions::default() }) else { return };
        let [fast, other] = [(); 2].map(|()| gpu.compile(&parse_shader(ADD)).unwrap());
        let pair = [(); 2].map(|()| gpu.alloc(256).unwrap());
        let bindings = pair.each_ref().map(|memory| Binding { memory, bytes: 0..32 });
        // So much work is claimed that any adapter seems fast, however busy the machine is.
        gpu.launch(&Dispatch { program: &fast, params: &[], bindings: &bindings, grid: [1; 3], work: 1 << 55 })
            .unwrap();
        gpu.synchronize().unwrap();
        assert_eq!(gpu.work_budget(&fast) > gpu.limits.work_budget, fixed.is_none());
        assert_eq!(gpu.work_budget(&other), gpu.limits.work_budget);
    }
}

#[test]
fn any_range_of_bytes_survives_a_trip_in_pieces() {
    let Some(gpu) = open(false) else { return };
    let chunk = staging::MAX_BYTES;
    let length = 5 * chunk + 3;
    let data: Vec<u8> = (0..length).map(|at| (at % 251) as u8).collect();
    let memory = gpu.alloc(length.next_multiple_of(256)).unwrap();
    gpu.write(&memory, &data).unwrap();
    for bytes in [0..length, 1..2, 3..9, chunk - 1..2 * chunk + 1, 5..chunk + 4, length - 1..length] {
        let expected = &data[bytes.start as usize..bytes.end as usize];
        assert!(read(&gpu, &memory, bytes.clone()) == expected, "{bytes:?}");
    }
}

#[test]
fn a_read_is_right_whether_it_ends_while_polling_or_while_sleeping() {
    for spin in [Duration::from_nanos(1), Duration::from_secs(60)] {
        let Some(mut gpu) = open(false) else { return };
        gpu.spin = spin;
        let memory = gpu.alloc(256).unwrap();
        gpu.write(&memory, &[1, 2, 3]).unwrap();
        assert_eq!(read(&gpu, &memory, 0..3), [1, 2, 3]);
        assert!(gpu.driver.known_finished(lock(&gpu.queue).latest()));
    }
}

#[test]
fn a_read_sees_the_bytes_of_the_moment_it_was_started() {
    let Some(gpu) = open(false) else { return };
    let memory = gpu.alloc(256).unwrap();
    gpu.write(&memory, &[1, 2, 3]).unwrap();
    let early = Backend::read(&gpu, &memory, 0..3).unwrap();
    gpu.write(&memory, &[4, 5, 6]).unwrap();
    assert_eq!(read(&gpu, &memory, 0..3), [4, 5, 6]);
    let mut target = [0; 3];
    early.finish(&mut target).unwrap();
    assert_eq!(target, [1, 2, 3]);
}

#[test]
fn a_portable_device_refuses_what_webgpu_does_not_promise() {
    let Some(gpu) = open(true) else { return };
    let nine: String = (3..=9).map(|n| format!("@group(0) @binding({n}) var<storage> x{n}: array<u32>;")).collect();
    let big = "var<workgroup> big: array<u32, 4097>;";
    let cases = [
        (ADD.replace("size(4)", "size(32, 16)"), "512 invocations"),
        (format!("{nine}{ADD}"), "9 storage buffers"),
        (format!("{big}{}", ADD.replace("term;", "big[i];")), "16400 bytes of workgroup memory"),
        (ADD.replace("+ term", "+ subgroupAdd(term)"), "optional feature"),
    ];
    for (text, expected) in cases {
        let fault = gpu.compile(&parse_shader(&text)).err().expect(expected);
        assert_eq!(fault.kind(), ErrorKind::Unsupported);
        assert!(fault.to_string().contains(expected), "{fault}");
    }
    let limits = gpu.limits();
    assert_eq!((limits.max_binding_bytes, limits.max_buffer_bytes, limits.f64), (128 << 20, 256 << 20, false));
}

#[test]
fn a_shader_that_wgpu_refuses_is_a_kernel_error_and_harms_nothing() {
    let Some(gpu) = open(false) else { return };
    let fault = gpu.compile(&parse_shader(&ADD.replace("size(4)", "size(1024, 1024)"))).err().unwrap();
    assert_eq!(fault.kind(), ErrorKind::Kernel);
    assert!(fault.to_string().starts_with("sample: "), "{fault}");
    gpu.compile(&parse_shader(ADD)).unwrap();
}
