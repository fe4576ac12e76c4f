//! Runs a table of WGSL expressions in one kernel, and names each expression whose value differs from Rust's.
//!
//! Each invocation takes one [`Row`] of operands and evaluates every [`Case`] on it. The operands come from a buffer,
//! so that no compiler can fold the expressions into constants.

use test_support::{Outcome, Target, fail};
use wgtensor::{DType, Kernel, Tensor};

const ROWS: usize = 256;
/// Words at which shifts, division and signedness have special cases.
const EDGES: [u32; 12] = [0, 1, 2, 7, 31, 32, 33, 0xffff, 0x7fff_ffff, 0x8000_0000, 0xffff_fff9, 0xffff_ffff];

/// One invocation's operands. A case's WGSL has variables of the same names.
#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub a: u32,
    pub b: u32,
    /// `m` and `n` are in `0..40`, so as shift counts they fall on both sides of 32.
    pub m: u32,
    pub n: u32,
    /// `i` and `j` are `a` and `b`, reinterpreted as signed.
    pub i: i32,
    pub j: i32,
    /// `x` and `y` are multiples of 1/8 from -4 to 4, which f16 holds exactly.
    pub x: f64,
    pub y: f64,
    /// A positive multiple of 1/8, at most 4.
    pub p: f64,
    /// A multiple of 1/16, strictly between -1 and 1.
    pub t: f64,
}

impl Row {
    /// Makes row `index`. In the first rows `a` and `b` run through every pair of [`EDGES`], and the rest are random.
    fn new(index: usize) -> Self {
        let mut random = test_support::random::Random::new(index as u64);
        let (a, b) = match EDGES.get(index / EDGES.len()) {
            Some(&a) => (a, EDGES[index % EDGES.len()]),
            None => (random.word(), random.word()),
        };
        let (m, n) = (random.word() % 40, random.word() % 40);
        let mut steps = |count: u32, first: f64| first + f64::from(random.word() % count) / 8.0;
        let (x, y, p, t) = (steps(65, -4.0), steps(65, -4.0), steps(32, 0.125), steps(31, -1.875) / 2.0);
        Self { a, b, m, n, i: a as i32, j: b as i32, x, y, p, t }
    }

    fn words(self) -> [u32; 8] {
        let [x, y, p, t] = [self.x, self.y, self.p, self.t].map(|value| (value as f32).to_bits());
        [self.a, self.b, self.m, self.n, x, y, p, t]
    }
}

/// The value that a case must have. A `Word` or a `Float` is compared exactly.
pub enum Expected {
    Word(u32),
    Float(f64),
    /// A float that is compared with a tolerance, which depends on the table's float type and on the target.
    Near(f64),
}

macro_rules! expected_from {
    ($($ty:ty => $variant:ident),*) => {$(
        impl From<$ty> for Expected {
            fn from(value: $ty) -> Self {
                Self::$variant(value as _)
            }
        }
    )*};
}
expected_from!(u32 => Word, i32 => Word, bool => Word, f64 => Float);

/// An expression, or `statements => expression`, and its value.
///
/// `$u`, `$i`, `$b`, `$w` and `$f` stand for u32, i32, bool, f32 and the table's float, or for vectors of them.
pub type Case = (&'static str, fn(Row) -> Expected);

/// Builds a list of [`Case`]s, as in `cases![r; "a + 1u" => r.a + 1,]`, where `r` names the [`Row`].
macro_rules! cases {
    ($row:ident; $($wgsl:literal => $expected:expr,)*) => {
        &[$(($wgsl, (|$row| { let _ = $row; $expected.into() }) as fn($crate::features::table::Row) -> $crate::features::table::Expected)),*]
    };
}
pub(super) use cases;

/// How the kernel gets its operands. Each way reaches different code in the backends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Operands {
    Scalar,
    /// The row's operands are one component of a `vec3`, beside those of other rows.
    Vector,
    /// The operands come from a uniform buffer. The interpreter has separate code for values that all lanes share.
    Uniform,
}

/// A list of cases, with what their shader needs.
pub struct Table<'a> {
    /// `f32` or `f16`.
    pub float: &'a str,
    /// Declarations at module scope.
    pub items: &'a str,
    /// Whether every case is also valid on vectors, and so is run on them too.
    pub is_componentwise: bool,
    pub cases: &'a [Case],
}

impl<'a> Table<'a> {
    pub fn new(cases: &'a [Case]) -> Self {
        Self { float: "f32", items: "", is_componentwise: false, cases }
    }

    pub fn componentwise(cases: &'a [Case]) -> Self {
        Self { is_componentwise: true, ..Self::new(cases) }
    }

    /// Runs every case on `target`, and fails with the first wrong row of each wrong case.
    pub fn check(&self, target: Target) -> Outcome {
        let rows: Vec<Row> = (0..ROWS).map(Row::new).collect();
        // WGSL lets a driver's transcendental functions be right to 11 bits in f32, and to 7 in f16.
        let tolerance = match (self.float, target) {
            ("f16", Target::Vulkan) => 2e-2,
            ("f16", _) => 4e-3,
            (_, Target::Vulkan) => 1e-3,
            _ => 1e-5,
        };
        let forms =
            [(Operands::Scalar, true), (Operands::Vector, self.is_componentwise), (Operands::Uniform, target.is_cpu())];
        let mut faults = Vec::new();
        for (form, _) in forms.into_iter().filter(|&(_, applies)| applies) {
            let words = self.run(form, &rows, target)?;
            for (column, (wgsl, expected)) in self.cases.iter().enumerate() {
                faults.extend(rows.iter().zip(words.chunks(self.cases.len())).find_map(|(row, words)| {
                    let (word, float) = (words[column], f64::from(f32::from_bits(words[column])));
                    let (is_right, values) = match expected(*row) {
                        Expected::Word(right) => (word == right, format!("{word:#x}, not {right:#x}")),
                        Expected::Float(right) => (float == right, format!("{float}, not {right}")),
                        Expected::Near(right) => {
                            let is_near = (float - right).abs() <= tolerance * right.abs().max(1.0);
                            (is_near, format!("{float}, not about {right}"))
                        }
                    };
                    (!is_right).then(|| format!("`{wgsl}` ({form:?}) is {values}, for {row:?}"))
                }));
            }
        }
        if faults.is_empty() { Ok(()) } else { fail(faults.join("\n")) }
    }

    /// Returns the results as a `[rows, cases]` matrix of words.
    fn run(&self, form: Operands, rows: &[Row], target: Target) -> Outcome<Vec<u32>> {
        let (device, kernel) = (crate::open(target)?, Kernel::from_wgsl(&self.source(form), "main")?);
        let launch = |rows: usize| kernel.launch(&device).output("out", [rows, self.cases.len()], DType::U32);
        let mut words = Vec::new();
        if form == Operands::Uniform {
            for row in rows {
                words.extend(launch(1).uniform("only", &row.words()).run([1; 3])?[0].to_vec::<u32>()?);
            }
        } else {
            let operands = Tensor::from_vec(rows.iter().flat_map(|row| row.words()).collect(), [ROWS, 8], &device)?;
            words = launch(ROWS).input("rows", &operands).run([ROWS as u32 / 64, 1, 1])?[0].to_vec()?;
        }
        Ok(words)
    }

    fn source(&self, form: Operands) -> String {
        let operand = |(name, ty): (&str, &str)| match form {
            Operands::Scalar => format!("let {name} = {ty}(rows[row].{name});\n"),
            Operands::Uniform => format!("let {name} = {ty}(only.{name});\n"),
            Operands::Vector => {
                let [x, y, z] = [0, 1, 2].map(|k| format!("rows[(row - row % 3u + {k}u) % {ROWS}u].{name}"));
                format!("let {name} = {ty}(vec3({x}, {y}, {z}));\n")
            }
        };
        let (words, floats) =
            (["a", "b", "m", "n"].map(|name| (name, "$u")), ["x", "y", "p", "t"].map(|name| (name, "$f")));
        let mut body: String = words.into_iter().chain(floats).map(operand).collect();
        body += "let i = $i(a); let j = $i(b);\n";
        for (column, (wgsl, expected)) in self.cases.iter().enumerate() {
            let (statements, value) = wgsl.split_once("=>").unwrap_or(("", wgsl));
            let word = match expected(Row::new(0)) {
                Expected::Word(_) => format!("$u({value})"),
                _ => format!("bitcast<$u>($w({value}))"),
            };
            let pick = if form == Operands::Vector { "[row % 3u]" } else { "" };
            body += &format!("{{ {statements} out[row * {}u + {column}u] = {word}{pick}; }}\n", self.cases.len());
        }
        let source = format!(
            "{}
            struct Row {{ a: u32, b: u32, m: u32, n: u32, x: f32, y: f32, p: f32, t: f32 }}
            @group(0) @binding(0) var<storage> rows: array<Row>;
            @group(0) @binding(1) var<uniform> only: Row;
            @group(0) @binding(2) var<storage, read_write> out: array<u32>;
            {}
            @compute @workgroup_size({}) fn main(@builtin(global_invocation_id) id: vec3u) {{
                let row = id.x;
                {body}
            }}",
            if self.float == "f16" { "enable f16;" } else { "" },
            self.items,
            if form == Operands::Uniform { 1 } else { 64 },
        );
        let types = [("$u", "u32"), ("$i", "i32"), ("$b", "bool"), ("$w", "f32"), ("$f", self.float)];
        types.iter().fold(source, |source, (mark, ty)| match form {
            Operands::Vector => source.replace(mark, &format!("vec3<{ty}>")),
            _ => source.replace(mark, ty),
        })
    }
}
