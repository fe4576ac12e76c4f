//! Shader variants. A [`Variant`] is a file of `shaders/`, an entry point and the definitions of a generated prelude.
//!
//! It is linked and validated on first use, and the result is cached for all devices.

mod accessors;
mod function;
mod prelude;

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

pub(crate) use function::Function;
pub(crate) use prelude::{Access, Def, Format, Spacing};

use crate::Result;
use crate::cache::{Cache, MAX_SHADERS};
use crate::kernel::{Library, Shader, Source, dump};

/// A file of `shaders/`, and the other files whose items it names.
pub(crate) struct ShaderFile {
    pub path: &'static str,
    pub text: &'static str,
    pub uses: &'static [&'static ShaderFile],
    pub library: OnceLock<Library<'static>>,
}

/// The [`ShaderFile`] of this name, followed by the statics of the files that it uses.
macro_rules! shader_file {
    ($name:literal $(, $uses:path)*) => {
        $crate::op::shader::ShaderFile {
            path: concat!("shaders/", $name),
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/", $name)),
            uses: &[$(&$uses),*],
            library: std::sync::OnceLock::new(),
        }
    };
}
pub(crate) use shader_file;

impl ShaderFile {
    fn library(&self) -> &Library<'static> {
        self.library.get_or_init(|| Library::default().with(self.path, self.text))
    }
}

impl PartialEq for ShaderFile {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for ShaderFile {}

impl Hash for ShaderFile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

static COMMON: ShaderFile = shader_file!("common.wgsl");
static F32: ShaderFile = shader_file!("scalar/f32.wgsl");
static F64: ShaderFile = shader_file!("scalar/f64.wgsl");
static SCALAR: [ShaderFile; 7] = [
    shader_file!("scalar/float.wgsl"),
    shader_file!("scalar/division.wgsl"),
    shader_file!("scalar/i32.wgsl"),
    shader_file!("scalar/u32.wgsl"),
    shader_file!("scalar/i64.wgsl"),
    shader_file!("scalar/bool.wgsl"),
    shader_file!("scalar/cast.wgsl"),
];

static SHADERS: Cache<Variant, Arc<Shader>> = Cache::new(MAX_SHADERS);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    file: &'static ShaderFile,
    entry: &'static str,
    pub defs: Vec<Def>,
    /// Whether `Float`, the type of the scalar float functions, is `f64`.
    pub float_is_f64: bool,
}

impl Variant {
    pub fn new(file: &'static ShaderFile, entry: &'static str) -> Self {
        Self { file, entry, defs: Vec::with_capacity(24), float_is_f64: false }
    }

    pub fn needs_f64(&self) -> bool {
        self.float_is_f64 || self.defs.iter().any(Def::needs_f64)
    }

    /// The validated shader, which all devices share.
    pub fn shader(&self) -> Result<Arc<Shader>> {
        if let Some(shader) = SHADERS.get(self) {
            return Ok(shader);
        }
        let source = self.source();
        dump(source.name(), "wgsl", source.text());
        Ok(SHADERS.insert(self.clone(), Arc::new(Shader::parse(source)?)))
    }

    /// Empties the cache behind [`Self::shader`]. The programs that devices have already compiled are not affected.
    pub fn forget_shaders() {
        SHADERS.clear();
    }

    /// Links the entry point with every item that it reaches. Where several files define a name, the order of
    /// precedence is the prelude, the [`Def::Link`] files, the variant's own file, the files that it uses, and the
    /// common ones.
    fn source(&self) -> Source {
        let flavour = if self.float_is_f64 { &F64 } else { &F32 };
        let links = self.defs.iter().filter_map(|def| if let Def::Link(file) = def { Some(*file) } else { None });
        let files = links.chain([self.file]).chain(self.file.uses.iter().copied()).chain([&COMMON, flavour]);
        let mut libraries: Vec<&Library> = files.chain(&SCALAR).map(ShaderFile::library).collect();
        let (text, bindings) = prelude::generate(&self.defs, &libraries);
        let prelude = Library::default().with("prelude", &text);
        libraries.insert(0, &prelude);
        let directives = if self.needs_f64() { "enable wgpu_f64;\n\n" } else { "" };
        let mut source = Source::new(self.entry, directives);
        let roots = bindings.iter().map(String::as_str).chain([self.entry]);
        Library::link(&libraries, roots, &mut source);
        source.with_needed_directives()
    }
}
