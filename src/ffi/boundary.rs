//! Turns errors and panics into OpenCL's codes, and C's pointers into references.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};

use cl3::error_codes::CL_SUCCESS;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::core::moves::MAX_MOVES;
use crate::planner::route::Route;
use crate::untyped::header::*;
use crate::untyped::{describe_error, panics_as_errors};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static LAST_ROUTE: Cell<&'static CStr> = const { Cell::new(c"") };
    static LAST_LINK_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<()>) -> cl_int {
    let Err(error) = panics_as_errors(body) else {
        return CL_SUCCESS;
    };
    let (code, text) = describe_error(error);
    let text = CString::new(text.replace('\0', " ")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(text));
    code
}

pub fn note_transfer(route: Route, link_bytes: usize) {
    LAST_LINK_BYTES.set(link_bytes);
    LAST_ROUTE.set(route.c_name());
}

#[unsafe(no_mangle)]
pub extern "C" fn clferry_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn clferry_last_route() -> *const c_char {
    LAST_ROUTE.get().as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn clferry_last_link_bytes() -> usize {
    LAST_LINK_BYTES.get()
}

pub fn null(name: &str) -> Error {
    Error::Invalid(format!("the argument '{name}' is null"))
}

/// Where a result goes. It is set to null at once, so that a failed call leaves that behind.
pub unsafe fn result<'a, T>(to: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    if to.is_null() {
        return Err(null(name));
    }
    unsafe {
        to.write(std::ptr::null_mut());
        Ok(&mut *to)
    }
}

/// An array, whose pointer may be null only if it is empty.
pub unsafe fn array<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if start.is_null() => Err(null(name)),
        _ => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

/// An argument that points at one value.
pub unsafe fn reference<'a, T>(at: *const T, name: &str) -> Result<&'a T> {
    unsafe { at.as_ref() }.ok_or_else(|| null(name))
}

/// An origin or a region.
pub unsafe fn triple(at: *const usize, name: &str) -> Result<[usize; 3]> {
    unsafe { reference(at.cast(), name) }.copied()
}

/// Stores a result that the caller may have passed null for.
pub unsafe fn store<T>(to: *mut T, value: T) {
    if !to.is_null() {
        unsafe { to.write(value) };
    }
}

/// Frees an object that we have handed to C. A forked child must leave its parent's work alone.
pub unsafe fn destroy<T>(object: *mut T) {
    if !object.is_null() && !process::is_forked() {
        guard(|| {
            drop(unsafe { Box::from_raw(object) });
            Ok(())
        });
    }
}

/// The array of pieces that a call was given.
pub unsafe fn piece_list<'a>(
    pieces: *const clferry_piece,
    count: usize,
) -> Result<&'a [clferry_piece]> {
    if count > MAX_MOVES {
        return Err(Error::Limit { what: "pieces", count, limit: MAX_MOVES });
    }
    unsafe { array(pieces, count, "pieces") }
}
