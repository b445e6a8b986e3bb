//! Holds `include/clferry.h` to the Rust source. `scripts/bindings.py` then holds the Fortran module and
//! the library's symbols to the header.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

/// The folder `mpi` is left out, since it has a header of its own.
fn rust_source() -> String {
    let files = std::fs::read_dir(format!("{ROOT}/src/ffi")).unwrap();
    let files = files.map(|file| file.unwrap().path()).filter(|path| path.is_file());
    files.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}

fn header() -> String {
    std::fs::read_to_string(format!("{ROOT}/include/clferry.h")).unwrap()
}

fn c_type(rust: &str) -> String {
    match rust.trim().split_once(' ') {
        Some(("*mut", inner)) => format!("{} *", c_type(inner)),
        Some(("*const", inner)) => format!("{} const *", c_type(inner)),
        _ => rust.trim().replace("usize", "size_t").trim_start_matches("c_").into(),
    }
}

/// Each item's name, and C code that compiles only if the header agrees about it.
fn rust_items() -> Vec<(String, String)> {
    let (source, mut items) = (rust_source(), Vec::new());
    for function in source.split("extern \"C\" fn ").skip(1) {
        let (name, rest) = function.split_once('(').unwrap();
        let (arguments, rest) = rest.split_once(')').unwrap();
        let returns =
            rest.split_once('{').unwrap().0.trim().strip_prefix("->").map_or("void".into(), c_type);
        let types: Vec<_> =
            arguments.split(',').filter_map(|a| a.split_once(':')).map(|a| c_type(a.1)).collect();
        let types = if types.is_empty() { "void".into() } else { types.join(", ") };
        items.push((name.into(), format!("{returns} (*check_{name})({types}) = {name};")));
    }
    for constant in source.lines().filter_map(|line| line.strip_prefix("const CLFERRY_")) {
        let (name, value) =
            (constant.split_once(':').unwrap().0, constant.split_once('=').unwrap().1);
        let value = value.trim_end_matches(';');
        items.push((
            format!("CLFERRY_{name}"),
            match constant.contains(": usize") {
                // C cannot compare pointers at compile time, so these are checked as text.
                true if header()
                    .contains(&format!("CLFERRY_{name} ((cl_mem){})", value.trim())) =>
                {
                    format!("cl_mem check_{name} = CLFERRY_{name};")
                }
                _ => format!("char check_{name}[CLFERRY_{name} == {value} ? 1 : -1];"),
            },
        ));
    }
    for structure in source.split("#[repr(C)]").skip(1) {
        let (name, fields) = structure.split_once("struct ").unwrap().1.split_once(" {").unwrap();
        let fields =
            fields.split_once('}').unwrap().0.split(',').filter_map(|field| field.split_once(':'));
        let (mut members, mut checks) = (String::new(), String::new());
        for (field, kind) in
            fields.map(|(field, kind)| (field.split_whitespace().last().unwrap(), kind.trim()))
        {
            let (kind, count) = kind.trim_matches(['[', ']']).split_once(';').unwrap_or((kind, ""));
            let count = if count.is_empty() { String::new() } else { format!("[{count}]") };
            members += &format!("{} {field}{count};", c_type(kind));
            checks +=
                &format!(" && offsetof({name}, {field}) == offsetof(struct rust_{name}, {field})");
        }
        let check = format!(
            "char check_{name}[sizeof({name}) == sizeof(struct rust_{name}){checks} ? 1 : -1];"
        );
        items.push((String::new(), format!("struct rust_{name} {{ {members} }}; {check}")));
    }
    items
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
fn the_header_compiles_as_c99_and_cpp_with_the_types_and_values_of_the_rust_source() {
    let checks: Vec<_> = rust_items().into_iter().map(|item| item.1).collect();
    for (compiler, language) in [("cc", ["-xc", "-std=c99"]), ("c++", ["-xc++", "-std=c++11"])] {
        compiles(compiler, &language, &checks.join("\n"))
            .unwrap_or_else(|errors| panic!("{errors}"));
        assert!(
            compiles(compiler, &language, "cl_int (*wrong)(size_t) = clferry_finish;").is_err()
        );
    }
}

#[test]
fn the_header_declares_nothing_that_the_rust_source_lacks() {
    let header = header();
    let is_other = |line: &str| {
        [" ", "/", "typedef", "#define CLFERRY_VERSION"].iter().any(|start| line.starts_with(start))
    };
    let declared = header.lines().filter(|line| !is_other(line)).filter_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["#define", name, _] => Some(name),
            _ => line.split_once('(')?.0.rsplit([' ', '*']).next(),
        }
    });
    let (items, declared) = (rust_items(), declared.collect::<BTreeSet<_>>());
    assert_eq!(
        declared,
        items.iter().map(|item| &*item.0).filter(|name| !name.is_empty()).collect()
    );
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
