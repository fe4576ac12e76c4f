//! Forces each candidate of the tuning table in turn, and checks that its shader is the one compiled and that its
//! results are right, both in checked mode and on an adapter.

use ndarray::s;

use super::test_device::{Compiled, TestDevice};
use super::windows::{CASE, Case};
use crate::op::tuning::{Class, Features, ShapeClass, Tuning};
use crate::op::{Epilogue, Function};
use crate::testing::check_close;
use crate::{Conv, DType, Device, Result, Tensor};

/// Each candidate's name, and the text that identifies its shader. `tiles.rs` tests the sizes of the wide tiles.
const KERNELS: [(&str, &[&str]); 10] = [
    ("tiles", &["fn slab_product"]),
    ("wide32", &["fn stage_block"]),
    ("wide64", &["fn stage_block"]),
    ("wide128", &["fn stage_block"]),
    ("blocks", &["fn plus_step", "MEMBERS = 1u"]),
    ("shuffled16", &["fn plus_step", "MEMBERS = 4u", "subgroupShuffleXor"]),
    ("shuffled32", &["fn plus_step", "MEMBERS = 8u", "subgroupShuffleXor"]),
    ("dots", &["fn matmul_dots"]),
    ("gemv", &["fn matmul_gemv", "fn team_combine"]),
    ("gemv-subgroups", &["fn matmul_gemv", "subgroupShuffleXor"]),
];
const ROW_STYLES: [(&str, &[&str]); 3] = [
    ("plain", &["fn load_x"]),
    ("barriers", &["fn vector_x", "fn team_combine"]),
    ("subgroups", &["fn vector_x", "subgroupShuffleXor"]),
];

/// Tuning changes that use split-K wherever it is possible, and allow teams of every size.
const EAGER: &str = "f16=on,groups=512,part=128,team=256";

/// The tuning changes that give every product to one kernel.
pub(crate) fn forcing(kernel: &str) -> String {
    format!("{},{EAGER}", ShapeClass::NAMES.map(|class| format!("{class}={kernel}")).join(","))
}

/// A device, and each shader that it has compiled.
pub(super) struct Subject {
    pub device: Device,
    pub compiled: Compiled,
    /// Whether to leave out most cases, as an adapter takes long to compile each.
    is_brief: bool,
}

impl Subject {
    pub fn new(test_device: TestDevice, is_brief: bool) -> Self {
        let (device, compiled) = test_device.open_recording();
        Self { device, compiled, is_brief }
    }

    fn checked(changes: &str) -> Self {
        let device = TestDevice::checked().ordering_as_wgpu();
        Self::new(device.limits(|limits| limits.tuning = Tuning::PLAIN.with(changes).unwrap()), false)
    }

    /// Whether one of the compiled shaders contains all of `marks`.
    pub fn has_compiled(&self, marks: &[&str]) -> bool {
        self.compiled.lock().unwrap().iter().any(|shader| marks.iter().all(|mark| shader.source.text().contains(mark)))
    }

    #[track_caller]
    pub fn assert_compiled(&self, marks: &[&str]) {
        assert!(self.has_compiled(marks), "no shader has {marks:?}");
    }

    /// Asserts that `work` gives the same result on this device as on the CPU.
    pub fn check(&self, what: &str, tolerance: f64, work: impl Fn(&Device) -> Result<Tensor>) {
        let outcome =
            work(&self.device).and_then(|got| check_close(&got, &work(&Device::cpu())?, tolerance, tolerance));
        outcome.unwrap_or_else(|error| panic!("{what}: {error}"));
    }

    /// All of the cases, or only the first if the run is brief.
    pub fn cases_to_run<'a, T>(&self, cases: &'a [T]) -> &'a [T] {
        if self.is_brief { &cases[..1] } else { cases }
    }
}

/// Small multiples of `unit`, whose products sum exactly in any order.
pub(super) fn exact_values(shape: &[usize], seed: usize, unit: f32, dtype: DType, device: &Device) -> Result<Tensor> {
    let value = |at: usize| ((at + seed).wrapping_mul(2_654_435_761) % 1_000_003 % 7) as f32 * unit - 3.0 * unit;
    let values = Tensor::from_vec((0..shape.iter().product()).map(value).collect(), shape, &Device::cpu())?;
    values.cast(dtype)?.to_device(device)
}

/// How a batch of matrices lies in memory.
#[derive(Clone, Copy, Debug)]
pub(super) enum Order {
    Rows,
    Columns,
    /// Backwards along one axis, with gaps along the other, and from an odd offset.
    Scattered,
}

pub(super) fn matrices(
    [batch, rows, columns]: [usize; 3],
    order: Order,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    let of = |shape: &[usize]| exact_values(shape, rows, 0.25, dtype, device);
    match order {
        Order::Rows => of(&[batch, rows, columns]),
        Order::Columns => of(&[batch, columns, rows])?.transpose(1, 2),
        Order::Scattered => of(&[batch, rows, 2 * columns + 1])?.slice(s![.., ..;-1, 1..;2]),
    }
}

fn check_kernel(subject: &Subject, (kernel, marks): (&str, &[&str])) {
    use DType::{BF16, F16, F32};
    use Order::{Columns, Rows, Scattered};
    #[rustfmt::skip]
    let products = [
        ([2, 37, 301, 13], [Scattered, Columns], [F32, F16]),
        ([1, 12, 72, 136], [Columns, Rows], [F32, F16]),
        ([1, 131, 21, 35], [Rows, Rows], [F32, F32]),
        ([1, 8, 68, 20], [Rows, Columns], [F16, F16]),
        ([3, 9, 7, 11], [Columns, Scattered], [F16, F16]),
        ([1, 16, 40, 12], [Columns, Columns], [BF16, BF16]),
        ([19, 5, 3, 6], [Rows, Rows], [F32, F32]),
        ([1, 1, 4100, 6], [Rows, Columns], [F32, F32]),
        ([1, 1, 530, 132], [Rows, Rows], [F32, F32]),
        ([2, 45, 70, 1], [Rows, Scattered], [F32, F32]),
        ([1, 3, 8500, 2], [Rows, Rows], [F32, F32]),
        ([1, 5, 0, 6], [Rows, Rows], [F32, F32]),
    ];
    for case @ &([batch, m, k, n], orders, dtypes) in subject.cases_to_run(&products) {
        subject.check(&format!("{kernel}: {case:?}"), 0.0, |device| {
            let a = matrices([batch, m, k], orders[0], dtypes[0], device)?;
            let b = matrices([batch, k, n], orders[1], dtypes[1], device)?;
            let bias = exact_values(&[n], 5, 1.0, dtypes[0], device)?.flip(0)?;
            let residual = matrices([batch, m, n], Columns, dtypes[0], device)?;
            let activation = Some(Function::known("abs", F32));
            a.product(
                "matmul",
                &b,
                Epilogue { bias: Some(&bias), activation, residual: Some(&residual), ..Epilogue::NONE },
            )
        });
    }
    subject.assert_compiled(marks);
    subject.assert_compiled(&[marks[0], "enable f16;"]);
    if subject.is_brief || marks[0].starts_with("fn matmul") {
        return;
    }
    for [channels, filters, groups] in [[6, 38, 2], [31, 7, 1]] {
        subject.check(&format!("{kernel}: conv2d of {channels} channels"), 0.0, |device| {
            let x = exact_values(&[2, 11, 7, channels], 1, 0.25, F32, device)?.permute([0, 3, 1, 2])?;
            let weight = exact_values(&[filters, channels / groups, 3, 3], 2, 0.25, F32, device)?;
            let options = Conv::default().padding(1).stride([1, 2]).groups(groups);
            x.conv2d(&weight, Some(&exact_values(&[filters], 3, 1.0, F32, device)?), options)
        });
    }
    subject.assert_compiled(&[&["fn conv_tiles"], marks].concat());
    Case { outputs: 38, groups: 2, ..CASE }.check(subject);
    assert_eq!(subject.has_compiled(&["fn channel_vectors"]), kernel != "tiles");
}

fn check_rows(subject: &Subject, (style, marks): (&str, &[&str])) {
    for &len in subject.cases_to_run(&[1100, 4, 36, 4100, 33_000]) {
        let of = |shape: &[usize], device: &Device| exact_values(shape, 1, 0.25, DType::F32, device);
        let x = |device: &Device| of(&[3, len + 8], device)?.narrow(1, 4, len)?.flip(0);
        let what = format!("{style}: rows of {len}");
        subject.check(&what, 1e-6, |device| x(device)?.softmax(1));
        subject
            .check(&what, 1e-5, |device| x(device)?.layer_norm(&of(&[len], device)?, Some(&of(&[len], device)?), 0.1));
        subject.check(&what, 1e-6, |device| x(device)?.mean(1));
        if !subject.is_brief {
            subject.check(&what, 1e-6, |device| x(device)?.log_softmax(1));
            subject.check(&what, 1e-5, |device| x(device)?.rms_norm(&of(&[len], device)?, 0.1));
            subject.check(&what, 0.0, |device| of(&[3, len], device)?.sum(..));
            subject.check(&what, 0.0, |device| x(device)?.max(..));
            subject.check(&what, 0.0, |device| x(device)?.all(1));
        }
    }
    subject.check(&format!("{style}: a chain"), 0.0, |device| {
        let of = |shape: &[usize]| exact_values(shape, shape[0], 0.25, DType::F32, device);
        let mut others =
            vec![of(&[132])?, of(&[33, 1])?, of(&[33, 133])?.narrow(1, 1, 132)?, of(&[132, 33])?.transpose(0, 1)?];
        others.extend([of(&[33, 132])?.flip(0)?, of(&[33, 132])?.flip(1)?]);
        let sum = others.iter().try_fold(of(&[33, 132])?, |sum, other| sum.mul(2)?.add(other))?;
        let mut target = of(&[34, 140])?;
        target.assign(s![1.., 4..136], &sum)?;
        Ok(target)
    });
    if style != "plain" {
        subject.assert_compiled(&["fn each_vec4", "fn load_pack_in6"]);
    }
    for entry in ["fn softmax", "fn normalize"] {
        subject.assert_compiled(&[&[entry], marks].concat());
    }
    subject.assert_compiled(&["fn reduce_", marks[0]]);
}

#[test]
fn each_style_of_rows_is_taken_and_passes_checked_mode() {
    ROW_STYLES.into_iter().for_each(|style| check_rows(&Subject::checked(&format!("rows={}", style.0)), style));
}

#[test]
fn these_tests_name_every_candidate() {
    let values = |wanted| Class::Discrete.columns().into_iter().find(|column| column.0 == wanted).unwrap().1;
    assert_eq!(values("large"), KERNELS.map(|kernel| kernel.0));
    assert_eq!(values("rows"), ROW_STYLES.map(|style| style.0));
}

#[test]
fn each_kernel_is_taken_and_passes_checked_mode() {
    KERNELS.into_iter().for_each(|kernel| check_kernel(&Subject::checked(&forcing(kernel.0)), kernel));
}

#[test]
fn smaller_teams_are_taken_and_pass_checked_mode() {
    for team in [1, 8, 32] {
        let subject = Subject::checked(&format!("team={team},gemv=gemv-subgroups"));
        let of = |shape: &[usize], device: &Device| exact_values(shape, 1, 0.25, DType::F32, device);
        let len = 100 * team + 27;
        subject.check("softmax", 1e-6, |device| of(&[3, len], device)?.softmax(1));
        subject.check("rms_norm", 1e-5, |device| of(&[3, len], device)?.rms_norm(&of(&[len], device)?, 0.1));
        subject.check("sum", 0.0, |device| of(&[3, len], device)?.sum(1));
        subject.check("linear", 0.0, |device| of(&[4101], device)?.linear(&of(&[5, 4101], device)?, None));
        for entry in ["fn softmax", "fn normalize_rows", "fn reduce_pass", "fn matmul_gemv"] {
            subject.assert_compiled(&[entry, &format!("TEAM = {team}u")]);
        }
    }
}

#[test]
fn each_column_picks_for_its_own_shapes_alone() {
    let shapes = [[1, 1024, 1024], [1, 500, 300], [1, 100, 300], [1, 9000, 20], [40, 9, 9], [7, 300, 2]];
    for (column, name) in ShapeClass::NAMES.into_iter().enumerate() {
        for (class, [batch, m, n]) in shapes.into_iter().enumerate() {
            let tuning = Tuning::PLAIN.with(&format!("{name}=wide64")).unwrap();
            let subject = Subject::new(TestDevice::idle().limits(|limits| limits.tuning = tuning), true);
            let zeros = |shape| Tensor::zeros(shape, DType::F32, &subject.device).unwrap();
            drop(zeros([batch, m, 8]).matmul(&zeros([batch, 8, n])).unwrap());
            assert_eq!(subject.has_compiled(&["fn stage_block"]), class == column, "{name} and {:?}", [batch, m, n]);
        }
    }
}

#[test]
fn a_row_needs_no_feature_that_the_adapter_lacks_and_a_change_that_does_is_refused() {
    let bare = Features { subgroup: 0, f16: false, matrices: None };
    for class in [Class::Discrete, Class::Integrated, Class::Software] {
        let row = format!("{:?}", Tuning::of(class, bare, "").unwrap());
        let needs = ["true", "Subgroups", "Registers(4)", "Registers(8)"];
        assert!(!needs.iter().any(|need| row.contains(need)), "{row}");
        for change in [
            "f16=on",
            "matrices=32",
            "large=shuffled16",
            "gemv=gemv-subgroups",
            "attention-shuffles=on",
            "rows=subgroups",
        ] {
            assert!(Tuning::of(class, bare, change).unwrap_err().contains("the adapter lacks"));
        }
    }
    assert!(Tuning::PLAIN.with("huge=tiles").unwrap_err().contains("large, medium"));
    assert!(Tuning::PLAIN.with("large").unwrap_err().contains("tiles, wide32"));
}

#[cfg(feature = "wgpu")]
mod on_an_adapter {
    use super::*;
    use crate::backend::adapter::GpuOptions;
    use crate::backend::wgpu::{Wgpu, adapters};
    use crate::tests::attention;
    use crate::{ErrorKind, tests};

    /// The variable that gives lavapipe subgroups of 4 lanes. The test sets it in a child process.
    const NARROW: (&str, &str) = ("LP_NATIVE_VECTOR_WIDTH", "128");

    fn open(tuning: &str) -> Result<Subject> {
        let backend = Wgpu::open(&adapters()[0], GpuOptions { tuning, ..GpuOptions::default() })?;
        Ok(Subject::new(TestDevice::on(Box::new(backend)).ordering_as_wgpu(), !tests::is_full_run()))
    }

    fn check_each(wanted: impl Fn(&str, &[&str]) -> bool) {
        if adapters().is_empty() {
            return tests::skip("no GPU adapter");
        }
        let check = |changes: String, how: &dyn Fn(&Subject)| match open(&changes) {
            Err(error) if error.kind() == ErrorKind::Unsupported => tests::skip(&error.to_string()),
            subject => how(&subject.unwrap()),
        };
        for kernel in KERNELS.into_iter().filter(|kernel| wanted(kernel.0, kernel.1)) {
            check(forcing(kernel.0), &|subject| check_kernel(subject, kernel));
        }
        // Debian's lavapipe has no cooperative matrices.
        let on_matrices = attention::MATRICES.into_iter().filter(|it| open(it.0).is_ok());
        for candidate in attention::TEAMS.into_iter().chain(on_matrices).filter(|it| wanted(it.0, it.2)) {
            check(candidate.0.into(), &|subject| attention::check(subject, candidate));
        }
        for style in ROW_STYLES.into_iter().filter(|style| wanted(style.0, style.1)) {
            check(format!("rows={},{EAGER}", style.0), &|subject| check_rows(subject, style));
        }
    }

    #[test]
    fn each_candidate_is_taken_and_right() {
        // The op suite already runs the plain candidates, on a portable device. Such small products take the same
        // wide tile whatever its limit.
        check_each(|name, _| !["tiles", "dots", "plain", "wide32", "wide64"].contains(&name));
    }

    #[test]
    fn f16_loads_keep_subnormals_infinities_and_nan() {
        if adapters().is_empty() {
            return tests::skip("no GPU adapter");
        }
        let subject = open("").unwrap();
        subject.check("every F16 times 1", 0.0, |device| {
            let weight = Tensor::from_vec((0..=u16::MAX).map(half::f16::from_bits).collect(), [1 << 16, 1], device)?;
            Tensor::from_slice(&[1.0_f32], [1], device)?.linear(&weight, None)
        });
    }

    #[test]
    fn subgroup_variants_are_right_with_subgroups_of_four() {
        if !adapters().first().is_some_and(|adapter| adapter.name.contains("llvmpipe")) {
            return tests::skip("the first adapter is not lavapipe, whose subgroups' width can be set");
        }
        if std::env::var(NARROW.0).as_deref() == Ok(NARROW.1) {
            assert!(open("large=shuffled32").is_err_and(|error| error.to_string().contains("subgroup: 4")));
            return check_each(|name, marks| name != "shuffled32" && marks.contains(&"subgroupShuffleXor"));
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        // Mesa's shader cache might not tell the subgroup widths apart.
        tests::rerun(child.env(NARROW.0, NARROW.1).env("MESA_SHADER_CACHE_DISABLE", "true")).unwrap();
    }
}
