//! Our kernels, which the driver compiles from PTX.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use cudarc::driver::sys::CUmodule;

use super::context::Handle;
use super::{Context, warn};
use crate::base::error::Result;
use crate::base::exit::CompilerGuard;
use crate::base::sync::lock;

/// A kernel of a context, which keeps it loaded.
#[derive(Clone, Copy)]
pub struct Kernel(pub(super) usize);

struct Module(usize, Handle);

impl Module {
    fn load(context: Handle, ptx: &str) -> Result<Self> {
        let (text, mut raw) = (CString::new(ptx).expect("PTX is text"), null_mut());
        context.within(|| cu!(context.1, cuModuleLoadData(&raw mut raw, text.as_ptr().cast())))?;
        Ok(Self(raw as usize, context))
    }

    fn kernel(&self, name: &CStr) -> Result<Kernel> {
        let (Self(module, context), mut raw) = (self, null_mut());
        context.within(|| {
            cu!(context.1, cuModuleGetFunction(&raw mut raw, *module as CUmodule, name.as_ptr()))
        })?;
        Ok(Kernel(raw as usize))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuModuleUnload(self.0 as CUmodule))));
    }
}

/// What a context has loaded, by the address of the PTX.
#[derive(Default)]
pub(super) struct Kernels {
    modules: Vec<(usize, Module)>,
    found: Vec<(usize, &'static CStr, Kernel)>,
}

impl Context {
    /// The kernel `name` of some PTX, which lies in a `static` so that it has one address.
    pub fn kernel(&self, ptx: &'static str, name: &'static CStr) -> Result<Kernel> {
        let (Kernels { modules, found }, key) = (&mut *lock(&self.kernels), ptx.as_ptr().addr());
        if let Some(known) = found.iter().find(|known| (known.0, known.1) == (key, name)) {
            return Ok(known.2);
        }
        let _building = CompilerGuard::for_build();
        let kernel = match modules.iter().find(|known| known.0 == key) {
            Some((_, module)) => module.kernel(name),
            None => modules.push_mut((key, Module::load(self.handle, ptx)?)).1.kernel(name),
        }?;
        found.push((key, name, kernel));
        Ok(kernel)
    }
}
