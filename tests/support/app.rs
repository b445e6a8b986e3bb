//! An existing app, written on the raw API, and the C functions as it would call them.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "plain OpenCL calls on handles that this file owns"
)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};

use cl_sys::*;

pub type Raw = *mut c_void;

unsafe extern "C" {
    pub fn clferry_create(engine: *mut Raw) -> i32;
    pub fn clferry_create_with(engine: *mut Raw, options: *const u64) -> i32;
    pub fn clferry_destroy(engine: Raw);
    pub fn clferry_finish(engine: Raw) -> i32;
    pub fn clferry_calibrate(engine: Raw, from: Raw, to: Raw) -> i32;
    pub fn clferry_forget_context(engine: Raw, context: Raw) -> i32;
    pub fn clferry_alloc(engine: Raw, queue: Raw, size: usize, peer: Raw, mem: *mut Raw) -> i32;
    pub fn clferry_alloc_host(engine: Raw, queue: Raw, size: usize, host: *mut Raw) -> i32;
    pub fn clferry_copy(
        engine: Raw,
        from: Raw,
        src: Raw,
        at: usize,
        to: Raw,
        dst: Raw,
        at: usize,
        size: usize,
    ) -> i32;
    pub fn clferry_enqueue_copy(
        engine: Raw,
        from: Raw,
        src: Raw,
        at: usize,
        to: Raw,
        dst: Raw,
        at: usize,
        size: usize,
        events: u32,
        list: *const Raw,
        event: *mut Raw,
    ) -> i32;
    safe fn clferry_last_error() -> *const c_char;
    safe fn clferry_last_route() -> *const c_char;
}

pub fn last_error() -> String {
    unsafe { CStr::from_ptr(clferry_last_error()) }.to_str().unwrap().into()
}

pub fn last_route() -> String {
    unsafe { CStr::from_ptr(clferry_last_route()) }.to_str().unwrap().into()
}

/// A handle that is released on drop.
pub struct Owned(pub Raw, unsafe extern "system" fn(Raw) -> i32);

unsafe impl Send for Owned {}
unsafe impl Sync for Owned {}

impl Owned {
    fn new(
        release: unsafe extern "system" fn(Raw) -> i32,
        make: impl FnOnce(*mut i32) -> Raw,
    ) -> Self {
        let mut code = 0;
        let raw = make(&raw mut code);
        assert_eq!(code, 0);
        Self(raw, release)
    }

    pub fn mem(make: impl FnOnce(*mut i32) -> Raw) -> Self {
        Self::new(clReleaseMemObject, make)
    }

    pub fn part(&self, origin: usize, size: usize) -> Self {
        let region = [origin, size];
        Self::mem(|code| unsafe {
            clCreateSubBuffer(self.0, 0, CL_BUFFER_CREATE_TYPE_REGION, region.as_ptr().cast(), code)
        })
    }

    pub fn is_complete(&self) -> bool {
        let mut status = 1i32;
        let what = CL_EVENT_COMMAND_EXECUTION_STATUS;
        assert_eq!(
            unsafe { clGetEventInfo(self.0, what, 4, (&raw mut status).cast(), null_mut()) },
            0
        );
        assert!(status >= 0, "the event failed with {status}");
        status == 0
    }

    pub fn set(&self, status: i32) {
        assert_eq!(unsafe { clSetUserEventStatus(self.0, status) }, 0);
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        assert_eq!(unsafe { self.1(self.0) }, 0);
    }
}

/// A context and one queue in it.
pub struct AppContext {
    pub queue: Owned,
    pub context: Owned,
}

/// The `cl_device_id`s under test.
pub fn raw_devices() -> [Raw; 2] {
    // Once, since a context on a GPU can take a second.
    static DEVICES: std::sync::LazyLock<[usize; 2]> = std::sync::LazyLock::new(|| {
        let (_engine, a, b) = super::setup();
        [a, b].map(|device| device.raw_device() as usize)
    });
    DEVICES.map(|device| device as Raw)
}

pub fn app_contexts(properties: u64) -> [AppContext; 2] {
    raw_devices().map(|device| AppContext::new(&[device], properties))
}

impl AppContext {
    /// The queue is on the first of the context's devices.
    pub fn new(devices: &[Raw], properties: u64) -> Self {
        let context = Owned::new(clReleaseContext, |code| unsafe {
            clCreateContext(null(), devices.len() as u32, devices.as_ptr(), None, null_mut(), code)
        });
        Self::within(context, devices[0], properties)
    }

    fn within(context: Owned, device: Raw, properties: u64) -> Self {
        let queue = Owned::new(clReleaseCommandQueue, |code| unsafe {
            clCreateCommandQueue(context.0, device, properties, code)
        });
        Self { queue, context }
    }

    /// Another queue in the same context.
    pub fn sibling(&self, device: Raw) -> Self {
        self.sibling_with(device, 0)
    }

    pub fn sibling_with(&self, device: Raw, properties: u64) -> Self {
        unsafe { clRetainContext(self.context.0) };
        Self::within(Owned(self.context.0, clReleaseContext), device, properties)
    }

    pub fn buffer(&self, flags: u64, data: &[u8]) -> Owned {
        let (flags, host) = (flags | CL_MEM_COPY_HOST_PTR, data.as_ptr().cast_mut().cast());
        Owned::mem(|code| unsafe { clCreateBuffer(self.context.0, flags, data.len(), host, code) })
    }

    pub fn user_event(&self) -> Owned {
        Owned::new(clReleaseEvent, |code| unsafe { clCreateUserEvent(self.context.0, code) })
    }

    /// Enqueues a fill that waits for `after`, and does not wait for it.
    pub fn fill(&self, mem: &Owned, len: usize, byte: u8, after: Option<&Owned>) -> Owned {
        let (mut event, list) = (null_mut(), after.map_or(null(), |event| &raw const event.0));
        let (byte, waits) = ((&raw const byte).cast(), after.is_some().into());
        assert_eq!(
            unsafe {
                clEnqueueFillBuffer(
                    self.queue.0,
                    mem.0,
                    byte,
                    1,
                    0,
                    len,
                    waits,
                    list,
                    &raw mut event,
                )
            },
            0
        );
        Owned(event, clReleaseEvent)
    }

    /// Reads through a copy, so that it works whatever the buffer's flags.
    pub fn read(&self, mem: &Owned, len: usize) -> Vec<u8> {
        let (mut data, mut copied) = (vec![0; len], null_mut());
        let (open, queue) = (self.buffer(0, &data), self.queue.0);
        unsafe {
            assert_eq!(
                clEnqueueCopyBuffer(queue, mem.0, open.0, 0, 0, len, 0, null(), &raw mut copied),
                0
            );
            let copied = Owned(copied, clReleaseEvent);
            assert_eq!(
                clEnqueueReadBuffer(
                    queue,
                    open.0,
                    1,
                    0,
                    len,
                    data.as_mut_ptr().cast(),
                    1,
                    &copied.0,
                    null_mut()
                ),
                0
            );
        }
        data
    }
}

/// A queue's context, a buffer and an offset.
pub type End<'a> = (&'a AppContext, &'a Owned, usize);

/// An engine of the C API.
pub struct Ferry(pub Raw);

unsafe impl Send for Ferry {}
unsafe impl Sync for Ferry {}

impl Ferry {
    pub fn new(options: &[u64]) -> Self {
        let (mut engine, options) = (null_mut(), [options, &[0]].concat());
        assert_eq!(unsafe { clferry_create_with(&raw mut engine, options.as_ptr()) }, 0);
        Self(engine)
    }

    pub fn copy(&self, src: End<'_>, dst: End<'_>, size: usize) -> i32 {
        unsafe {
            clferry_copy(self.0, src.0.queue.0, src.1.0, src.2, dst.0.queue.0, dst.1.0, dst.2, size)
        }
    }

    pub fn enqueue(
        &self,
        src: End<'_>,
        dst: End<'_>,
        size: usize,
        after: &[&Owned],
    ) -> Result<Owned, i32> {
        let (mut event, after) =
            (null_mut(), after.iter().map(|event| event.0).collect::<Vec<_>>());
        let (waits, list) =
            (after.len() as u32, if after.is_empty() { null() } else { after.as_ptr() });
        let (from, to) = (src.0.queue.0, dst.0.queue.0);
        match unsafe {
            clferry_enqueue_copy(
                self.0,
                from,
                src.1.0,
                src.2,
                to,
                dst.1.0,
                dst.2,
                size,
                waits,
                list,
                &raw mut event,
            )
        } {
            0 => Ok(Owned(event, clReleaseEvent)),
            code => Err(code),
        }
    }

    pub fn alloc(&self, context: &AppContext, size: usize, peer: Option<&AppContext>) -> Owned {
        let peer = peer.map_or(null_mut(), |peer| peer.queue.0);
        Owned::mem(|code| unsafe {
            let mut mem = null_mut();
            *code = clferry_alloc(self.0, context.queue.0, size, peer, &raw mut mem);
            mem
        })
    }

    pub fn alloc_host(&self, context: &AppContext, size: usize) -> Raw {
        let mut host = null_mut();
        assert_eq!(unsafe { clferry_alloc_host(self.0, context.queue.0, size, &raw mut host) }, 0);
        host
    }

    pub fn finish(&self) -> i32 {
        unsafe { clferry_finish(self.0) }
    }

    pub fn forget(&self, context: &AppContext) {
        assert_eq!(unsafe { clferry_forget_context(self.0, context.context.0) }, 0);
    }
}

impl Drop for Ferry {
    fn drop(&mut self) {
        unsafe { clferry_destroy(self.0) };
    }
}

impl AppContext {
    /// An image of `size` pixels, with layers on the axis after the last. `None` if the driver lacks the format.
    pub fn image(
        &self,
        flags: u64,
        kind: u32,
        format: [u32; 2],
        size: [usize; 3],
        data: &[u8],
    ) -> Option<Owned> {
        let [width, height, depth] = size;
        let (height, depth, layers) = match kind {
            CL_MEM_OBJECT_IMAGE1D_ARRAY => (0, 0, height),
            CL_MEM_OBJECT_IMAGE2D_ARRAY => (height, 0, depth),
            _ => (height, depth, 0),
        };
        let buffer = (kind == CL_MEM_OBJECT_IMAGE1D_BUFFER).then(|| self.buffer(0, data));
        let (flags, host, parent) = match &buffer {
            Some(buffer) => (flags, null_mut(), buffer.0.addr()),
            None => (flags | CL_MEM_COPY_HOST_PTR, data.as_ptr().cast_mut().cast(), 0),
        };
        let description = [kind as usize, width, height, depth, layers, 0, 0, 0, parent];
        let (context, mut code) = (self.context.0, 0);
        let image = unsafe {
            clCreateImage(
                context,
                flags,
                format.as_ptr().cast(),
                description.as_ptr().cast(),
                host,
                &raw mut code,
            )
        };
        (code != CL_IMAGE_FORMAT_NOT_SUPPORTED).then(|| {
            Owned::mem(|made| {
                unsafe { *made = code };
                image
            })
        })
    }

    /// Reads through a buffer, so that it works whatever the image's flags.
    pub fn read_image(&self, image: &Owned, size: [usize; 3], len: usize) -> Vec<u8> {
        let mut parent: Raw = null_mut();
        unsafe {
            clGetImageInfo(
                image.0,
                CL_IMAGE_BUFFER,
                size_of::<Raw>(),
                (&raw mut parent).cast(),
                null_mut(),
            )
        };
        if !parent.is_null() && unsafe { clRetainMemObject(parent) } == 0 {
            return self.read(&Owned(parent, clReleaseMemObject), len);
        }
        let (mut bytes, origin) = (vec![0u8; len], [0; 3]);
        let (at, to) = (origin.as_ptr(), bytes.as_mut_ptr().cast());
        if unsafe {
            clEnqueueReadImage(
                self.queue.0,
                image.0,
                1,
                at,
                size.as_ptr(),
                0,
                0,
                to,
                0,
                null(),
                null_mut(),
            )
        } == 0
        {
            return bytes;
        }
        // The image is closed to the host.
        let buffer = self.buffer(0, &bytes);
        let code = unsafe {
            clEnqueueCopyImageToBuffer(
                self.queue.0,
                image.0,
                buffer.0,
                origin.as_ptr(),
                size.as_ptr(),
                0,
                0,
                null(),
                null_mut(),
            )
        };
        assert_eq!(code, 0);
        self.read(&buffer, len)
    }
}
