//! The extensions behind the peer routes.
//!
//! With the setting `amd A>B …`, device A lists B as its peer. As on ROCm, a peer copy from a
//! sub-buffer or a `USE_HOST_PTR` buffer is refused, and a second try ends the process. The setting
//! `unreachable BYTES` does the same for buffers of that length.
//!
//! Imported memory is the CUDA
//! stand-in's, and any use of it while OpenCL has not acquired it ends the process. So does
//! destroying it while acquired, after which NVIDIA's driver hangs in `clReleaseContext`.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::commands::{Command, queue_info};
use crate::host_memory::mem_info;
use crate::rules::setting;
use crate::{Raw, objects, persona};

/// Each imported buffer's mapping and its length. The mapping's last page starts with a flag.
static IMPORTS: Mutex<BTreeMap<usize, (usize, usize)>> = Mutex::new(BTreeMap::new());

pub fn amd_peers(index: usize) -> Vec<usize> {
    let (pairs, prefix) = (setting("amd").unwrap_or_default(), format!("{index}>"));
    pairs
        .split(' ')
        .filter_map(|pair| pair.strip_prefix(&prefix))
        .map(|to| to.parse().unwrap())
        .collect()
}

fn acquired(mem: Raw) -> Option<*mut u8> {
    IMPORTS.lock().unwrap().get(&(mem as usize)).map(|(start, len)| (start + len - 4096) as *mut u8)
}

pub fn check_acquired(mem: Raw) {
    assert!(acquired(mem).is_none_or(|flag| unsafe { *flag } == 1), "OpenCL has acquired it");
}

extern "C" fn import(
    context: Raw,
    properties: *const u64,
    flags: u64,
    len: usize,
    _host: Raw,
    code: *mut i32,
) -> Raw {
    unsafe extern "C" fn destroyed(mem: Raw, _: Raw) {
        assert!(acquired(mem).is_some_and(|flag| unsafe { *flag } == 0), "OpenCL has released it");
        let (start, len) = IMPORTS.lock().unwrap().remove(&(mem as usize)).unwrap();
        unsafe { libc::munmap(start as Raw, len) };
    }

    objects::create("import", "mems", code, || {
        let [0x2060, file, 0] = (unsafe { *properties.cast::<[u64; 3]>() }) else {
            panic!("not a descriptor")
        };
        let (file, access) = (file as i32, libc::PROT_READ | libc::PROT_WRITE);
        let whole = unsafe { libc::lseek(file, 0, libc::SEEK_END) } as usize;
        let start = unsafe { libc::mmap(null_mut(), whole, access, libc::MAP_SHARED, file, 0) };
        assert_eq!(unsafe { libc::close(file) }, 0);
        let mem = next!(clCreateBuffer(context, flags | CL_MEM_USE_HOST_PTR, len, start, code));
        IMPORTS.lock().unwrap().insert(mem as usize, (start as usize, whole));
        next!(clSetMemObjectDestructorCallback(mem, Some(destroyed), null_mut()));
        mem
    })
}

extern "C" fn hand_over<const TO: u8>(
    queue: Raw,
    _one: u32,
    mem: *const Raw,
    waits: u32,
    list: *const Raw,
    out: *mut Raw,
) -> i32 {
    let call = ["clEnqueueReleaseExternalMemObjectsKHR", "clEnqueueAcquireExternalMemObjectsKHR"]
        [TO as usize];
    Command { call, queue, size: 0, uses: &[], blocking: false }.run(
        waits,
        list,
        out,
        |waits, list, out| {
            unsafe { *acquired(*mem).expect("it was imported") = TO };
            next!(clEnqueueMarkerWithWaitList(queue, waits, list, out))
        },
    )
}

fn context_of(mem: Raw) -> Raw {
    let mut context: Raw = null_mut();
    next!(clGetMemObjectInfo(
        mem,
        CL_MEM_CONTEXT,
        size_of::<Raw>(),
        (&raw mut context).cast(),
        null_mut()
    ));
    context
}

extern "C" fn amd_copy(
    queue: Raw,
    src: Raw,
    dst: Raw,
    from: usize,
    to: usize,
    len: usize,
    waits: u32,
    list: *const Raw,
    out: *mut Raw,
) -> i32 {
    let (context, mut device): (_, Raw) = (context_of(src), null_mut());
    // This fails for a context of several devices, which the extension does not take.
    assert_eq!(
        next!(clGetContextInfo(
            context,
            CL_CONTEXT_DEVICES,
            size_of::<Raw>(),
            (&raw mut device).cast(),
            null_mut()
        )),
        0
    );
    assert!(context_of(dst) == queue_info(queue, CL_QUEUE_CONTEXT) && context != context_of(dst));
    let own = persona::index_of(queue_info(queue, CL_QUEUE_DEVICE));
    assert!(amd_peers(own).contains(&persona::index_of(device)), "the other device is on the list");
    static REFUSED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    if mem_info(src, CL_MEM_ASSOCIATED_MEMOBJECT) != 0
        || mem_info(src, CL_MEM_FLAGS) & CL_MEM_USE_HOST_PTR != 0
        || persona::number("unreachable") == Some(mem_info(src, CL_MEM_SIZE))
    {
        let mut refused = REFUSED.lock().unwrap();
        assert!(!refused.contains(&(src as usize)), "the peer can reach this memory");
        refused.push(src as usize);
        crate::rules::count("refusals", 1);
        return CL_MEM_OBJECT_ALLOCATION_FAILURE;
    }

    let command = Command {
        call: "clEnqueueCopyBufferP2PAMD",
        queue,
        size: len,
        uses: &[(dst, true)],
        blocking: false,
    };
    command.run(waits, list, out, |waits, list, out| {
        // PoCL maps a buffer where it lies, so the address stays good after the unmap. Like the
        // real call, this does not wait for the source's queues.
        let side = next!(clCreateCommandQueue(context, device, 0, null_mut()));
        let bytes = next!(clEnqueueMapBuffer(
            side,
            src,
            1,
            CL_MAP_READ,
            from,
            len,
            0,
            null(),
            null_mut(),
            null_mut()
        ));
        next!(clEnqueueUnmapMemObject(side, src, bytes, 0, null(), null_mut()));
        next!(clFinish(side));
        next!(clReleaseCommandQueue(side));
        next!(clEnqueueWriteBuffer(queue, dst, 0, to, len, bytes, waits, list, out))
    })
}

extern "C" fn function(platform: Raw, name: *const c_char) -> Raw {
    match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"clEnqueueAcquireExternalMemObjectsKHR" => hand_over::<1> as Raw,
        b"clEnqueueReleaseExternalMemObjectsKHR" => hand_over::<0> as Raw,
        b"clEnqueueCopyBufferP2PAMD" => amd_copy as Raw,
        b"clGetMemAllocInfoINTEL" if setting("usm").is_some() => persona::usm_info as Raw,
        _ => next!(clGetExtensionFunctionAddressForPlatform(platform, name)),
    }
}

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateBufferWithProperties = Some(import);
    table.clGetExtensionFunctionAddressForPlatform = Some(function);
}
