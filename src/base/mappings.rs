//! Lists the process's private, writable memory, as Linux reports it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

/// One line of `/proc/self/maps`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Mapping {
    /// Its addresses.
    pub bytes: Range<usize>,
    /// No file lies behind the mapping.
    pub is_anonymous: bool,
}

/// The mappings come in the order of their addresses, and are read as they are asked for. On other systems
/// there are none.
pub fn private_and_writable() -> impl Iterator<Item = Mapping> {
    let maps = File::open("/proc/self/maps").into_iter();
    let lines = maps.flat_map(|maps| BufReader::new(maps).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| parse(&String::from_utf8_lossy(&line)))
}

fn parse(line: &str) -> Option<Mapping> {
    let (addresses, rest) = line.split_once(" rw-p ")?;
    let (start, end) = addresses.split_once('-')?;
    let bytes = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    let mut device_and_inode = rest.split(' ').skip(1).take(2);
    Some(Mapping {
        bytes,
        is_anonymous: device_and_inode.all(|field| matches!(field, "00:00" | "0")),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_mapping_with_no_device_and_no_inode_is_anonymous() {
        let is_anonymous = |line| parse(line).map(|mapping| mapping.is_anonymous);
        assert_eq!(is_anonymous("1000-3000 rw-p 00000000 00:00 0      [heap]"), Some(true));
        assert_eq!(is_anonymous("1000-3000 rw-p 00000000 fe:01 77     /data"), Some(false));
        assert_eq!(is_anonymous("1000-3000 rw-p 00000000 00:01 0      /SYSV0"), Some(false));
        assert_eq!(is_anonymous("1000-3000 rw-s 00000000 00:01 5      /a rw-p b"), None);
    }
}
