//! `bench --case compress`, and the files that it reads.

use crate::*;

const BENCH: &str = "bench --case compress --sizes 100k";

fn npy(descr: &str, data: &[u8]) -> Vec<u8> {
    let len = data.len() / 4;
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ({len},), }}");
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), data].concat()
}

fn ratios(command: &mut Command) -> Vec<f64> {
    let rows = results(command.arg("--json"), 0);
    assert!(rows.iter().all(|row| row["verified"] == true && row["route"] == "staged"));
    assert_eq!(column(&rows, "method"), ["always", "auto", "plain"]);
    rows.iter().map(|row| row["compression_ratio"].as_f64().unwrap()).collect()
}

#[test]
fn the_type_comes_from_the_suffix_the_flag_or_the_header() {
    let ramp: Vec<_> = (0..999u32).flat_map(|at| (0x1234_5678 + 3 * at).to_le_bytes()).collect();
    let root = folder("inputs");
    let ratio = |name: &str, bytes: &[u8], flags: &str| {
        std::fs::write(root.join(name), bytes).unwrap();
        ratios(clferry(&format!("{BENCH} {flags} --input")).arg(root.join(name)))[1]
    };
    let expected = ratio("ramp.i32", &ramp, "");
    assert!(expected > 5.0);
    assert_eq!(ratio("my ramp.F32", &ramp, ""), expected);
    assert_eq!(ratio("ramp.u16", &ramp, "--type U32"), expected);
    assert_eq!(ratio("ramp.npy", &npy("'<u4'", &ramp), ""), expected);
    let two_arrays = [npy("'<u4'", &ramp), npy("'<u4'", &[0; 4000])].concat();
    assert_eq!(ratio("two.npy", &two_arrays, ""), expected);
    assert!(ratio("ramp.u16", &ramp, "") < expected);
}

#[test]
fn a_file_that_cannot_be_used_is_named_with_the_cause() {
    let root = folder("bad-inputs");
    for (name, bytes, cause) in [
        ("missing.f32", None, "No such file"),
        ("empty.f32", Some(vec![]), "no data"),
        ("odd.f32", Some(vec![1; 7]), "no whole number of elements"),
        ("data.bin", Some(vec![1; 8]), "--type"),
        ("text.npy", Some(b"1,2,3".to_vec()), "no valid .npy header"),
        ("empty.npy", Some(npy("'<f4'", &[])), "no data"),
        ("cut.npy", Some(npy("'<f4'", &[1; 1 << 20])[..1 << 19].into()), "cut short"),
        ("saved.npz", Some(b"PK\x03\x04\x14\0\0\0".to_vec()), "zip archive"),
        ("saved.f32", Some(b"PK\x03\x04\x14\0\0\0".to_vec()), "zip archive"),
        ("big.npy", Some(npy("'>f4'", &[1; 8])), "big-endian"),
        ("words.npy", Some(npy("'<U2'", &[1; 8])), "is no number"),
        ("records.npy", Some(npy("[('x', '<f4')]", &[1; 8])), "records"),
    ] {
        bytes.into_iter().for_each(|bytes| std::fs::write(root.join(name), bytes).unwrap());
        let (_, error) = run(clferry(BENCH).arg("--input").arg(root.join(name)), 1);
        assert!(error.contains(name) && error.contains(cause), "{error}");
    }
    assert!(run(&mut clferry("bench --input x.f32"), 2).1.contains("--case compress"));
    assert!(
        run(clferry(BENCH).env("CLFERRY_COMPRESS", "zstd"), 1).1.contains("off, auto and always")
    );
}

#[test]
fn with_no_file_the_data_is_made_up_and_the_output_says_so() {
    let found = ratios(&mut clferry(BENCH));
    assert!(found[0] == 1.0 && found[1] > 2.5 && found[4] > 1.5 && found[7] == 1.0, "{found:?}");
    assert!(run(&mut clferry(BENCH), 0).0.contains("made up"));
}
