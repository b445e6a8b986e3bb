//! The comparison of contexts, the matrices, the HTML page and the timeline.

use crate::support::layer::layered;
use crate::*;

const CONTEXTS: &str = "bench --case contexts --sizes 64K --no-calibration";
const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";

fn contexts(arguments: &str, orders: &str, code: i32) -> (Vec<Value>, String) {
    let found =
        document(layered(&mut clferry(&format!("{CONTEXTS} --json {arguments}")), orders), code);
    (found["results"].as_array().unwrap().clone(), found["verdict"].as_str().unwrap().into())
}

#[test]
fn the_verdict_follows_whichever_calls_the_driver_is_slow_at() {
    let delay = |calls: &[&str]| {
        calls
            .iter()
            .fold(GPUS.to_owned(), |orders, call| format!("{orders}; delay {call} us=20000"))
    };
    // The kernels' own time is taken off, so slow launches do not count against migration by kernel.
    let (rows, verdict) =
        contexts("", &delay(&["ReadBuffer", "CopyBuffer", "Migrate", "NDRange"]), 0);
    assert_eq!(rows.len(), 8);
    assert!(
        verdict.contains("one context is") && verdict.contains(": single-context-implicit takes"),
        "{verdict}"
    );
    assert!(!verdict.contains("nothing"));

    let (_, verdict) = contexts("--from 0 --to 0", &delay(&["ReadBuffer", "MapBuffer"]), 0);
    assert!(
        verdict.contains(": single-context-copy-buffer takes")
            && verdict.contains("one physical device"),
        "{verdict}"
    );

    let orders = "delay ReadBuffer us=20000; delay CopyBuffer us=20000";
    let (rows, verdict) = contexts("--route mapped", orders, 0);
    assert!(
        verdict.contains("a context each is") && verdict.contains(": clferry takes"),
        "{verdict}"
    );
    assert!(
        verdict.contains("share the host's memory")
            && column(&rows, "method").contains(&"single-context-migrate")
    );
}

#[test]
fn a_move_has_figures_only_if_it_stands_out_from_its_kernels() {
    let implicit = |timed_are_slow: bool| {
        // Of each round's ten launches the third and fourth are timed. Ten more time the kernels
        // alone. A rule that fires hides the call from those after it, so the last comes first.
        let slow = (1..=330).rev().filter(|nth| [3, 4].contains(&(nth % 10)) == timed_are_slow);
        let orders: String =
            slow.map(|nth| format!("; delay NDRange us=20000 nth={nth}")).collect();
        let mut command = clferry(&format!("{CONTEXTS} --json"));
        let found = document(layered(&mut command, &format!("{GPUS}{orders}")), 0);
        let row = &found["results"][0];
        assert!(row["method"] == "single-context-implicit" && row["verified"] == true);
        let figures = ["median_s", "p10_s", "p90_s", "gb_per_s", "ratio"];
        let words = ["notes", "verdict"].map(|field| found[field].to_string());
        (figures.map(|field| row[field].as_f64()), words.map(|text| text.contains("to measure")))
    };
    assert_eq!(implicit(false), ([None; 5], [true; 2]));
    let (figures, words) = implicit(true);
    assert!(figures.iter().all(|figure| *figure > Some(0.0)) && words == [false; 2], "{figures:?}");
}

#[test]
fn a_method_that_moves_nothing_is_caught_and_cannot_win() {
    let (rows, verdict) = contexts("", &format!("{GPUS}; drop CopyBuffer"), 1);
    let wrong: Vec<_> = rows.into_iter().filter(|row| row["verified"] == false).collect();
    assert_eq!(
        column(&wrong, "method"),
        ["multi-context-copy-buffer", "single-context-copy-buffer"]
    );
    assert!(!verdict.contains("copy-buffer"));
}

#[test]
fn methods_with_no_common_context_are_named_as_skipped_before_the_verdict() {
    // The two contexts get the first two contexts.
    let (out, _) = run(layered(&mut clferry(CONTEXTS), "fail clCreateContext nth=3"), 0);
    assert_eq!(out.matches("Skipped single-context-").count(), 4, "{out}");
    assert!(out.lines().last().unwrap().starts_with("At 64 KiB, use a context each"), "{out}");
}

#[test]
fn all_pairs_covers_the_host_and_shows_a_slow_direction() {
    let command = "bench --all-pairs --sizes 64K --no-calibration";
    let orders = format!("{GPUS}; delay WriteBuffer device=1 us=10000");
    let rows = results(layered(&mut clferry(&format!("{command} --json")), &orders), 0);
    assert_eq!((rows.len(), column(&rows, "from")), (4 * 8, vec!["0", "1", "host"]));
    for row in rows.iter().filter(|row| row["method"] == "clferry") {
        assert_eq!(row["median_s"].as_f64().unwrap() > 0.01, row["to"] == "1", "{row}");
        assert_eq!(row["same_gpu"], row["from"] == row["to"]);
    }
    let (out, _) = run(&mut clferry(command), 0);
    assert_eq!(
        (out.matches("from \\ to").count(), out.matches("both ways at once").count()),
        (4, 2)
    );
}

#[test]
fn the_page_stands_alone_and_device_names_stay_text_in_it_and_in_csv() {
    let (page, orders) =
        (folder("html").join("report.html"), "set gpus 1; set name =1+<script>&\"x\",y");
    let mut command = clferry("bench --sizes 4K,64K --no-calibration --csv --html");
    let (out, _) = run(layered(command.arg(&page), orders), 0);
    assert!(out.lines().nth(1).unwrap().ends_with(r#""'=1+<script>&""x"",y","#), "{out}");
    let page = std::fs::read_to_string(page).unwrap();
    assert_eq!(page.matches("<svg").count(), 6);
    assert!(
        page.contains("=1+&lt;script&gt;&amp;")
            && page.contains("ceiling")
            && page.contains("At 64 KiB")
    );
    assert!(["<script", "src=", "href="].iter().all(|outside| !page.contains(outside)));
    assert!(
        run(&mut clferry("bench --html /no/such/folder/report.html"), 1).1.contains("cannot write")
    );
}

#[test]
fn all_engines_of_a_process_write_one_timeline_whose_tracks_do_not_overlap() {
    let folder = folder("trace");
    let mut command = clferry("bench --case copy,host,feed --sizes 4M --no-calibration");
    run(
        layered(&mut command, "set gpus 2; set name \"a\\b\"")
            .env("CLFERRY_TRACE", folder.join("%p.json")),
        0,
    );
    let files: Vec<_> =
        std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()).collect();
    assert!(files.len() == 1 && !files[0].ends_with("%p.json"));
    let trace: Value = serde_json::from_slice(&std::fs::read(&files[0]).unwrap()).unwrap();
    let of = |phase: &str| -> Vec<_> {
        trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == phase)
            .cloned()
            .collect()
    };
    assert_eq!(column(&of("X"), "name"), ["copy", "host copy", "kernel", "read", "write"]);
    assert_eq!(
        column(&of("b"), "name"),
        ["allocation", "copy", "download", "kernel", "upload", "waiting"]
    );
    assert_eq!(of("b").len(), of("e").len());
    assert!(
        of("M")
            .iter()
            .any(|event| event["args"]["name"].as_str().unwrap().starts_with("device 1: \"a\\b\""))
    );
    let mut ends = std::collections::HashMap::new();
    for span in of("X") {
        let [start, length] = ["ts", "dur"].map(|field| span[field].as_f64().unwrap());
        let last = ends.insert((span["pid"].as_u64(), span["tid"].as_u64()), start + length);
        assert!(length >= 0.0 && start + 0.01 >= last.unwrap_or(0.0), "{span}");
    }
    let (_, err) = run(clferry("check").env("CLFERRY_TRACE", "/no/such/folder/trace.json"), 1);
    assert!(err.contains("cannot write a trace"));
}
