//! Runs a test in a process of its own, under the test layer, and talks to that layer.

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// Defines a test whose body runs in a child process, with these orders given to the layer.
#[macro_export]
macro_rules! layered_test {
    ($orders:expr, fn $name:ident() $body:block) => {
        #[test]
        fn $name() {
            let name = concat!(module_path!(), "::", stringify!($name));
            if $crate::support::layer::is_child() {
                $body
            } else {
                $crate::support::layer::run_child(name.split_once("::").unwrap().1, $orders);
            }
        }
    };
}

/// A library that `cargo test` builds from `tests/drivers`.
pub fn stand_in(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let path = test.ancestors().nth(2).unwrap().join(format!("examples/lib{name}.so"));
    assert!(path.exists(), "{} is missing: run `cargo build --examples`", path.display());
    path
}

/// Sets a command up to see two devices of the system's PoCL, and nothing else.
pub fn on_pocl(command: &mut Command) -> &mut Command {
    for name in [
        "OCL_ICD_FILENAMES",
        "CLFERRY_TEST_FROM",
        "CLFERRY_TEST_TO",
        "CLFERRY_ROUTE",
        "CLFERRY_PEER",
        "CLFERRY_COMPRESS",
    ] {
        command.env_remove(name);
    }
    command
        .env("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd")
        .env("POCL_DEVICES", "pthread pthread")
        .env("CUDA_VISIBLE_DEVICES", "")
}

pub fn layered<'a>(command: &'a mut Command, orders: &str) -> &'a mut Command {
    on_pocl(command).env("OPENCL_LAYERS", stand_in("test_layer")).env("TEST_LAYER", orders)
}

/// Whether a test's body should run in this process: it is the child, or is on real hardware.
pub fn is_child() -> bool {
    ["TEST_LAYER", "CLFERRY_TEST_HARDWARE"].iter().any(|name| std::env::var_os(name).is_some())
}

pub fn child(test: &str, orders: &str) -> Command {
    let mut command = Command::new("timeout");
    command.arg("200").arg(std::env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]);
    layered(&mut command, orders);
    command
}

pub fn run_child(test: &str, orders: &str) {
    expect_pass(&mut child(test, orders));
}

/// Returns what the child wrote to stderr.
pub fn expect_pass(child: &mut Command) -> String {
    let output = child.output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains(" 1 passed"), "{}\n{err}", output.status);
    err.into_owned()
}

static LAYER: LazyLock<libloading::Library> = LazyLock::new(|| {
    clferry::devices().unwrap();
    // SAFETY: the loader has already loaded and initialised it.
    unsafe { libloading::Library::new(stand_in("test_layer")) }.unwrap()
});

fn call<T>(function: &str, text: &str) -> T {
    let text = CString::new(text).unwrap();
    // SAFETY: both of the layer's functions take one string.
    unsafe {
        LAYER.get::<unsafe extern "C" fn(*const c_char) -> T>(function).unwrap()(text.as_ptr())
    }
}

pub fn tell(orders: &str) {
    call("layer_tell", orders)
}

pub fn count(name: &str) -> i64 {
    call("layer_count", name)
}

/// The references that the process holds.
pub fn live() -> [i64; 6] {
    ["contexts", "queues", "mems", "code", "events", "maps"].map(count)
}

/// Keeps the library's warnings, for a test to read.
pub fn warnings() -> Vec<String> {
    struct Keeper(std::sync::Mutex<Vec<String>>);
    impl log::Log for Keeper {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            self.0.lock().unwrap().push(record.args().to_string());
        }
        fn flush(&self) {}
    }
    static KEEPER: Keeper = Keeper(std::sync::Mutex::new(Vec::new()));
    let _ = log::set_logger(&KEEPER);
    log::set_max_level(log::LevelFilter::Warn);
    KEEPER.0.lock().unwrap().clone()
}
