//! `devices`, `check`, and the cases of `bench` that time one pair.

use std::process::Stdio;

use crate::support::layer::layered;
use crate::*;

#[test]
fn devices_are_listed_with_what_is_known_of_them_past_a_broken_platform() {
    let devices = results(layered(&mut clferry("devices --json"), "set gpus 1; set broken"), 0);
    assert_eq!(column(&devices, "kind"), ["cpu", "gpu"]);
    assert_eq!(devices[0]["uuid"], "a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0");
    assert_eq!(devices[0]["pci_address"], "0000:10:00.0");
    assert!(devices[1]["uuid"].is_null() && devices[1]["memory_bytes"].as_u64().unwrap() > 0);
    let (out, err) = run(layered(&mut clferry("devices"), "set broken"), 0);
    assert!(out.contains("cpu:1") && err.contains("leaving out a platform"), "{out}{err}");
}

#[test]
fn devices_lists_all_that_a_selector_fits() {
    for (selector, count) in [("PoCL", 2), ("cpu", 2), ("pocl:1", 1)] {
        assert_eq!(results(&mut clferry(&format!("devices {selector} --json")), 0).len(), count);
    }
}

#[test]
fn a_table_explains_each_of_its_methods_and_ends_with_a_verdict() {
    let cases =
        "copy,exchange,cold,host,rect,batch,feed,collective,backlog,contexts --collectives reduce";
    let (out, _) = run(
        layered(
            &mut clferry(&format!("bench --sizes 64 --no-calibration --case {cases}")),
            "set gpus 1",
        ),
        0,
    );
    let blocks: Vec<_> = out.split("\n\n").collect();
    let tables: Vec<_> = blocks
        .windows(3)
        .filter(|blocks| blocks[0].lines().next().unwrap().ends_with("speed-up     data"))
        .collect();
    assert_eq!(tables.len(), 10, "{out}");
    for blocks in tables {
        for row in blocks[0].lines().skip(1) {
            let method = row.split("  ").filter(|cell| !cell.is_empty()).nth(2).unwrap().trim();
            assert!(
                blocks[1].contains(&format!("  {method} ")) && row.ends_with("correct"),
                "{row}\n{}",
                blocks[1]
            );
        }
        assert!(
            blocks[2].starts_with("Verdict: against ") || blocks[2].starts_with("At 64 B, "),
            "{}",
            blocks[2]
        );
    }
    let discarded: Vec<_> =
        blocks[blocks.len() - 3].lines().map(|row| row.contains("not counted")).collect();
    assert_eq!(discarded, [&[false; 7][..], &[true; 2]].concat(), "{out}");
}

#[test]
fn the_exchange_and_the_first_copy_are_verified() {
    for case in ["exchange", "cold"] {
        let mut bench = clferry(&format!("bench --case {case} --sizes 4k --no-calibration --json"));
        let rows = results(layered(&mut bench, "set gpus 2; drop clEnqueueWriteBuffer"), 1);
        assert!(!rows.is_empty() && rows.iter().all(|row| row["verified"] == false));
    }
}

#[test]
fn with_no_driver_every_command_says_what_to_install() {
    for command in ["devices", "devices --json", "check", "bench"] {
        let (out, err) = run(clferry(command).env("OCL_ICD_VENDORS", "/nonexistent/"), 1);
        assert!(
            out.is_empty()
                && ["Debian", "Fedora", "Arch", "Windows"].iter().all(|os| err.contains(os))
        );
    }
}

#[test]
fn with_no_usable_loader_it_says_so() {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-loader");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("libOpenCL.so.1"), "not a library").unwrap();
    let (_, err) = run(clferry("devices").env("LD_LIBRARY_PATH", folder), 1);
    assert!(err.contains("no OpenCL loader") && err.contains("apt install"), "{err}");
}

#[test]
fn wrong_usage_exits_2() {
    for arguments in [
        "",
        "frobnicate",
        "bench --sizes 4X",
        "bench --sizes 0",
        "bench --json --csv",
        "bench --route teleport",
    ] {
        assert!(run(&mut clferry(arguments), 2).0.is_empty());
    }
    for selector in ["gpu:7", "cpu"] {
        let (_, err) = run(&mut clferry(&format!("check --from {selector}")), 2);
        assert!(err.contains("device 0:") && err.contains("device 1:"), "{err}");
    }
}

#[test]
fn a_closed_pipe_is_no_panic() {
    for arguments in ["devices", "devices --json", "bench --sizes 64 --no-calibration --csv"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = clferry(arguments)
            .stdout(writer.try_clone().unwrap())
            .stderr(Stdio::from(writer))
            .status();
        assert_eq!(status.unwrap().code(), Some(0), "{arguments}");
    }
}

#[test]
fn check_covers_every_pair_route_and_kind_of_host_memory() {
    let rows = results(layered(&mut clferry("check --json"), "set gpus 1"), 0);
    assert!(rows.iter().all(|row| row["verified"] == true));
    let (host, packed) =
        ("host>0 0>host host>1 1>host", "00staged 01staged 10staged 11staged 00local 11local");
    let mapped = "01mapped 10mapped 11mapped";
    let table = [
        ("copy", format!("{packed} {mapped}"), 14),
        ("copy-pinned", "01mapped 10mapped".into(), 14),
        ("pageable", host.into(), 14),
        ("pinned", host.into(), 14),
        ("rect", format!("{packed} {host}"), 7),
        ("batch", format!("{packed} {host}"), 3),
        ("sub-buffer", format!("{packed} {mapped} {host}"), 3),
        ("compressed", "00staged 01staged 10staged 11staged".into(), 4),
    ];
    assert_eq!(column(&rows, "method").len(), table.len());
    for (method, expected, least_copies) in table {
        let of_method = || rows.iter().filter(|row| row["method"] == method);
        let describe =
            |row: &Value| match ["from", "to", "route"].map(|of| row[of].as_str().unwrap()) {
                [from @ "host", to, _] | [from, to @ "host", _] => format!("{from}>{to}"),
                between_devices => between_devices.concat(),
            };
        assert_eq!(of_method().map(describe).collect::<Vec<_>>().join(" "), expected, "{method}");
        assert!(of_method().all(|row| row["copies"].as_u64() >= Some(least_copies)), "{method}");
    }
}

#[test]
fn check_ends_with_what_passed_what_failed_and_what_to_do() {
    let check = |orders, code| run(layered(&mut clferry("check --from 0 --to 0"), orders), code).0;
    let out = check("", 0);
    assert!(out.contains("every byte was right") && out.contains("cuda-peer, amd-peer"), "{out}");

    // Only rectangles and batches need kernels.
    let out = check("drop NDRange", 1);
    for words in [
        "copies between devices  all 3 passed",
        "rectangles              4 of 4 FAILED",
        "batches                 4 of 4 FAILED",
        "sub-buffers             4 of 5 FAILED",
        "rect from the host to device 0: a rectangle of 4 × 3000 × 1 bytes",
        "Plain copies passed",
    ] {
        assert!(out.contains(words), "{words}: {out}");
    }
}

#[test]
fn check_and_bench_exit_1_when_a_driver_drops_data() {
    let rows = results(
        layered(&mut clferry("check --from 0 --to 0 --json"), "drop clEnqueueCopyBuffer nth=14"),
        1,
    );
    let failed: Vec<_> = rows.into_iter().filter(|row| row["verified"] == false).collect();
    assert_eq!(column(&failed, "route"), ["local"]);
    assert!(failed[0]["error"].as_str().unwrap().contains("wrong byte at"));

    let rows = results(
        layered(
            &mut clferry("bench --sizes 4k --no-calibration --json"),
            "drop clEnqueueWriteBuffer device=1",
        ),
        1,
    );
    assert!(rows.iter().all(|row| row["verified"] == false));
}

#[test]
fn bench_gives_every_method_at_every_size() {
    let rows = results(clferry("bench --route STAGED --json").args(["--sizes", "100, 1.5 MiB"]), 0);
    assert_eq!(
        column(&rows, "method"),
        ["ceiling", "clferry", "clferry-app", "pageable-serial", "pinned-serial"]
    );
    assert_eq!((rows.len(), column(&rows, "route")), (10, vec!["staged"]));
    for row in &rows {
        assert!(
            row["case"] == "copy"
                && row["from"] == "0"
                && row["to"] == "1"
                && row["verified"] == true
        );
        let number = |name: &str| row[name].as_f64().unwrap();
        assert!([100.0, 1_572_864.0].contains(&number("bytes")));
        assert!(
            (number("gb_per_s") * number("median_s") * 1e9 / number("bytes") - 1.0).abs() < 1e-9
        );
        assert!(number("p10_s") <= number("median_s") && number("median_s") <= number("p90_s"));
    }
}

#[test]
fn bench_opens_a_single_gpu_twice_and_says_so_beside_the_data() {
    let (out, err) =
        run(layered(&mut clferry("bench --sizes 4k --no-calibration --csv"), "set gpus 1"), 0);
    assert!(err.contains("Two contexts on the same GPU"), "{err}");
    assert!(out.starts_with("case,") && out.contains("copy,,,clferry,0,0,4096,staged,"), "{out}");
}

#[test]
fn the_environment_forces_a_route_or_is_refused() {
    let bench = || clferry("bench --sizes 4k --no-calibration --json");
    assert_eq!(column(&results(bench().env("CLFERRY_ROUTE", "mapped"), 0), "route"), ["mapped"]);
    assert!(run(bench().env("CLFERRY_ROUTE", "local"), 2).1.contains("cannot apply"));
    assert!(
        run(bench().env("CLFERRY_ROUTE", "fast"), 1)
            .1
            .contains("CLFERRY_ROUTE: 'fast' is no route")
    );
}

#[test]
fn the_other_cases_verify_against_their_own_baselines() {
    let table = [
        ("host", "100k", vec!["clferry", "driver"], 8),
        (
            "exchange",
            "5001",
            vec![
                "by-hand-best",
                "by-hand-packed",
                "by-hand-pageable",
                "by-hand-pinned",
                "by-hand-queued",
                "clferry",
                "clferry-start-wait",
            ],
            49,
        ),
        ("cold", "5001", vec!["by-hand-pageable", "clferry"], 2),
        ("rect", "1M", vec!["clferry", "pinned-serial"], 6),
        ("batch", "10", vec!["clferry", "clferry-unprepared", "per-piece"], 5),
        ("backlog", "95", vec!["clferry", "clferry-in-tenths"], 2),
        ("feed", "1M", vec!["clferry", "kernel", "preparation", "upload"], 4),
        ("collective", "1001", vec!["clferry", "pinned-serial"], 16),
    ];
    for (case, size, methods, count) in table {
        let rows = results(
            &mut clferry(&format!("bench --case {case} --sizes {size} --no-calibration --json")),
            0,
        );
        assert_eq!(
            (column(&rows, "case"), column(&rows, "method"), rows.len()),
            (vec![case], methods, count)
        );
        assert!(
            rows.iter().all(|row| row["verified"] == true && row["ratio"].as_f64().unwrap() > 0.0)
        );
    }
}

#[test]
fn a_soak_passes_on_cpus_and_on_strict_gpus_and_fails_on_dropped_writes() {
    for orders in ["", "set gpus 2; set platform Unheard Of"] {
        let rows = results(layered(&mut clferry("check --soak 2s --seed 7 --json"), orders), 0);
        assert!(rows[0]["verified"] == true && rows[0]["transfers"].as_u64().unwrap() > 1000);
        // The model alone takes 64 MiB.
        for field in ["resident_bytes", "heap_bytes"] {
            let bytes = rows[0]["periods"][4][field].as_u64().unwrap();
            assert!((64 << 20..2 << 30).contains(&bytes), "{field}: {bytes}");
        }
    }
    let (_, err) =
        run(layered(&mut clferry("check --soak 1m"), "drop clEnqueueWriteBuffer min=500000"), 1);
    assert!(err.contains("wrong byte") && err.contains("seed 1"), "{err}");
    for arguments in ["check --soak 0", "check --soak soon", "check --soak 5x", "check --seed 3"] {
        run(&mut clferry(arguments), 2);
    }
}

#[test]
fn a_soak_takes_a_route_that_has_been_forced() {
    let (out, _) = run(clferry("check --soak 2s").env("CLFERRY_ROUTE", "staged"), 0);
    assert!(out.contains("no wrong byte"), "{out}");
}

#[test]
fn a_soak_holds_few_handles_however_many_transfers_it_makes() {
    let (out, err) =
        run(layered(&mut clferry("check --soak 5s --json"), "set gpus 2; set peaks"), 0);
    let transfers =
        serde_json::from_str::<serde_json::Value>(&out).unwrap()["results"][0]["transfers"]
            .as_u64()
            .unwrap();
    let peaks = err.lines().filter_map(|line| line.strip_prefix("peak ")?.split_once(' '));
    let peaks: Vec<u64> = peaks.map(|(_, count)| count.parse().unwrap()).collect();
    // A handle lost in one kind of work, of the ten, would pass this by far.
    let few = |&peak: &u64| 0 < peak && peak < 300;
    assert!(peaks.len() == 6 && peaks.iter().all(few) && transfers > 5000, "{transfers}\n{err}");
}
