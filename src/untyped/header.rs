#![allow(non_camel_case_types)]
use std::ffi::c_void;
pub const CLFERRY_INT32: u32 = 1;
pub const CLFERRY_UINT32: u32 = 2;
pub const CLFERRY_INT64: u32 = 3;
pub const CLFERRY_UINT64: u32 = 4;
pub const CLFERRY_FLOAT: u32 = 5;
pub const CLFERRY_DOUBLE: u32 = 6;
pub const CLFERRY_SUM: u32 = 11;
pub const CLFERRY_PRODUCT: u32 = 12;
pub const CLFERRY_MIN: u32 = 13;
pub const CLFERRY_MAX: u32 = 14;
pub const CLFERRY_SVM: usize = 1;
pub const CLFERRY_CUDA: usize = 2;
pub const CLFERRY_CANCELLED: i32 = -9000;
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_place {
    pub queue: *mut c_void,
    pub mem: *mut c_void,
    pub host: *mut c_void,
    pub offset: usize,
}
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_rect {
    pub place: clferry_place,
    pub origin: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_piece {
    pub src: clferry_place,
    pub dst: clferry_place,
    pub size: usize,
}
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_grid {
    pub size: [usize; 3],
    pub blocks: [usize; 3],
    pub halo: [usize; 3],
    pub periodic: [u32; 3],
    pub corners: u32,
}
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_status {
    pub rank: i32,
    pub tag: i32,
}
