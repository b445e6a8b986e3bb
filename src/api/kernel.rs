//! A caller's kernel, which runs in the engine's order.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::api::buffer::{AnyBuffer, Buffer};
use crate::api::device::Device;
use crate::base::error::{Error, Result};
use crate::driver::opencl;
use crate::schedule::transfer::Transfer;

/// A kernel that has been built for one device, from [`Device::build_kernel`]. Clones share it.
///
/// ```
/// use clferry::KernelArg;
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// let source = "kernel void scale(global int *x, int factor) { x[get_global_id(0)] *= factor; }";
/// let (scale, x) = (device.build_kernel(source, "scale")?, device.upload(&[1, 2, 3])?);
/// // SAFETY: the kernel updates each element of `x`, and touches nothing else.
/// unsafe { scale.launch(&[KernelArg::update(&x), KernelArg::value(10)], &[x.len()]) }?;
/// assert_eq!(x.to_vec()?, [10, 20, 30]); // waits for the kernel
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel {
    kernel: Arc<opencl::Kernel>,
    argument_count: usize,
    device: Device,
}

/// An argument of a [`Kernel`]. For a buffer, it also says how the kernel uses it.
///
/// A slice declares which elements are used, but the kernel gets a pointer to the start of the whole
/// buffer. Pass it [`Buffer::offset`] too if it needs to know where the slice starts.
pub struct KernelArg<'a> {
    bytes: Vec<u8>,
    read: Option<&'a dyn AnyBuffer>,
    written: Option<&'a dyn AnyBuffer>,
}

impl<'a> KernelArg<'a> {
    /// A number, a vector or a struct.
    pub fn value<T: Pod>(value: T) -> Self {
        Self { bytes: bytemuck::bytes_of(&value).to_vec(), read: None, written: None }
    }

    /// A buffer that the kernel only reads.
    pub fn read<T: Pod>(buffer: &'a Buffer<T>) -> Self {
        Self { written: None, ..Self::update(buffer) }
    }

    /// A buffer of which the kernel writes every element, and reads none.
    pub fn write<T: Pod>(buffer: &'a Buffer<T>) -> Self {
        Self { read: None, ..Self::update(buffer) }
    }

    /// A buffer that the kernel reads and writes.
    pub fn update<T: Pod>(buffer: &'a Buffer<T>) -> Self {
        Self {
            read: Some(buffer),
            written: Some(buffer),
            ..Self::value(buffer.raw().expose_provenance())
        }
    }
}

impl Device {
    /// Builds a program in OpenCL C, and takes the kernel `name` from it.
    ///
    /// # Errors
    /// [`Error::Invalid`] with the compiler's log if the program does not build, or if it has no such kernel.
    pub fn build_kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        let name = CString::new(name)
            .map_err(|_| Error::Invalid("a kernel's name holds a zero byte".into()))?;
        let kernel = self
            .context
            .build_kernel(source, &name)
            .map_err(|error| error.during("building a kernel"))?;
        Ok(Kernel {
            argument_count: kernel.argument_count()? as usize,
            kernel: kernel.into(),
            device: self.clone(),
        })
    }
}

impl Kernel {
    /// Submits the kernel over a range of one to three dimensions, as [`Device::enqueue`] would. An
    /// empty range runs nothing. The driver chooses the size of the work-groups.
    ///
    /// # Errors
    /// [`Error::Invalid`] for the wrong number of arguments or dimensions, or for a buffer of another
    /// device. If the driver refuses the launch, the transfer ends with [`Error::Closure`].
    ///
    /// # Safety
    /// The arguments have the kernel's types, and over this range it uses no more than they declare.
    pub unsafe fn launch(&self, args: &[KernelArg<'_>], range: &[usize]) -> Result<Transfer> {
        let (given, count) = (args.len(), self.argument_count);
        if given != count {
            return Err(Error::Invalid(format!("a kernel of {count} arguments was given {given}")));
        }
        if !(1..=3).contains(&range.len()) {
            return Err(Error::Invalid(format!(
                "a range has one to three dimensions, not {}",
                range.len()
            )));
        }
        let reads: Vec<_> = args.iter().filter_map(|arg| arg.read).collect();
        let writes: Vec<_> = args.iter().filter_map(|arg| arg.written).collect();
        let values: Vec<_> = args.iter().map(|arg| arg.bytes.clone()).collect();
        let (kernel, range) = (self.kernel.clone(), range.to_vec());
        // SAFETY: the caller's promise. The transfer keeps the buffers that the arguments name.
        unsafe {
            self.device.enqueue(&reads, &writes, move |queue| {
                if range.contains(&0) {
                    Ok(())
                } else {
                    Ok(kernel.enqueue(queue, &values, &range)?)
                }
            })
        }
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("device", &self.device).finish_non_exhaustive()
    }
}

impl fmt::Debug for KernelArg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelArg").finish_non_exhaustive()
    }
}
