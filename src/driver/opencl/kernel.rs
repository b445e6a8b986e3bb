//! Kernels. The library's own are built on first use, once for each context.

use std::ffi::{CStr, CString};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

use cl3::error_codes::{CL_BUILD_PROGRAM_FAILURE, CL_INVALID_KERNEL_NAME};
use cl3::kernel::CL_KERNEL_NUM_ARGS;
use cl3::program::CL_PROGRAM_BUILD_LOG;

use super::call::{Handle, Kind, text};
use super::{Commands, Context, Mem, Queue, Raw};
use crate::base::error::{Error, Result};
use crate::base::exit::CompilerGuard;
use crate::base::sync::lock;
use crate::driver::argument::Argument;

/// The size of a launch is rounded up to this, so that the driver can choose whole work-groups.
const GROUP: usize = 64;

/// Its arguments are set under the lock, which OpenCL does not do for us.
pub struct Kernel(Mutex<Handle>);

/// A kernel with its arguments and its number of work-items. Its buffers must outlive it.
pub struct BoundKernel {
    kernel: Handle,
    items: usize,
}

/// Its source, its compiler options, and what they have built.
type Program = (&'static str, String, Handle);

#[derive(Default)]
pub struct Kernels {
    programs: Vec<Program>,
    made: Vec<(&'static CStr, String, Arc<Kernel>)>,
}

pub type Arg<'a> = Argument<&'a Mem>;

impl Context {
    /// The kernel `name` of `source`, built with the compiler options `defines`.
    pub fn kernel(
        &self,
        source: &'static str,
        defines: &str,
        name: &'static CStr,
    ) -> Result<Arc<Kernel>> {
        let Kernels { programs, made } = &mut *lock(&self.kernels);
        if let Some((.., kernel)) = made.iter().find(|known| known.0 == name && known.1 == defines)
        {
            return Ok(kernel.clone());
        }
        let _building = CompilerGuard::for_build();
        let kernel = Arc::new(Kernel::create(self.program(programs, source, defines)?, name)?);
        made.push((name, defines.into(), kernel.clone()));
        Ok(kernel)
    }

    /// As `kernel`, with arguments that are set once and for all.
    pub fn bind_kernel<'m>(
        &self,
        source: &'static str,
        name: &'static CStr,
        args: impl IntoIterator<Item = Arg<'m>>,
        items: usize,
    ) -> Result<BoundKernel> {
        let _building = CompilerGuard::for_build();
        let kernel = create(self.program(&mut lock(&self.kernels).programs, source, "")?, name)?;
        set_arguments(&kernel, args).map(|()| BoundKernel { kernel, items })
    }

    fn program<'p>(
        &self,
        programs: &'p mut Vec<Program>,
        source: &'static str,
        defines: &str,
    ) -> Result<&'p Handle> {
        let known = programs.iter().position(|known| known.0 == source && known.1 == defines);
        if known.is_none() {
            let warn = |log| log::warn!("{} cannot build a kernel: {log}", self.info());
            programs.push((source, defines.into(), self.build(source, defines, warn)?));
        }
        Ok(&programs[known.unwrap_or(programs.len() - 1)].2)
    }

    /// Builds a caller's kernel. If the compiler rejects it, the error holds the build log.
    pub fn build_kernel(&self, source: &str, name: &CStr) -> Result<Kernel> {
        let _building = CompilerGuard::for_build();
        let mut log = String::new();
        let program = self.build(source, "", |text| log = text).map_err(|error| match error {
            Error::Driver { code: CL_BUILD_PROGRAM_FAILURE, .. } => {
                Error::Invalid(format!("{} cannot build the program:\n{log}", self.info()))
            }
            other => other,
        })?;
        Kernel::create(&program, name).map_err(|error| match error {
            Error::Driver { code: CL_INVALID_KERNEL_NAME, .. } => {
                Error::Invalid(format!("the program has no kernel named {name:?}"))
            }
            other => other,
        })
    }

    /// `on_failure` gets the build log.
    fn build(
        &self,
        source: &str,
        defines: &str,
        on_failure: impl FnOnce(String),
    ) -> Result<Handle> {
        let (info, device, start, len) =
            (self.info(), self.raw_device(), source.as_ptr().cast(), source.len());
        let raw = cl_create!(
            info,
            clCreateProgramWithSource(self.raw(), 1, &raw const start, &raw const len)
        )?;
        // SAFETY: the driver has just handed us this reference.
        let program = unsafe { Handle::own(raw, Kind::Program, info) };
        // With no `-cl-std`, a driver takes the latest OpenCL C 1.x that it has. Clover has only 1.1.
        let options = format!("{defines} {}", info.quirks.build_options);
        let options = CString::new(options.trim()).unwrap_or_default();
        cl!(info, clBuildProgram(raw, 1, &raw const device, options.as_ptr(), None, null_mut()))
            .inspect_err(|_| {
                let log = cl_bytes!(info, clGetProgramBuildInfo(raw, device, CL_PROGRAM_BUILD_LOG));
                on_failure(text(log.unwrap_or_default()));
            })?;
        Ok(program)
    }
}

impl Kernel {
    fn create(program: &Handle, name: &CStr) -> Result<Self> {
        create(program, name).map(|kernel| Self(Mutex::new(kernel)))
    }

    /// Enqueues a caller's kernel, whose arguments are given as their bytes.
    ///
    /// # Safety
    /// `queue` is a live queue of the kernel's context, and the kernel may run with these arguments.
    pub unsafe fn enqueue(&self, queue: Raw, args: &[Vec<u8>], size: &[usize]) -> Result<()> {
        let kernel = lock(&self.0);
        let (info, raw, dimensions) = (kernel.device, kernel.raw(), size.len() as u32);
        for (index, arg) in (0..).zip(args) {
            cl!(info, clSetKernelArg(raw, index, arg.len(), arg.as_ptr().cast()))?;
        }
        cl!(
            info,
            clEnqueueNDRangeKernel(
                queue,
                raw,
                dimensions,
                null(),
                size.as_ptr(),
                null(),
                0,
                null(),
                null_mut()
            )
        )
    }

    pub fn argument_count(&self) -> Result<u32> {
        let kernel = lock(&self.0);
        cl_value!(kernel.device, clGetKernelInfo(kernel.raw(), CL_KERNEL_NUM_ARGS))
    }
}

fn create(program: &Handle, name: &CStr) -> Result<Handle> {
    let raw = cl_create!(program.device, clCreateKernel(program.raw(), name.as_ptr()))?;
    // SAFETY: the driver has just handed us this reference.
    Ok(unsafe { Handle::own(raw, Kind::Kernel, program.device) })
}

fn set_arguments<'m>(kernel: &Handle, args: impl IntoIterator<Item = Arg<'m>>) -> Result<()> {
    for (index, arg) in (0..).zip(args) {
        let set = |bytes: &[u8]| {
            cl!(
                kernel.device,
                clSetKernelArg(kernel.raw(), index, bytes.len(), bytes.as_ptr().cast())
            )
        };
        match arg {
            Arg::Mem(mem) => set(bytemuck::bytes_of(&(mem.raw() as usize))),
            Arg::Null => set(bytemuck::bytes_of(&0usize)),
            Arg::U32(value) => {
                set(bytemuck::bytes_of(&u32::try_from(value).expect("chunks are short")))
            }
            Arg::U64(value) => set(bytemuck::bytes_of(&(value as u64))),
        }?;
    }
    Ok(())
}

fn enqueue(kernel: &Handle, items: usize, queue: &Queue, event: *mut Raw) -> Result<()> {
    let (info, raw, items) = (kernel.device, kernel.raw(), items.next_multiple_of(GROUP));
    // PoCL compiles a kernel again for each size of work-group, so keep to one where we can.
    let group = if info.largest_work_group >= GROUP { &GROUP as *const usize } else { null() };
    let size = &raw const items;
    cl!(info, clEnqueueNDRangeKernel(queue.raw(), raw, 1, null(), size, group, 0, null(), event))
}

impl Commands<'_> {
    /// Runs at least `items` work-items. The kernel must ignore those past that.
    pub fn launch<'m>(
        &mut self,
        kernel: &Kernel,
        args: impl IntoIterator<Item = Arg<'m>>,
        items: usize,
    ) -> Result<()> {
        let kernel = lock(&kernel.0);
        set_arguments(&kernel, args)?;
        self.record("clEnqueueNDRangeKernel", |queue, event| enqueue(&kernel, items, queue, event))
    }

    pub fn launch_bound(&mut self, BoundKernel { kernel, items }: &BoundKernel) -> Result<()> {
        self.record("clEnqueueNDRangeKernel", |queue, event| enqueue(kernel, *items, queue, event))
    }

    /// As `launch_bound`, for a caller that is about to enqueue another command. The kernel gets no
    /// event where that command's would show its failure.
    pub fn launch_ahead(&mut self, bound: &BoundKernel) -> Result<()> {
        if !bound.kernel.device.quirks.kernel_faults_persist {
            return self.launch_bound(bound);
        }
        self.leave_unrecorded(|queue, event| enqueue(&bound.kernel, bound.items, queue, event))
    }
}
