//! `doctor`, on sysfs trees that are made here. The layer's GPUs are at buses 10 and 11.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::support::layer::layered;
use crate::*;

const NVIDIA: &str = "set gpus 2; set vendor 4318; set pageable 20000";

/// Writes `name=value` files for the device at `path` below the root complex, and links it to the bus.
fn device(root: &Path, path: &str, files: &str) {
    let (folder, bus) =
        (root.join("sys/devices/pci0000:00").join(path), root.join("sys/bus/pci/devices"));
    for (name, value) in files.split(", ").map(|file| file.split_once('=').unwrap()) {
        std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
        std::fs::write(folder.join(name), format!("{value}\n")).unwrap();
    }
    std::fs::create_dir_all(&bus).unwrap();
    std::os::unix::fs::symlink(&folder, bus.join(folder.file_name().unwrap())).unwrap();
}

fn machine(name: &str, locked: &str) -> PathBuf {
    let root = folder(name);
    std::fs::create_dir_all(root.join("proc/self")).unwrap();
    let limits = format!(
        "Max open files  1024  4096  files\nMax locked memory  {locked}  unlimited  bytes\n"
    );
    std::fs::write(root.join("proc/self/limits"), limits).unwrap();
    root
}

const CARD: &str = "class=0x030200, vendor=0x10de, current_link_speed=16.0 GT/s PCIe, current_link_width=16, \
    max_link_speed=16.0 GT/s PCIe, max_link_width=16";

fn doctor(root: &Path, arguments: &str, orders: &str) -> Command {
    let mut command = clferry(&format!("doctor {arguments} --sysroot"));
    layered(command.arg(root), orders);
    command
}

/// Without those that depend on how fast and how busy the machine is.
fn kinds(report: &Value) -> Vec<&str> {
    let mut kinds = column(report["findings"].as_array().unwrap(), "kind");
    assert_eq!(kinds.contains(&"no-cuda"), !cfg!(feature = "cuda"));
    kinds.retain(|kind| !["below-ceiling", "slow-link", "no-cuda"].contains(kind));
    kinds
}

#[test]
fn a_sound_machine_has_its_facts_listed_and_no_finding() {
    let root = machine("sound", "unlimited");
    device(&root, "0000:10:00.0", &format!("{CARD}, numa_node=1, iommu_group/type=identity"));
    device(&root, "0000:11:00.0", &format!("{CARD}, numa_node=-1"));
    device(&root, "0000:03:00.0", "class=0x030000, vendor=0x1a03");
    let report = document(&mut doctor(&root, "--json", NVIDIA), 0);
    assert_eq!(kinds(&report), [""; 0]);
    let (devices, pair) = (&report["devices"], &report["pairs"][1]);
    assert_eq!(devices[0]["link_now"], json!({ "generation": 4, "width": 16 }));
    assert!(devices[0]["numa_node"] == 1 && devices[1]["numa_node"].is_null());
    assert_eq!(
        (&pair["from"], &pair["route"], &pair["pool_pinned"]),
        (&json!("1"), &json!("staged"), &json!(["yes", "yes"]))
    );
    assert!(
        pair["other_routes"].as_array().unwrap().len() == 4
            && pair["share_of_ceiling"].as_f64() > Some(0.0)
    );
}

#[test]
fn each_fault_of_a_bad_machine_is_found() {
    let root = machine("bad", "65536");
    // The first card's own link is fine, and its slot's is not.
    device(
        &root,
        "0000:00:01.0",
        "class=0x060400, vendor=0x8086, current_link_speed=8.0 GT/s PCIe, current_link_width=4",
    );
    device(&root, "0000:00:01.0/0000:10:00.0", CARD);
    device(&root, "0000:11:00.0", &format!("{CARD}, iommu_group/type=DMA-FQ"));
    device(&root, "0000:20:00.0", "class=0x030000, vendor=0x1002");
    // We take this driver to share its pinning among contexts, and the layer's does not.
    let report =
        document(&mut doctor(&root, "--json", &format!("{NVIDIA}; set platform NVIDIA CUDA")), 0);
    assert_eq!(
        kinds(&report),
        ["iommu", "locked-memory", "narrow-link", "unpinned-pool", "unregistered-gpu"]
    );
    let findings = report["findings"].to_string();
    for words in [
        "Device 0 runs at PCIe 3 x4 under load, but can do PCIe 4 x16",
        "addresses of device 1",
        "64 KiB",
        "0000:20:00.0",
        "ROCm",
    ] {
        assert!(findings.contains(words), "{words}: {findings}");
    }
    assert_eq!(
        findings.matches("narrow-link").count() + findings.matches("unregistered-gpu").count(),
        2
    );
}

#[test]
fn what_cannot_be_read_is_unknown_and_a_lone_gpu_meets_itself() {
    let root = folder("garbled");
    device(
        &root,
        "0000:10:00.0",
        "current_link_speed=Unknown, current_link_width=255, max_link_width=x, numa_node=",
    );
    let (out, _) = run(&mut doctor(&root, "", "set gpus 1"), 0);
    assert_eq!(
        (
            out.matches("link          unknown\n").count(),
            out.matches("NUMA node     unknown").count()
        ),
        (1, 1),
        "only the GPU has a link: {out}"
    );
    assert!(
        out.contains("from 0 to 0, two contexts on the same GPU") && !out.contains("from 1 to 1")
    );
}

#[test]
fn wrong_bytes_and_a_missing_driver_are_findings_and_exit_1() {
    let root = machine("driverless", "unlimited");
    device(&root, "0000:10:00.0", CARD);
    let report = document(&mut doctor(&root, "--json", "set gpus 2; drop WriteBuffer"), 1);
    assert!(report["findings"].to_string().contains("wrong bytes"));
    let (out, err) = run(doctor(&root, "", "").env("OCL_ICD_VENDORS", root.join("proc")), 1);
    assert!(out.contains("nvidia.icd") && err.contains("Install"), "{out}{err}");
}

#[test]
fn in_json_every_unknown_is_null() {
    let root = folder("unknowns");
    device(&root, "0000:10:00.0", "max_link_width=8");
    let orders = "set gpus 2; fail clCreateContext";
    let report = document(&mut doctor(&root, "--json", orders), 1);
    for field in ["link_now", "numa_node", "pinned", "pageable"] {
        assert_eq!(report["devices"][0].get(field), Some(&Value::Null), "{field}");
    }
    assert_eq!(report["devices"][0]["link_most"], json!({ "generation": null, "width": 8 }));
    assert_eq!(report["devices"][1].get("link_most"), Some(&Value::Null));
    assert_eq!(report["pairs"][0]["pool_pinned"], json!([null, null]));
    let (out, _) = run(&mut doctor(&root, "", orders), 1);
    assert!(out.contains("source: unknown; destination: unknown"), "{out}");
}

#[test]
fn with_no_driver_and_no_card_the_missing_driver_is_the_problem() {
    let root = folder("empty");
    let without_driver = |arguments| {
        let mut command = doctor(&root, arguments, "");
        command.env("OCL_ICD_VENDORS", &root);
        command
    };
    let (out, _) = run(&mut without_driver(""), 1);
    assert!(out.contains("No OpenCL device was found") && !out.contains("No problem"), "{out}");
    assert_eq!(document(&mut without_driver("--json"), 1)["findings"][0]["kind"], "no-driver");
}

#[cfg(feature = "cuda")]
#[test]
fn a_restrictive_compute_mode_is_named_with_its_remedy() {
    // Contexts fail, as they do on a GPU that is prohibited or taken. The third GPU is CUDA's alone.
    let mut command = doctor(&folder("modes"), "--json", "set gpus 2; fail clCreateContext");
    let settings = "gpus=3 exclusive:0 prohibited:2";
    let report = document(support::cuda::with_stand_in(&mut command, settings), 1);
    let findings = report["findings"].as_array().unwrap().iter();
    let modes: Vec<_> = findings.filter(|finding| finding["kind"] == "compute-mode").collect();
    assert_eq!(modes.len(), 2, "{modes:?}");
    for (finding, words) in modes.iter().zip(["0 is in exclusive-process", "2 is in prohibited"]) {
        assert!(finding["problem"].as_str().unwrap().contains(words), "{finding}");
        assert!(finding["remedy"].as_str().unwrap().contains("nvidia-smi"));
    }
}

#[test]
fn a_slow_link_between_cards_suggests_compression() {
    let root = machine("slow", "unlimited");
    let slow_cards = format!("{NVIDIA}; delay clEnqueueReadBuffer min=16000000 us=5000");
    for (orders, advised) in [(&slow_cards[..], true), ("", false)] {
        let (out, _) = run(&mut doctor(&root, "", orders), 0);
        assert_eq!(out.contains("CLFERRY_COMPRESS=auto"), advised, "{out}");
    }
}
