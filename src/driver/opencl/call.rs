//! How every OpenCL call is made: through the loader, under the driver's lock if it needs one,
//! with its code turned into an error that names the call and the device.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Condvar, LazyLock, Mutex, PoisonError};

use bytemuck::Pod;
use cl3::error_codes::{DLOPEN_FUNCTION_NOT_AVAILABLE, error_text};

use super::Raw;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::info::{DeviceInfo, DeviceKind};

/// Calls a function that returns a code.
macro_rules! cl {
    ($device:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $crate::driver::opencl::call::call($device, stringify!($name), |api| api.$name($($arg),*))
    };
}

/// Calls a function that returns a pointer and leaves its code in a last argument.
macro_rules! cl_create {
    ($device:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        let (mut code, mut made) = (0, std::ptr::null_mut());
        $crate::driver::opencl::call::call($device, stringify!($name), |api| {
            made = api.$name($($arg,)* &raw mut code)?;
            Some(code)
        })
        .map(|()| made)
    }};
}

/// Calls a `clGet…Info` function for a value of fixed size.
macro_rules! cl_value {
    ($device:expr, $name:ident($($arg:expr),*)) => {
        $crate::driver::opencl::call::value(|size, to, got| cl!($device, $name($($arg,)* size, to, got)))
    };
}

/// Calls a `clGet…Info` function for a value of any size.
macro_rules! cl_bytes {
    ($device:expr, $name:ident($($arg:expr),*)) => {
        $crate::driver::opencl::call::bytes(|size, to, got| cl!($device, $name($($arg,)* size, to, got)))
    };
}

/// Stands for the device in calls that are made before it is known.
pub static UNKNOWN: LazyLock<DeviceInfo> =
    LazyLock::new(|| DeviceInfo::named("a device", DeviceKind::Other));

pub fn api() -> Result<&'static cl3::OpenClRuntime> {
    cl3::load_library().as_ref().map_err(|_| Error::NoLoader)
}

#[inline]
pub fn call(
    device: &DeviceInfo,
    name: &'static str,
    function: impl FnOnce(&cl3::OpenClRuntime) -> Option<i32>,
) -> Result<()> {
    crate::base::process::refuse_if_forked()?;
    let api = api()?;
    match exclusively(device, || function(api)).unwrap_or(DLOPEN_FUNCTION_NOT_AVAILABLE) {
        0 => Ok(()),
        code => Err(failure(device, name, code)),
    }
}

#[cold]
pub fn failure(device: &DeviceInfo, call: &'static str, code: i32) -> Error {
    let (device, name) = (device.to_string(), error_text(code).to_owned());
    Error::Driver { operation: "a driver call", device, call, code, name }
}

/// What a wait gives if the wait itself worked, and the command did not.
pub const COMMAND_FAILED: i32 = cl3::error_codes::CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;

pub fn command_failed(waited: &Result<()>) -> bool {
    matches!(waited, Err(Error::Driver { code: COMMAND_FAILED, .. }))
}

/// Runs code that enters the device's driver, alone if the driver is not thread-safe. The code must
/// not wait for a command or an event. Each such driver has a lock of its own.
pub fn exclusively<T>(device: &DeviceInfo, enter: impl FnOnce() -> T) -> T {
    /// The platforms that a thread is inside, each with that thread.
    static OCCUPIED: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());
    static LEFT: Condvar = Condvar::new();
    // Its address tells threads apart, even in an exit handler.
    thread_local!(static THREAD: u8 = const { 0 });
    struct Leave(usize);
    impl Drop for Leave {
        fn drop(&mut self) {
            lock(&OCCUPIED).retain(|inside| inside.0 != self.0);
            LEFT.notify_all();
        }
    }
    if !device.quirks.single_threaded {
        return enter();
    }
    let own = (device.platform_handle, THREAD.with(|mark| std::ptr::from_ref(mark) as usize));
    let taken = |all: &mut Vec<(usize, usize)>| {
        all.iter().any(|other| other.0 == own.0 && other.1 != own.1)
    };
    let mut occupied =
        LEFT.wait_while(lock(&OCCUPIED), taken).unwrap_or_else(PoisonError::into_inner);
    // A caller's closure runs under the lock, and may call us again.
    let _leave = (!occupied.contains(&own)).then(|| {
        occupied.push(own);
        Leave(own.0)
    });
    drop(occupied);
    enter()
}

pub fn value<T: Pod>(ask: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<T> {
    let mut value = T::zeroed();
    ask(size_of::<T>(), (&raw mut value).cast(), null_mut())?;
    Ok(value)
}

pub fn bytes(ask: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Vec<u8>> {
    let mut size = 0;
    ask(0, null_mut(), &raw mut size)?;
    let mut bytes = vec![0u8; size];
    if size > 0 {
        ask(size, bytes.as_mut_ptr().cast(), null_mut())?;
    }
    Ok(bytes)
}

pub fn text(bytes: Vec<u8>) -> String {
    let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
    String::from_utf8_lossy(&bytes[..end]).trim().to_owned()
}

/// One reference to an OpenCL object, released on drop.
#[derive(Debug)]
pub struct Handle {
    raw: Raw,
    kind: Kind,
    pub device: &'static DeviceInfo,
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Context,
    Queue,
    Mem,
    Event,
    Program,
    Kernel,
    /// Anything that the caller keeps alive, and that we do not release.
    Borrowed,
}

// SAFETY: OpenCL objects may be used from any thread; `exclusively` covers drivers that differ.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// `raw` is a live object of this kind, and the caller gives up one reference to it.
    pub unsafe fn own(raw: Raw, kind: Kind, device: &'static DeviceInfo) -> Self {
        Self { raw, kind, device }
    }

    /// # Safety
    /// `raw` is null or a live object of this kind.
    pub unsafe fn retain(raw: Raw, kind: Kind, device: &'static DeviceInfo) -> Result<Self> {
        match kind {
            Kind::Context => cl!(device, clRetainContext(raw)),
            Kind::Queue => cl!(device, clRetainCommandQueue(raw)),
            Kind::Mem => cl!(device, clRetainMemObject(raw)),
            Kind::Event => cl!(device, clRetainEvent(raw)),
            Kind::Program => cl!(device, clRetainProgram(raw)),
            Kind::Kernel => cl!(device, clRetainKernel(raw)),
            Kind::Borrowed => Ok(()),
        }?;
        Ok(Self { raw, kind, device })
    }

    pub fn raw(&self) -> Raw {
        self.raw
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let released = match self.kind {
            Kind::Context => cl!(self.device, clReleaseContext(self.raw)),
            Kind::Queue => cl!(self.device, clReleaseCommandQueue(self.raw)),
            Kind::Mem => cl!(self.device, clReleaseMemObject(self.raw)),
            Kind::Event => cl!(self.device, clReleaseEvent(self.raw)),
            Kind::Program => cl!(self.device, clReleaseProgram(self.raw)),
            Kind::Kernel => cl!(self.device, clReleaseKernel(self.raw)),
            Kind::Borrowed => Ok(()),
        };
        if let Err(error) = released {
            error.log_cleanup("releasing an object");
        }
    }
}
