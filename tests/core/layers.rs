//! Holds the library's imports to one direction.

use std::fs;
use std::path::Path;

/// Each module of `src` may name only itself and those before it.
const LAYERS: [&str; 15] = [
    "base", "driver", "planner", "memory", "trace", "wire", "route", "schedule", "core", "probe",
    "api", "interop", "ops", "untyped", "ffi",
];

/// The code of a module, without its comments and its unit tests.
fn code_of(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code_of(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests").next().unwrap();
    code.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// What follows each `crate::` in the code, if it is not one of the `allowed` modules.
fn imports_outside<'a>(code: &'a str, allowed: &[&str]) -> Vec<&'a str> {
    let names = code.split("crate::").skip(1);
    let names =
        names.filter_map(|rest| rest.split(|c: char| !c.is_alphanumeric() && c != '_').next());
    names.filter(|name| !allowed.contains(name)).collect()
}

#[test]
fn each_layer_imports_only_from_the_layers_below_it() {
    assert_eq!(
        imports_outside("use crate::api::A; use crate::{B}; crate::base::c()", &["base"]),
        ["api", ""]
    );
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if !["lib", "bin"].contains(&name) {
            let rank =
                LAYERS.iter().position(|layer| *layer == name).expect("a new layer needs a rank");
            assert_eq!(imports_outside(&code_of(&path), &LAYERS[..=rank]), [""; 0], "in {name}");
        }
    }
}
