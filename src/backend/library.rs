//! Loads a driver's shared library at run time, and finds out which file the system's loader chose.

use std::error::Error as _;
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::error::error;

/// Checks that a library loads and has `symbol`. Returns the path of its file, or `name` if no symbol is given.
pub(crate) fn probe(name: &Path, symbol: Option<&str>) -> Result<PathBuf> {
    let mut library = Library::open(name)?;
    let Some(symbol) = symbol else {
        return Ok(name.into());
    };
    // SAFETY: any function's address is a valid `*const ()`, and it is never called or dereferenced.
    unsafe { library.function::<*const ()>(symbol)? };
    Ok(library.locate(symbol).into())
}

/// A library that is never unloaded, since drivers leave threads and exit handlers behind.
pub(super) struct Library {
    raw: ManuallyDrop<libloading::Library>,
    name: PathBuf,
}

impl Library {
    /// `name` is a path, or a bare file name for the system's loader to find.
    pub fn open(name: &Path) -> Result<Self> {
        let raw = load(name).map_err(|fault| {
            let cause = fault.source().map_or(fault.to_string(), |cause| cause.to_string());
            match cause.contains(&*name.to_string_lossy()) {
                true => error!(DeviceUnavailable, "{cause}"),
                false => error!(DeviceUnavailable, "{}: {cause}", name.display()),
            }
        })?;
        Ok(Self { raw: ManuallyDrop::new(raw), name: name.into() })
    }

    /// Looks up a function by name.
    ///
    /// # Safety
    /// `F` must be a function pointer type with the signature of `symbol`, or a raw pointer type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller guarantees that `F` matches the symbol. The pointer may outlive `self`, because the
        // library is never unloaded.
        let found = unsafe { self.raw.get::<F>(symbol) };
        found
            .map(|function| *function)
            .map_err(|_| error!(DeviceUnavailable, "{} lacks the function {symbol}", self.name.display()))
    }

    /// Replaces the library's name by the path of the loaded file that holds `symbol`, if that can be found.
    pub fn locate(&mut self, symbol: &str) -> &Path {
        if let Some(path) = self.file_with(symbol) {
            self.name = path;
        }
        self.path()
    }

    pub fn path(&self) -> &Path {
        &self.name
    }

    #[cfg(unix)]
    fn file_with(&self, symbol: &str) -> Option<PathBuf> {
        use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
        use std::os::unix::ffi::OsStrExt;
        unsafe extern "C" {
            /// `Dl_info` is four pointers, and the first is to the file's name.
            fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
        }
        let mut info = [std::ptr::null(); 4];
        // SAFETY: `dladdr` does not dereference the address, and `info` has the size and alignment of `Dl_info`. The
        // name is checked for null, and is a C string that lasts as long as the library, which is never unloaded.
        let name = unsafe {
            let found = dladdr(self.function(symbol).ok()?, &mut info) != 0;
            (found && !info[0].is_null()).then(|| CStr::from_ptr(info[0]))?
        };
        Some(OsStr::from_bytes(name.to_bytes()).into())
    }

    #[cfg(windows)]
    fn file_with(&self, symbol: &str) -> Option<PathBuf> {
        use std::ffi::{OsString, c_void};
        use std::os::windows::ffi::OsStringExt;
        #[link(name = "kernel32")]
        unsafe extern "system" {
            fn GetModuleHandleExW(flags: u32, address: *const c_void, module: *mut *mut c_void) -> i32;
            fn GetModuleFileNameW(module: *mut c_void, name: *mut u16, capacity: u32) -> u32;
        }
        const FROM_ADDRESS_WITH_NO_NEW_REFERENCE: u32 = 4 | 2;
        const LONGEST_PATH: u32 = 1 << 15;
        let (mut module, mut name) = (std::ptr::null_mut(), vec![0; LONGEST_PATH as usize]);
        // SAFETY: with the `FROM_ADDRESS` flag, Windows only looks the address up. `module` is a valid place for the
        // handle, and `name` has the `LONGEST_PATH` elements that `GetModuleFileNameW` is told it may write.
        let length = unsafe {
            let found =
                GetModuleHandleExW(FROM_ADDRESS_WITH_NO_NEW_REFERENCE, self.function(symbol).ok()?, &mut module);
            (found != 0).then(|| GetModuleFileNameW(module, name.as_mut_ptr(), LONGEST_PATH))?
        };
        name.get(..length as usize).filter(|name| !name.is_empty()).map(|name| OsString::from_wide(name).into())
    }
}

#[cfg(not(windows))]
fn load(name: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: `dlopen` runs the library's initialisers. Callers name only GPU drivers and their tools, which are built
    // to be loaded this way, and no finaliser runs early because the library is never unloaded.
    unsafe { libloading::Library::new(name) }
}

/// A library's dependencies are searched for beside it and in the default folders, but never in the current folder.
#[cfg(windows)]
fn load(name: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::windows::{LOAD_LIBRARY_SEARCH_DEFAULT_DIRS, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR, Library};
    let beside = if name.is_absolute() { LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR } else { 0 };
    // SAFETY: loading runs `DllMain`. Callers name only GPU drivers and their tools, which are built to be loaded this
    // way, and the flags keep a DLL in the current folder from being taken for one of their dependencies.
    unsafe { Library::load_with_flags(name, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | beside) }.map(Into::into)
}
