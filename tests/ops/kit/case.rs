//! Runs an op's conformance test over a matrix of dtypes, layouts, sizes and targets.
//!
//! A test gives [`conform`] a list of sizes and a closure. For each cell of the matrix the closure gets a [`Case`],
//! asks it for inputs, and passes the op and its reference to [`Case::check`]. The default run takes a sample of the
//! cells, and `WGTENSOR_TEST_FULL=1` takes nearly all of them.

use std::fmt::Debug;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use test_support::{Outcome, Stop, Suite, Target, fail, is_full_run};
use wgtensor::{DType, Device, ErrorKind, Result, Tensor};

use super::{Array, Contract, DTYPES, Expected, Layout, Rng, Values, compare, cover};

/// The same values on the host and on the device.
#[derive(Clone)]
pub struct Input {
    pub array: Array,
    pub tensor: Tensor,
}

impl Deref for Input {
    type Target = Array;
    fn deref(&self) -> &Array {
        &self.array
    }
}

/// One cell of the matrix. It makes the op's inputs and checks its result.
pub struct Case {
    pub device: Device,
    pub dtype: DType,
    /// Seeded by the cell, but not by its target, so that all targets see the same inputs.
    pub rng: Rng,
    op: &'static str,
    contract: Contract,
    layout: Layout,
    inputs: Vec<(Layout, Array)>,
    notes: String,
    has_f64: bool,
    /// Whether the test has compared anything. A cell that has not is a failure, since it would seem to be covered.
    is_checked: bool,
}

impl Case {
    /// An input of the case's dtype.
    pub fn input(&mut self, shape: &[usize], values: Values) -> Outcome<Input> {
        self.input_of(self.dtype, shape, values)
    }

    pub fn input_of(&mut self, dtype: DType, shape: &[usize], values: Values) -> Outcome<Input> {
        let array = values.array(dtype, shape, &mut self.rng);
        self.place(array)
    }

    /// Uploads `array` as the next input. The first input has the case's layout. Each later one has, at random, that
    /// layout, the contiguous one or any other.
    pub fn place(&mut self, array: Array) -> Outcome<Input> {
        let other = self.rng.pick(&Layout::ALL);
        let mut layout = self.rng.pick(&[self.layout, Layout::Contiguous, other]);
        if self.inputs.is_empty() {
            layout = self.layout;
        } else if layout == Layout::Broadcast && self.inputs.iter().any(|(l, _)| *l == layout) {
            // Two broadcast inputs could make every term of a product alike, which tests little.
            layout = Layout::Contiguous;
        }
        self.place_as(layout, array)
    }

    /// Uploads `array` contiguously whatever the case's layout, for inputs that must keep all their values.
    pub fn dense(&mut self, array: Array) -> Outcome<Input> {
        self.place_as(Layout::Contiguous, array)
    }

    fn place_as(&mut self, layout: Layout, array: Array) -> Outcome<Input> {
        let input = layout.place(array, &self.device, &mut self.rng)?;
        self.has_f64 |= input.dtype == DType::F64;
        self.inputs.push((layout, input.array.clone()));
        Ok(input)
    }

    /// Makes an optional input, such as a bias, in two cases out of three.
    pub fn sometimes(&mut self, make: impl FnOnce(&mut Case) -> Outcome<Input>) -> Outcome<Option<Input>> {
        (!self.rng.one_in(3)).then(|| make(self)).transpose()
    }

    /// Makes a random choice, and records it for the message of a failure.
    pub fn note<T: Debug>(&mut self, choose: impl FnOnce(&mut Rng) -> T) -> T {
        let choice = choose(&mut self.rng);
        self.notes += &format!(" {choice:?}");
        choice
    }

    /// Checks that `op` matches `reference` within the op's tolerance, and gives the same bits when it runs again. If
    /// the op does not take the case's dtype, it checks for a dtype error instead.
    pub fn check<E: Into<Expected>>(&mut self, op: impl Fn() -> Result<Tensor>, reference: impl Fn() -> E) -> Outcome {
        self.judge(&op, &|| reference().into())
    }

    fn judge(&mut self, op: &dyn Fn() -> Result<Tensor>, reference: &dyn Fn() -> Expected) -> Outcome {
        self.is_checked = true;
        if !self.contract.dtypes.contains(&self.dtype) {
            return self.check_error(op(), ErrorKind::DType, &format!("{:?}", self.dtype));
        }
        let actual = Array::download(&op()?)?;
        self.has_f64 |= actual.dtype == DType::F64;
        if let Some(wrong) = compare(&actual, &reference(), self.contract.tolerance) {
            let aligned = self.inputs.iter().filter(|(_, input)| input.shape == actual.shape);
            let aligned = aligned.filter(|(_, input)| input.rank() == wrong.index.len());
            let there: Vec<_> = aligned.map(|(_, input)| input.at(&wrong.index)).collect();
            return fail(format!("{}; inputs there: {there:?}", wrong.message));
        }
        let again = Array::download(&op()?)?;
        if !again.values.iter().zip(&actual.values).all(|(a, b)| a.is_identical(*b)) {
            return fail("a second run gave other bits");
        }
        Ok(())
    }

    /// Checks that `result` is an error of this `kind`, whose message starts with the op's name and contains `value`.
    pub fn check_error(&mut self, result: Result<Tensor>, kind: ErrorKind, value: &str) -> Outcome {
        self.is_checked = true;
        let Err(error) = result else {
            return fail(format!("no {kind:?} error"));
        };
        let message = error.to_string();
        if error.kind() == kind && message.starts_with(self.op) && message.contains(value) {
            return Ok(());
        }
        fail(format!("{:?} {message:?} is no {kind:?} error of this op naming {value}", error.kind()))
    }

    /// Only F64 may fall back, and only on an adapter that may lack it.
    fn check_fallbacks(&self, target: Target, count: u64) -> Outcome {
        if count == 0 || (self.has_f64 && target.may_lack_f64(&self.device)) {
            return Ok(());
        }
        fail(format!("{count} ops fell back to the CPU"))
    }
}

/// Registers the test `op::conforms` for each target. `body` runs for each cell, with that cell's entry of `sizes`. It
/// also runs with the first entry for each dtype that the op must refuse.
pub fn conform<S: Debug + Send + Sync + 'static>(
    suite: &mut Suite,
    op: &'static str,
    sizes: impl Into<Vec<S>>,
    body: impl Fn(&mut Case, &S) -> Outcome + Send + Sync + 'static,
) {
    conform_as(suite, op, "conforms", sizes, body);
}

/// As [`conform`], for a further test of the same op, which is named `op::behaviour`.
pub fn conform_as<S: Debug + Send + Sync + 'static>(
    suite: &mut Suite,
    op: &'static str,
    behaviour: &str,
    sizes: impl Into<Vec<S>>,
    body: impl Fn(&mut Case, &S) -> Outcome + Send + Sync + 'static,
) {
    conform_in(suite, op, behaviour, Contract::of(op).dtypes, sizes, body);
}

/// As [`conform_as`], for a behaviour that only these dtypes have.
pub fn conform_in<S: Debug + Send + Sync + 'static>(
    suite: &mut Suite,
    op: &'static str,
    behaviour: &str,
    dtypes: &'static [DType],
    sizes: impl Into<Vec<S>>,
    body: impl Fn(&mut Case, &S) -> Outcome + Send + Sync + 'static,
) {
    let sizes = sizes.into();
    let labels = sizes.iter().map(|size| format!("{size:?}")).collect();
    let body = Box::new(move |case: &mut Case, size: usize| body(case, &sizes[size]));
    Matrix { op, dtypes, labels, body }.register(suite, behaviour);
}

/// The ops that CUDA may run as one of `kernels/` or in cuBLAS, and not as their shaders.
const TUNED_ON_CUDA: &str =
    "matmul linear einsum attention sum mean max min prod softmax log_softmax layer_norm rms_norm";

type Body = dyn Fn(&mut Case, usize) -> Outcome + Send + Sync;

struct Matrix {
    op: &'static str,
    /// The first is the most common one, which is tested at every size.
    dtypes: &'static [DType],
    /// A description of each size, for messages and seeds.
    labels: Vec<String>,
    body: Box<Body>,
}

#[derive(Clone, Copy)]
struct Cell {
    dtype: DType,
    layout: Layout,
    size: usize,
    target: Target,
}

impl Matrix {
    fn register(self, suite: &mut Suite, behaviour: &str) {
        let name = format!("{}::{behaviour}", self.op);
        let matrix = Arc::new(self);
        let planner = Arc::clone(&matrix);
        let cells = LazyLock::new(move || planner.cells());
        suite.test_on(&name, Target::ALL, move |target| matrix.run(target, &cells));
    }

    /// Chooses the cells to run. A row is `[dtype, layout, size]`, as indices.
    fn cells(&self) -> Vec<Cell> {
        let dtypes = self.dtypes;
        let counts = [dtypes.len(), Layout::ALL.len(), self.labels.len()];
        let mut rng = Rng::seeded(self.op);
        let mut taken = vec![];
        let mut take = |rows: &[Vec<usize>], targets: &[Target]| {
            for row in rows {
                let (dtype, layout, size) = (dtypes[row[0]], Layout::ALL[row[1]], row[2]);
                taken.extend(targets.iter().map(|&target| Cell { dtype, layout, size, target }));
            }
        };
        let [dtype_count, layout_count, size_count] = counts;
        let in_first_dtype = |size: usize| vec![0, rng.below(layout_count), size];
        let required: Vec<_> = (0..size_count).map(in_first_dtype).collect();
        let pairs = cover::pairwise(&counts, required, &mut rng);
        // A driver can take seconds to compile a shader variant, so the slow targets get `singles`, in which each
        // dtype, layout and size occurs at least once. The CPU runs the same shaders, and covers all the pairs.
        let dtype_of = |i: usize| {
            if i.is_multiple_of(2) { 0 } else { i / 2 % dtype_count }
        };
        let once = |i: usize| vec![dtype_of(i), (i + i / layout_count) % layout_count, i % size_count];
        // The first size is never empty, so it makes sure that each dtype computes something.
        let each_dtype = (1..dtype_count).map(|dtype| vec![dtype, 0, 0]);
        let singles = Vec::from_iter((0..size_count.max(layout_count)).map(once).chain(each_dtype));
        // CUDA's tuned kernels are not generated from the shaders, so no other target covers them and they need all the
        // pairs too.
        let (cuda_kernels, cuda_shaders) = match TUNED_ON_CUDA.split(' ').any(|op| op == self.op) {
            true => (&[Target::Cuda, Target::CudaNoCublas][..], &[Target::CudaUntuned, Target::CudaGraphs][..]),
            false => (&[][..], &Target::CUDAS[..]),
        };
        if is_full_run() {
            let everywhere = [&Target::CPUS[..], &[Target::CpuLoose], &Target::VULKANS, cuda_kernels].concat();
            take(&cover::every_row(&counts), &everywhere);
            take(&[singles, pairs].concat(), cuda_shaders);
        } else {
            take(&singles, &[&[Target::CpuChecked, Target::Vulkan][..], &Target::CUDAS].concat());
            // The portable device uses the plain shaders, which the CPU and CUDA also run, so a third of the rows is
            // enough.
            take(&Vec::from_iter(singles.into_iter().step_by(3)), &[Target::VulkanPortable]);
            take(&pairs, &[&[Target::Cpu, Target::CpuUntuned, Target::CpuLoose][..], cuda_kernels].concat());
        }
        let refused = DTYPES.into_iter().filter(|dtype| !Contract::of(self.op).dtypes.contains(dtype));
        let refused = refused.map(|dtype| Cell { dtype, layout: Layout::Contiguous, size: 0, target: Target::Cpu });
        taken.into_iter().chain(refused).collect()
    }

    fn run(&self, target: Target, cells: &[Cell]) -> Outcome {
        let (device, contract) = (target.open()?, Contract::of(self.op));
        let cells: Vec<&Cell> = cells.iter().filter(|cell| cell.target == target).collect();
        let failures = cells.iter().filter_map(|cell| self.failure(cell, &device, &contract));
        let failures: Vec<String> = failures.collect();
        if failures.is_empty() {
            return Ok(());
        }
        let first = failures[..failures.len().min(5)].join("\n");
        fail(format!("{} of {} cases failed, among them:\n{first}", failures.len(), cells.len()))
    }

    /// Runs one cell, and describes its failure if it has one.
    fn failure(&self, cell: &Cell, device: &Device, contract: &Contract) -> Option<String> {
        let label = format!("{:?} {:?} {}", cell.dtype, cell.layout, self.labels[cell.size]);
        let mut case = Case {
            device: device.clone(),
            dtype: cell.dtype,
            rng: Rng::seeded(&format!("{} {label}", self.op)),
            op: self.op,
            contract: contract.clone(),
            layout: cell.layout,
            inputs: vec![],
            notes: String::new(),
            has_f64: false,
            is_checked: false,
        };
        let before = device.stats().fallbacks;
        let outcome = (self.body)(&mut case, cell.size)
            .and_then(|()| if case.is_checked { Ok(()) } else { fail("the test checked nothing") })
            .and_then(|()| case.check_fallbacks(cell.target, device.stats().fallbacks - before));
        let (Stop::Failed(why) | Stop::Skipped(why) | Stop::NotBuilt(why)) = outcome.err()?;
        let inputs = case.inputs.iter().map(|(layout, x)| format!("{layout:?} {:?} {:?}", x.dtype, x.shape));
        let inputs = inputs.collect::<Vec<_>>().join(", ");
        Some(format!("- {label}{} ({inputs}):\n    {why}", case.notes))
    }
}
