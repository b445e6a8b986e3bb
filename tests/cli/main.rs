//! The command line, as a user runs it.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod basics;
mod compress;
mod doctor;
mod fields;
mod flags;
mod reports;

use std::process::Command;

use serde_json::Value;
use support::layer::on_pocl;

fn clferry(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_clferry"));
    on_pocl(command.args(arguments.split_whitespace()));
    command
}

/// Stdout and stderr of a command that must exit with `code`.
#[track_caller]
fn run(command: &mut Command, code: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{out}\n{err}");
    assert!(!err.contains("panicked"), "{err}");
    (out, err)
}

#[track_caller]
fn results(command: &mut Command, code: i32) -> Vec<Value> {
    document(command, code)["results"].as_array().unwrap().clone()
}

fn column<'a>(rows: &'a [Value], name: &str) -> Vec<&'a str> {
    let mut values: Vec<_> = rows.iter().filter_map(|row| row[name].as_str()).collect();
    values.sort_unstable();
    values.dedup();
    values
}

/// An empty folder for one test.
fn folder(name: &str) -> std::path::PathBuf {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&path);
    std::fs::create_dir_all(&path).unwrap();
    path
}

#[track_caller]
fn document(command: &mut Command, code: i32) -> Value {
    let document: Value = serde_json::from_str(&run(command, code).0).unwrap();
    assert!(document["format"] == 1 && document["machine"]["devices"].is_array());
    document
}
