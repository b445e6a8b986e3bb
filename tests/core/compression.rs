//! Compressed copies on real drivers. They are short, because a simulator runs these tests too.

use bytemuck::Pod;
use clferry::{Compression, Engine, Route};

use crate::support::*;

fn copy_of<T: Pod + PartialEq + std::fmt::Debug>(value: impl Fn(usize) -> T) {
    let (engine, a, b) =
        setup_with(Engine::builder().route(Route::Staged).compression(Compression::Always));
    let data: Vec<_> = (0..34 * KIB / size_of::<T>()).map(value).collect();
    let (x, y) = (a.upload(&data).unwrap(), b.upload(&data).unwrap());
    let report = engine
        .copy(&x.slice(3..).unwrap(), &y.slice(1..data.len() - 2).unwrap())
        .unwrap()
        .wait()
        .unwrap();
    assert!(report.link_bytes < report.bytes * 3 / 4, "{report:?}");
    assert_same(&y.to_vec().unwrap(), &[&data[..1], &data[3..], &data[data.len() - 2..]].concat());
}

#[test]
fn each_size_of_element_shrinks_and_arrives_exactly() {
    copy_of(|at| (at / 3) as u8);
    copy_of(|at| 3 * at as u16);
    // Negative zeros, and NaNs with payloads.
    copy_of(|at| if at / 64 % 2 == 0 { 0x8000_0000 } else { 0xffc0_0000 + at as u32 });
    copy_of(|at| (1e9 + at as f64).to_bits());
}
