//! Says what the columns and the methods of a table mean.

use crate::bench::model::names::{IMPLICIT, MIGRATE};
use crate::bench::model::results::Row;

/// A method's name, the case in which it means this or "" for all, and the meaning. The first row
/// that fits counts.
const METHODS: &[(&str, &str, &str)] = &[
    ("clferry", "copy", "engine.copy, between buffers that clferry allocated"),
    ("clferry", "host", "Buffer::write or Buffer::read"),
    ("clferry", "batch", "a batch that is already prepared"),
    (
        "clferry",
        "exchange",
        "a step with Exchange::start and join, on an app's own queues and buffers",
    ),
    ("clferry", "cold", "clferry_create and the first clferry_copy of a process"),
    ("clferry", "", "the whole job by clferry"),
    ("clferry-app", "", "the C call clferry_copy, on an app's own queues and buffers"),
    ("clferry-pinned", "", "engine.copy, with the CPU device's buffer pinned for the GPU"),
    ("clferry-staged", "", "clferry_copy without the peer route"),
    ("clferry-cuda", "", "engine.copy, with a CUDA pointer as an end"),
    ("clferry-unprepared", "", "building, preparing and running a batch"),
    ("clferry-in-tenths", "", "the same copies, with a tenth of them pending at a time"),
    ("clferry-start-wait", "", "the same with Exchange::wait in place of the join"),
    ("cuda-driver", "", "cuMemcpyPeerAsync"),
    ("pageable-serial", "", "a blocking read into ordinary memory, then a blocking write"),
    ("pinned-serial", "", "a blocking read into pinned memory, then a blocking write"),
    ("by-hand-pageable", "", "blocking reads into ordinary memory, then blocking writes"),
    ("by-hand-pinned", "", "all reads into pinned memory, a finish, all writes, a finish"),
    ("by-hand-queued", "", "the same with the writes left queued"),
    (
        "by-hand-packed",
        "",
        "the same with one read and one write, between kernels that pack and unpack",
    ),
    ("by-hand-best", "", "the quickest of the ways by hand"),
    (
        "ceiling",
        "",
        "no copy, but a read and a write at once; a guide for staging, and no strict limit",
    ),
    ("driver", "", "the driver's own blocking read or write"),
    ("plain", "", "a staged copy"),
    ("always", "", "a staged copy with CLFERRY_COMPRESS=always"),
    ("auto", "", "a staged copy with CLFERRY_COMPRESS=auto"),
    ("per-piece", "", "an asynchronous command for each piece"),
    ("preparation", "", "filling the batches, alone"),
    ("upload", "", "uploading the batches, alone"),
    ("kernel", "", "the kernels, alone"),
    (IMPLICIT, "", "a kernel on each device in turn, less the kernels' own time"),
    (MIGRATE, "", "clEnqueueMigrateMemObjects"),
    ("single-context-copy-buffer", "", "clEnqueueCopyBuffer between two buffers"),
    ("single-context-pinned", "", "a read and a write through pinned memory, in one context"),
    ("multi-context-pinned", "", "a read and a write through pinned memory"),
    ("multi-context-pageable", "", "a read and a write through ordinary memory"),
    (
        "multi-context-copy-buffer",
        "",
        "clEnqueueCopyBuffer to and from buffers in the same pinned memory",
    ),
];

/// `rows` are all of one case.
pub fn of(rows: &[Row]) -> String {
    let mut lines: Vec<(&str, String)> = Vec::new();
    for row in rows {
        let meaning =
            METHODS.iter().find(|known| known.0 == row.method && ["", row.case].contains(&known.1));
        if lines.iter().all(|line| line.0 != row.method) {
            lines.extend(meaning.map(|known| (known.0, known.2.into())));
        }
    }
    lines.push((
        "time, spread",
        "the median, and half the range from the 10th to the 90th percentile".into(),
    ));
    lines.extend(rows[0].baseline.map(|name| {
        ("speed-up", format!("the time of {name} over this row's; above 1 is faster"))
    }));
    if rows.iter().any(|row| row.moves_nothing) {
        lines.push((
            "not counted",
            "both ends are the same memory here, so this method moves nothing".into(),
        ));
    }
    lines.push(("data", "whether every byte arrived".into()));
    lines.extend(
        rows[0].compression_ratio.map(|_| {
            ("compression", "the bytes moved, over the bytes that crossed the link".into())
        }),
    );
    let width = lines.iter().map(|line| line.0.len()).max().unwrap_or(0);
    lines
        .iter()
        .map(|(term, meaning)| format!("  {term:width$}  {meaning}"))
        .collect::<Vec<_>>()
        .join("\n")
}
