//! Keeps the library safe when the process forks, or unloads it.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::error::{Error, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

/// Whether this process is a fork of one that had made an engine. It then has neither our threads
/// nor the drivers', and any lock may be held for good, so it must not touch what it inherited.
#[inline]
pub fn is_forked() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub fn refuse_if_forked() -> Result<()> {
    if is_forked() { Err(Error::Forked) } else { Ok(()) }
}

/// Whether the system has killed all other threads. Windows does that before it runs the exit
/// handlers of a DLL, which must then wait for none of them.
pub fn threads_are_gone() -> bool {
    #[cfg(windows)]
    return windows::RtlDllShutdownInProgress() != 0;
    #[cfg(not(windows))]
    false
}

/// Must be called before the library starts a thread or gives a driver a callback.
pub fn prepare() {
    #[cfg(windows)]
    windows::stay_loaded();
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Relaxed);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            stay_loaded();
            // SAFETY: the handler only stores to a static, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
    }
}

/// Makes `dlclose` leave our code in place, since our threads and the drivers' callbacks may still
/// run it. Unlike a linker flag, this also covers a plug-in that links the static library.
#[cfg(unix)]
fn stay_loaded() {
    // SAFETY: `Dl_info` is plain pointers, and `dladdr` fills in the name of a loaded file. Opening
    // that again loads nothing. It fails for the main program, which cannot be unloaded anyway.
    unsafe {
        let mut own: libc::Dl_info = std::mem::zeroed();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(stay_loaded as *const _, &raw mut own) != 0
            && libc::dlopen(own.dli_fname, flags).is_null()
        {
            libc::dlerror();
        }
    }
}

#[cfg(windows)]
mod windows {
    use std::ffi::c_void;

    #[link(name = "ntdll", kind = "raw-dylib")]
    unsafe extern "system" {
        pub safe fn RtlDllShutdownInProgress() -> u8;
    }

    #[link(name = "kernel32", kind = "raw-dylib")]
    unsafe extern "system" {
        fn GetModuleHandleExW(flags: u32, address: *const c_void, module: *mut *mut c_void) -> i32;
    }

    /// Makes `FreeLibrary` leave our code in place, as `dlclose` does elsewhere.
    pub fn stay_loaded() {
        const PIN: u32 = 1;
        const FROM_ADDRESS: u32 = 4;
        // SAFETY: the address lies in this module, and the result has a place.
        unsafe {
            GetModuleHandleExW(
                PIN | FROM_ADDRESS,
                stay_loaded as *const _,
                &mut std::ptr::null_mut(),
            )
        };
    }
}
