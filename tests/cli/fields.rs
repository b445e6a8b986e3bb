//! What scripts rely on in JSON and CSV: stable names, numbers as numbers, and null for the rest.

use serde_json::json;

use crate::support::layer::layered;
use crate::*;

const BENCH: &str = "bench --no-calibration";

#[test]
fn a_shape_is_a_stable_name_with_its_count_beside_it() {
    let collectives =
        "broadcast,scatter,gather,all-gather,all-to-all,reduce,reduce-scatter,all-reduce";
    let table = [
        ("rect --sizes 4000".into(), vec![("x-face", 10), ("y-face", 10), ("z-face", 10)]),
        ("batch --sizes 4".into(), vec![("pieces", 4096), ("slices", 1000)]),
        (
            "exchange --sizes 4".into(),
            ["faces-after-kernel", "faces-in-one-context"]
                .into_iter()
                .flat_map(|shape| [1, 3, 26].map(|count| (shape, count)))
                .chain([("uneven-faces-in-one-context", 26)])
                .collect(),
        ),
        ("backlog --sizes 20".into(), vec![("pending", 20)]),
        ("feed --sizes 4k".into(), vec![("batches", 32)]),
        (
            format!("collective --sizes 96 --ranks 3 --collectives {collectives}"),
            collectives.split(',').map(|name| (name, 3)).collect(),
        ),
    ];
    for (arguments, expected) in table {
        let rows = results(&mut clferry(&format!("{BENCH} --json --case {arguments}")), 0);
        let mut shapes: Vec<_> = rows
            .iter()
            .map(|row| (row["shape"].as_str().unwrap(), row["count"].as_u64().unwrap()))
            .collect();
        shapes.dedup();
        assert_eq!(shapes, expected);
    }
    let rect = format!("{BENCH} --case rect --sizes 4000");
    let (csv, _) = run(clferry(&rect).arg("--csv"), 0);
    assert!(csv.starts_with("case,shape,count,") && csv.contains("rect,x-face,10,"), "{csv}");
    assert!(run(&mut clferry(&rect), 0).0.contains("x-face of 10³"));
}

#[test]
fn what_does_not_apply_to_a_row_is_null_and_never_empty_text() {
    let arguments = "--case copy,cold,contexts --all-pairs --sizes 4k --json";
    for row in results(&mut clferry(&format!("{BENCH} {arguments}")), 0) {
        let in_matrix = row["case"] == "all-pairs";
        assert_eq!(
            ["shape", "count", "baseline"].map(|field| row.get(field).unwrap().is_null()),
            [!in_matrix, true, in_matrix],
            "{row}"
        );
        assert!(row.as_object().unwrap().values().all(|value| value != ""), "{row}");
    }
}

#[test]
fn a_check_names_one_route_and_lists_all_that_it_took() {
    let check = || clferry("check --from 0 --to 0 --json");
    let rows = results(&mut check(), 0);
    assert!(rows.iter().all(|row| row["route"].is_string() && row["route"] == row["routes"][0]));
    assert!(rows.iter().any(|row| row["routes"].as_array().unwrap().len() > 1), "{rows:?}");
    for row in results(layered(&mut check(), "fail clCreateContext"), 1) {
        assert_eq!((row.get("route"), &row["routes"]), (Some(&Value::Null), &json!([])));
    }
}

#[test]
fn a_soak_says_which_devices_ran() {
    for (ends, devices) in [("", json!(["0", "1"])), ("--from 1 --to 1", json!(["1"]))] {
        let rows = results(&mut clferry(&format!("check --soak 0.1s --json {ends}")), 0);
        assert_eq!(rows[0]["devices"], devices);
    }
    let (out, _) = run(&mut clferry("check --soak 0.1s --from 1 --to 1"), 0);
    assert!(out.contains("device 1:") && !out.contains("device 0:"), "{out}");
}

#[test]
fn the_docs_name_every_field_method_and_shape_that_is_printed() {
    let docs = [include_str!("../../docs/command-line.md"), include_str!("../../docs/contexts.md")];
    let cases = "copy,exchange,cold,host,rect,image,batch,feed,collective,contexts,backlog --collectives all-reduce";
    let bench = format!("{BENCH} --case {cases} --all-pairs --sizes 64");
    for command in [&bench, "check", "check --soak 0.1s", "devices"] {
        for row in results(layered(clferry(command).arg("--json"), "set gpus 1"), 0) {
            let fields = row.as_object().unwrap().keys().map(String::as_str);
            for name in fields.chain(["method", "shape"].iter().filter_map(|of| row[of].as_str())) {
                assert!(docs.iter().any(|page| page.contains(&format!("`{name}`"))), "{name}");
            }
        }
    }
}
