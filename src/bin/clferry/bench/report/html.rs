//! `--html`: one page that needs no other file.

use std::fmt::Write;
use std::fs::File;
use std::path::Path;
use std::{fs, io};

use anyhow::Result;

use super::matrix::LEGEND;
use super::{charts, table};
use crate::bench::model::results::{Results, Row};
use crate::bench::report::matrix::Matrix;
use crate::size;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>clferry bench</title>
<style>
body { font: 16px/1.45 sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em; color: #111; background: #fff }
svg { max-width: 100%; height: auto }
pre { font-size: 12px; overflow-x: auto }
.wrong { color: #b00; font-weight: bold }
</style>
<h1>clferry bench</h1>
"#;

/// Drivers choose their devices' names, so all text goes through here.
fn element(tag: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{tag}>{text}</{tag}>\n")
}

/// Fails if a page could not be written there. It leaves no new file, and an old one as it is.
pub fn try_path(path: &Path) -> io::Result<()> {
    match File::options().append(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => match fs::read_link(path) {
            // A link to a file that is not there yet.
            Ok(target) => try_path(&path.with_file_name(target)),
            Err(_) => File::create_new(path).map(drop).and_then(|()| fs::remove_file(path)),
        },
        opened => opened.map(drop),
    }
}

pub fn page(results: &Results) -> Result<String> {
    let (mut page, rows) = (String::from(HEAD), &results.results);
    let of = |case: &str| rows.iter().filter(|row| row.case == case).collect::<Vec<&Row>>();
    if !results.all_verified() {
        page +=
            "<p class=\"wrong\">A method gave wrong bytes. Run <code>clferry check</code>.</p>\n";
    }
    let devices: String =
        clferry::devices()?.iter().map(|info| element("li", &info.to_string())).collect();
    writeln!(page, "<ul>{devices}</ul>")?;
    page.extend(results.notes.iter().map(|note| element("p", note)));

    if let copies @ [first, ..] = &of("copy")[..] {
        let title = match first.same_gpu {
            true => format!("Two contexts on the same GPU: {}", first.from_name),
            false => format!("From device {} to device {}", first.from, first.to),
        };
        page += &element("h2", "Bandwidth against size");
        page += &charts::lines(&title, copies)?;
        page += &element(
            "p",
            "The ceiling is no copy: it runs a staged copy's two legs at once, with no dependency between them. It is a guide for staging, and no strict limit.",
        );
    }
    page += &element("h2", "All pairs");
    for matrix in Matrix::all(rows) {
        page += &charts::grid(&matrix)?;
    }
    page += &element("p", LEGEND);
    page += &element("h2", "One context or several");
    page.extend(results.verdict.iter().map(|verdict| element("p", verdict)));
    for rows in of("contexts").chunk_by(|a, b| a.bytes == b.bytes) {
        page += &element("h3", &format!("Time for {}", size::show(rows[0].bytes)));
        page += &charts::bars(rows)?;
    }
    page.extend(results.skipped.iter().map(|skipped| element("p", &skipped.to_string())));
    page += &element("h2", "All figures");
    Ok(page + &element("pre", &table::of_each_case(results).join("\n\n")) + "</html>\n")
}
