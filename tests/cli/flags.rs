//! Flags of `bench` that narrow a run or cannot apply, and what a run that fails leaves behind.

use crate::*;

#[test]
fn flags_that_cannot_work_or_would_do_nothing_are_refused_in_words() {
    let table = [
        ("--from 0 --to 0 --route local", "gives each end its own"),
        ("--all-pairs --route local", "gives each end its own"),
        ("--ranks 4", "need --case collective"),
        ("--case copy --collectives reduce", "need --case collective"),
        ("--case host,feed --to 1", "name it with --from"),
    ];
    for (arguments, words) in table {
        let (out, err) = run(&mut clferry(&format!("bench {arguments}")), 2);
        assert!(out.is_empty() && err.contains(words), "{arguments}: {err}");
    }
}

#[test]
fn from_and_to_narrow_all_pairs_as_they_do_check() {
    let ways = |command: String| {
        let rows = results(&mut clferry(&command), 0);
        let way = |row: &Value| format!("{}>{}", row["from"], row["to"]).replace('"', "");
        rows.iter().map(way).collect::<std::collections::BTreeSet<_>>()
    };
    for (ends, count) in [("--from 0 --to 0", 3), ("--from 1 --to 0", 5), ("--to 1", 6)] {
        let timed = ways(format!("bench --all-pairs --sizes 4k --no-calibration --json {ends}"));
        assert_eq!(timed.len(), count, "{ends}: {timed:?}");
        assert_eq!(timed, ways(format!("check --json {ends}")));
    }
}

#[test]
fn rows_finished_before_a_failure_are_printed_in_every_format() {
    let table = [
        ("--case copy,rect --route mapped --sizes 4k", "rect at 4 KiB: "),
        ("--sizes 4k,1T", "copy at 1 TiB: "),
    ];
    for (arguments, words) in table {
        let bench = |format| clferry(&format!("bench --no-calibration {arguments} {format}"));
        let found = document(&mut bench("--json"), 1);
        assert_eq!(found["results"].as_array().unwrap().len(), 5);
        assert!(found["error"].as_str().unwrap().starts_with(words), "{}", found["error"]);
        for format in ["--csv", ""] {
            let (out, err) = run(&mut bench(format), 1);
            assert!(out.contains("pageable-serial") && err.contains(words), "{out}{err}");
        }
    }
    let found = document(&mut clferry("bench --no-calibration --sizes 64 --json"), 0);
    assert_eq!(found.get("error"), Some(&Value::Null));
}

#[test]
fn a_run_that_fails_makes_no_page_and_keeps_an_old_one() {
    let folder = folder("no-page");
    let [new, old, link] = ["new.html", "old.html", "link.html"].map(|name| folder.join(name));
    std::fs::write(&old, "kept").unwrap();
    std::os::unix::fs::symlink("new.html", &link).unwrap();
    for (arguments, code) in [("--from 9", 2), ("--sizes 4k,1T", 1)] {
        for page in [&new, &old, &link] {
            let mut command = clferry(&format!("bench --no-calibration {arguments} --html"));
            assert!(!run(command.arg(page), code).1.contains("cannot write"));
        }
        assert!(!new.exists() && link.is_symlink());
        assert_eq!(std::fs::read_to_string(&old).unwrap(), "kept");
    }
}

#[test]
fn a_comma_inside_a_number_still_makes_a_list_and_gets_a_note() {
    let bench =
        |sizes| clferry(&format!("bench --case host --no-calibration --csv --sizes {sizes}"));
    let (out, err) = run(&mut bench("1,024"), 0);
    assert!(out.contains(",host,0,1,") && out.contains(",host,0,24,"), "{out}");
    assert!(err.contains("1 B and 24 B") && err.contains("If you meant 1024"), "{err}");
    assert!(run(&mut bench("1,000"), 2).1.contains("thousands separator"));
    assert!(!run(&mut bench("1B,24B"), 0).1.contains("comma"));
}
