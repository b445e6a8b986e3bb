//! Sizes and times, as people type and read them.

use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Reads `64k`, `4 MiB` or `1.5G`. `K`, `M`, `G` and `T` are binary; `kB`, `MB` and so on decimal.
pub fn parse(text: &str) -> Result<usize, String> {
    let wrong = |why| format!("'{text}' {why}; write a size as 4096, 64k, 4 MiB, 1.5G or 100MB");
    let lower = text.trim().to_lowercase().replace('_', "");
    let (number, unit) =
        lower.split_at(lower.find(|c: char| c.is_alphabetic()).unwrap_or(lower.len()));
    let scale = match unit.split_at_checked(1) {
        None if unit.is_empty() => Some(1),
        Some(("b", "" | "yte" | "ytes")) => Some(1),
        Some((prefix, rest)) => "kmgt".find(prefix).and_then(|power| match rest {
            "" | "i" | "ib" => Some(1024u128.pow(power as u32 + 1)),
            "b" => Some(1000u128.pow(power as u32 + 1)),
            _ => None,
        }),
        None => None,
    };
    let scale = scale.ok_or_else(|| wrong("has no known unit"))?;
    let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
    let digits = format!("{whole}{fraction}");
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(wrong("has no number"));
    }
    if scale == 1 && fraction.bytes().any(|digit| digit != b'0') {
        return Err(wrong("is no whole number of bytes"));
    }
    let scaled = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(scale));
    let bytes = scaled.zip(10u128.checked_pow(fraction.len() as u32)).map(|(n, by)| n / by);
    match bytes.and_then(|bytes| isize::try_from(bytes).ok()) {
        None => Err(wrong("is too large")),
        Some(0) => Err(wrong("is less than a byte")),
        Some(bytes) => Ok(bytes.unsigned_abs()),
    }
}

/// The value of one `--sizes` flag.
#[derive(Debug, Clone)]
pub struct SizeList {
    pub sizes: Vec<usize>,
    /// A note for the user, if a comma looks like a part of a number.
    pub warning: Option<String>,
}

/// Reads sizes with commas between them. A comma always separates two sizes, even in `1,5M`.
pub fn parse_list(text: &str) -> Result<SizeList, String> {
    let hint = without_commas_in_numbers(text).map(|meant| {
        format!(
            "A comma separates sizes; it is not a decimal point or a thousands separator. \
             If you meant {meant}, write that. For a list, give each size a unit, as in 64B,4K."
        )
    });
    let sizes =
        text.split(',').map(parse).collect::<Result<Vec<_>, _>>().map_err(|error| {
            hint.as_ref().map_or(error.clone(), |hint| format!("{error}. {hint}"))
        })?;
    let warning = hint.map(|hint| {
        let shown: Vec<_> = sizes.iter().map(|&size| show(size)).collect();
        format!("'{text}' is read as {} sizes: {}. {hint}", sizes.len(), shown.join(" and "))
    });
    Ok(SizeList { sizes, warning })
}

/// What the user may have meant, if a comma could be a thousands separator or a decimal comma.
fn without_commas_in_numbers(text: &str) -> Option<String> {
    let leading_digits = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count();
    let parts: Vec<_> = text.split(',').collect();
    let mut meant = parts[0].to_owned();
    for pair in parts.windows(2) {
        let (before, after) = (pair[0].trim_start(), pair[1]);
        let follows_number =
            (1..=3).contains(&before.len()) && leading_digits(before) == before.len();
        let has_unit = after.contains(char::is_alphabetic);
        meant += match leading_digits(after) {
            3 if follows_number => "",
            1.. if follows_number && has_unit => ".",
            _ => ",",
        };
        meant += after;
    }
    (meant != text).then_some(meant)
}

/// Reads `90`, `30s`, `10m` or `1.5 h`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let lower = text.trim().to_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let scale = match unit {
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => f64::NAN,
    };
    let time = number
        .trim()
        .parse()
        .ok()
        .and_then(|number: f64| Duration::try_from_secs_f64(number * scale).ok());
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| format!("'{text}' is no time; write 30s, 10m or 2h"))
}

pub fn show(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let (unit, scale) = (["B", "KiB", "MiB", "GiB", "TiB"][power as usize], 1usize << (10 * power));
    if bytes.is_multiple_of(scale) {
        format!("{} {unit}", bytes / scale)
    } else {
        format!("{:.1} {unit}", bytes as f64 / scale as f64)
    }
}

pub fn show_time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        let table = [
            ("64", 64),
            ("64 B", 64),
            ("64k", 65_536),
            (" 4 MiB ", 4 << 20),
            ("1.5G", 3 << 29),
            (".5m", 1 << 19),
            ("2kB", 2000),
            ("100MB", 100_000_000),
            ("1.1 GB", 1_100_000_000),
            ("1_000", 1000),
        ];
        for (text, bytes) in table {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn a_comma_that_could_belong_to_a_number_is_noticed() {
        let table = [
            ("1,5M", Some("1.5M")),
            ("1,024", Some("1024")),
            ("1,048,576", Some("1048576")),
            ("4K,2,25 GiB", Some("4K,2.25 GiB")),
            ("4K,16M", None),
            ("64B,4K", None),
            ("100, 1.5 MiB", None),
            ("64,4096,8192", None),
        ];
        for (text, meant) in table {
            assert_eq!(without_commas_in_numbers(text).as_deref(), meant, "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in
            ["", "k", "0", "-4k", "1.5", "1.2.3k", "4 X", "4é", "1e3", "nan", "99999999999T"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
