//! The closing words of `check`: what passed, what failed, and what to do about it.

use clferry::Route;

use super::row::{Method, Row};
use crate::location::Location;
use crate::size;

/// The lines of the summary count these groups of methods.
const GROUPS: [(&str, &[Method]); 6] = [
    ("copies between devices", &[Method::Copy, Method::CopyPinned, Method::CopyPlain]),
    ("uploads and downloads", &[Method::Pageable, Method::Pinned]),
    ("rectangles", &[Method::Rect]),
    ("batches", &[Method::Batch]),
    ("sub-buffers", &[Method::SubBuffer]),
    ("compressed copies", &[Method::Compressed]),
];

pub fn summary(rows: &[Row]) -> Vec<String> {
    let mut lines = vec!["Summary".to_owned()];
    for (name, methods) in GROUPS {
        let group: Vec<_> = rows.iter().filter(|row| methods.contains(&row.method)).collect();
        let passed = group.iter().filter(|row| row.verified).count();
        lines.push(match group.len() {
            0 => format!("  {name:24}not run"),
            all if all == passed => format!("  {name:24}all {all} passed"),
            all => format!("  {name:24}{} of {all} FAILED", all - passed),
        });
    }
    let untested = Route::BETWEEN_DEVICES
        .iter()
        .filter(|&&route| rows.iter().all(|row| row.forced != Some(route)));
    let untested: Vec<_> = untested.map(|route| route.name()).collect();
    if !untested.is_empty() {
        lines.push(format!(
            "Routes that do not apply here, and so were not tested: {}. `clferry doctor` says why.",
            untested.join(", ")
        ));
    }

    let failed: Vec<_> = rows.iter().filter(|row| !row.verified).collect();
    if failed.is_empty() {
        let transfers: usize = rows.iter().map(|row| row.copies).sum();
        let bytes = size::show(rows.iter().map(|row| row.bytes).sum());
        lines.push(format!(
            "\nAll {} checks passed: {transfers} transfers moved {bytes}, and every byte was right.",
            rows.len()
        ));
        lines.push(
            "Next, `clferry check --soak 1m` tests these devices under load from several threads, \
             and `clferry bench` times them."
                .into(),
        );
    } else {
        lines.push("\nWhat failed".into());
        lines.extend(failed.iter().map(|row| format!("- {}", describe(row))));
        lines.push("\nWhat to do".into());
        lines.extend(advice(&failed).iter().map(|step| format!("- {step}")));
    }
    lines
}

fn describe(row: &Row) -> String {
    let route = row.forced.map_or_else(String::new, |route| format!(", by the route {route}"));
    let (from, to) = (row.from.in_words(), row.to.in_words());
    let error = row.error.as_deref().unwrap_or_default();
    format!("{} from {from} to {to}{route}: {error}", row.method.name())
}

/// The narrowest workaround that avoids every failure, and then how to report them.
fn advice(failed: &[&Row]) -> [String; 2] {
    let only_by = |routes: &[Route]| {
        failed.iter().all(|row| row.forced.is_some_and(|route| routes.contains(&route)))
    };
    let only_in = |methods: &[Method]| failed.iter().all(|row| methods.contains(&row.method));
    let workaround = if only_by(&[Route::CudaPeer, Route::AmdPeer]) {
        "Only peer routes failed. Set CLFERRY_PEER=0, and copies go through the host instead."
    } else if only_by(&[Route::CudaPeer, Route::AmdPeer, Route::Mapped, Route::Local]) {
        "The route staged passed. Set CLFERRY_ROUTE=staged, and every copy between devices takes it."
    } else if only_in(&[Method::Compressed]) {
        "Only compressed copies failed. Leave CLFERRY_COMPRESS off, as it is by default."
    } else if only_in(&[Method::Compressed, Method::Rect, Method::Batch, Method::SubBuffer]) {
        "Plain copies passed. Use only those on the devices named above, and avoid what failed."
    } else {
        "Plain copies failed, so do not use clferry on the devices named above for now."
    };
    // A check of a device against itself includes that device against the host.
    let [from, to] = match [failed[0].from, failed[0].to] {
        [Location::Host, device] | [device, Location::Host] => [device; 2],
        devices => devices,
    };
    let report = format!(
        "Update the driver and try again. If it still fails, send the output of \
         `clferry check --from {from} --to {to} --json` with a bug report."
    );
    [workaround.into(), report]
}

#[cfg(test)]
mod tests {
    use super::super::verify::Outcome;
    use super::*;

    #[test]
    fn the_advice_is_the_narrowest_workaround_that_avoids_every_failure() {
        use Route::{AmdPeer, Mapped, Staged};
        let table: [(&[_], _); 5] = [
            (&[(Method::SubBuffer, Some(AmdPeer))], "CLFERRY_PEER=0"),
            (&[(Method::Copy, Some(AmdPeer)), (Method::Copy, Some(Mapped))], "ROUTE=staged"),
            (&[(Method::Rect, Some(Staged)), (Method::Batch, None)], "Plain copies passed"),
            (&[(Method::Rect, None), (Method::Copy, Some(Staged))], "do not use"),
            (&[(Method::Pinned, None)], "--from 1 --to 1"),
        ];
        for (failures, words) in table {
            let row = |&(method, route): &(Method, Option<Route>)| {
                let ends =
                    [route.map_or(Location::Host, |_| Location::Device(0)), Location::Device(1)];
                Row::new(method, ends, route, Outcome::failed(anyhow::anyhow!("wrong byte")))
            };
            let text = summary(&Vec::from_iter(failures.iter().map(row))).join("\n");
            assert!(text.contains(words) && !text.contains("every byte was right"), "{text}");
        }
    }
}
