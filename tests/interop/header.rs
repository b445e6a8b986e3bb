//! The header compiles by itself, and has the package's version.

use std::io::Write;
use std::process::{Command, Stdio};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn header() -> String {
    std::fs::read_to_string(format!("{ROOT}/include/clferry.h")).unwrap()
}

fn compiles(compiler: &str, language: &[&str], code: &str) -> Result<(), String> {
    let strict = [
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pedantic",
        "-fsyntax-only",
        "-DCL_TARGET_OPENCL_VERSION=120",
    ];
    let mut command = Command::new(compiler);
    command.args(strict).args(language).arg(format!("-I{ROOT}/include")).arg("-");
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), "#include <clferry.h>\n{code}").unwrap();
    let output = child.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
fn the_header_compiles_as_strict_c99_and_cpp() {
    for (compiler, language) in [("cc", ["-xc", "-std=c99"]), ("c++", ["-xc++", "-std=c++11"])] {
        let with_argument = |argument| format!("cl_int (*finish)({argument}) = clferry_finish;");
        compiles(compiler, &language, &with_argument("clferry_engine *"))
            .unwrap_or_else(|errors| panic!("{errors}"));
        assert!(compiles(compiler, &language, &with_argument("size_t")).is_err());
    }
}

#[test]
fn the_header_and_the_library_have_the_packages_version() {
    unsafe extern "C" {
        safe fn clferry_version() -> *const std::ffi::c_char;
        safe fn clferry_features() -> *const std::ffi::c_char;
    }
    let version = env!("CARGO_PKG_VERSION");
    let parts = ["MAJOR", "MINOR", "PATCH"].iter().zip(version.split('.'));
    let lines: String =
        parts.map(|(name, number)| format!("#define CLFERRY_VERSION_{name} {number}\n")).collect();
    assert!(header().contains(&format!("#define CLFERRY_VERSION \"{version}\"\n{lines}")));
    let [found, features] = [clferry_version(), clferry_features()]
        .map(|text| unsafe { std::ffi::CStr::from_ptr(text) }.to_str().unwrap());
    assert_eq!((found, features.contains("cuda")), (version, cfg!(feature = "cuda")));
}
