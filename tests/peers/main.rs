//! The peer routes, against the stand-in drivers in `tests/drivers`.
#![allow(unsafe_code, clippy::unwrap_used)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on handles that each test owns")]

#[path = "../support/mod.rs"]
mod support;

/// As `layered_test!`, with that many NVIDIA GPUs, and these settings for CUDA and for the layer.
#[cfg(feature = "cuda")]
macro_rules! cuda_test {
    ($gpus:expr, $cuda:expr, $layer:expr, fn $name:ident() $body:block) => {
        #[test]
        fn $name() {
            use $crate::support::layer;
            if layer::is_child() {
                layer::warnings();
                return $body;
            }
            let name = concat!(module_path!(), "::", stringify!($name)).split_once("::").unwrap().1;
            let orders = format!(
                "set platform NVIDIA CUDA; set gpus {}; {}; {}",
                $gpus,
                $crate::SLOW_LINK,
                $layer
            );
            let mut child = layer::child(name, &orders);
            child
                .env("POCL_DEVICES", vec!["pthread"; $gpus + 1].join(" "))
                .env("CLFERRY_TEST_TO", "1");
            layer::expect_pass($crate::support::cuda::with_stand_in(
                &mut child,
                &format!("gpus={} {}", $gpus, $cuda),
            ));
        }
    };
}

mod amd;
#[cfg(feature = "cuda")]
mod failures;
mod shapes;

#[cfg(feature = "cuda")]
mod growth;
#[cfg(feature = "cuda")]
mod hardware;
#[cfg(feature = "cuda")]
mod joins;
#[cfg(feature = "cuda")]
mod kernels;
#[cfg(feature = "cuda")]
mod pointers;
#[cfg(feature = "cuda")]
mod streams;
#[cfg(feature = "cuda")]
mod trust;

use clferry::{Device, Engine, Route};
use support::*;

/// Makes staging slower than a stand-in's peer copy, whatever else the machine is doing.
const SLOW_LINK: &str = "delay clEnqueueReadBuffer us=10000";

/// Copies between two new buffers once their link has been probed, compares, and gives the route.
fn route_between(engine: &Engine, from: &Device, to: &Device) -> Route {
    let data = noise(from.info().index as u64, 4 * MIB);
    let (x, y) = (from.upload(&data).unwrap(), to.alloc(data.len()).unwrap());
    engine.explain(&x, &y).unwrap();
    let route = engine.copy(&x, &y).unwrap().wait().unwrap().route;
    assert_holds(&y, &data);
    route
}

/// Asserts that the library has warned exactly once, in these words.
#[track_caller]
fn assert_one_warning(words: &str) {
    let warnings = layer::warnings();
    assert!(matches!(&warnings[..], [only] if only.contains(words)), "{warnings:?}");
}
