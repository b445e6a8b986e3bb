//! What Linux says of the machine, in `sys` and `proc` under a root. What cannot be read is `None`.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

pub struct System(pub PathBuf);

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Link {
    pub generation: Option<u32>,
    pub width: Option<u32>,
}

/// A card's place on the bus.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
pub struct Slot {
    /// The slowest link on the way to the host, since some cards have a switch of their own inside.
    #[serde(serialize_with = "null_if_unknown")]
    pub link_now: Link,
    /// What the card can do.
    #[serde(serialize_with = "null_if_unknown")]
    pub link_most: Link,
    pub numa_node: Option<u32>,
    /// Whether an IOMMU translates its addresses.
    pub iommu: Option<bool>,
}

/// A GPU on the bus.
#[derive(Debug, PartialEq)]
pub struct Card {
    pub address: String,
    pub vendor_id: u32,
}

pub const NVIDIA: u32 = 0x10de;
pub const AMD: u32 = 0x1002;
pub const INTEL: u32 = 0x8086;

impl Link {
    /// In proportion to its bandwidth.
    pub fn lanes_worth(self) -> Option<u64> {
        Some(u64::from(self.width?) << self.generation?)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.generation, self.width) {
            (None, None) => f.write_str("unknown"),
            (generation, width) => {
                write!(
                    f,
                    "PCIe {} x{}",
                    crate::output::or_unknown(generation),
                    crate::output::or_unknown(width)
                )
            }
        }
    }
}

fn null_if_unknown<S: Serializer>(link: &Link, serializer: S) -> Result<S::Ok, S::Error> {
    (*link != Link::default()).then_some(link).serialize(serializer)
}

fn read(folder: &Path, name: &str) -> Option<String> {
    Some(std::fs::read_to_string(folder.join(name)).ok()?.trim().to_owned())
}

fn hex(folder: &Path, name: &str) -> Option<u32> {
    u32::from_str_radix(read(folder, name)?.trim_start_matches("0x"), 16).ok()
}

/// `which` is `current` or `max`.
fn link(folder: &Path, which: &str) -> Link {
    const GT_PER_S: [f64; 7] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0, 128.0];
    let speed = read(folder, &format!("{which}_link_speed"));
    let speed = speed.and_then(|speed| speed.split(' ').next()?.parse::<f64>().ok());
    let width = read(folder, &format!("{which}_link_width")).and_then(|width| width.parse().ok());
    Link {
        generation: (1..).zip(GT_PER_S).find(|known| Some(known.1) == speed).map(|known| known.0),
        // A device with no link of its own says 0, 63 or 255.
        width: width.filter(|width| (1..=32).contains(width)),
    }
}

impl System {
    fn bus(&self) -> PathBuf {
        self.0.join("sys/bus/pci/devices")
    }

    pub fn slot(&self, address: &str) -> Slot {
        let Ok(folder) = self.bus().join(address).canonicalize() else { return Slot::default() };
        let links = folder
            .ancestors()
            .map(|above| link(above, "current"))
            .filter(|link| link.lanes_worth().is_some());
        let own = link(&folder, "current");
        let group = folder.join("iommu_group");
        Slot {
            link_now: own
                .lanes_worth()
                .and(links.min_by_key(|link| link.lanes_worth()))
                .unwrap_or(own),
            link_most: link(&folder, "max"),
            numa_node: read(&folder, "numa_node").and_then(|node| node.parse().ok()),
            iommu: if group.exists() {
                read(&group, "type").map(|kind| kind != "identity")
            } else {
                Some(false)
            },
        }
    }

    pub fn cards(&self) -> Vec<Card> {
        const DISPLAY: u32 = 0x03;
        const ACCELERATOR: u32 = 0x12;
        let card = |entry: std::fs::DirEntry| {
            let (class, vendor_id) =
                (hex(&entry.path(), "class")? >> 16, hex(&entry.path(), "vendor")?);
            let is_gpu = class == DISPLAY && [NVIDIA, AMD, INTEL].contains(&vendor_id)
                || (class, vendor_id) == (ACCELERATOR, AMD);
            is_gpu.then(|| Card { address: entry.file_name().to_string_lossy().into(), vendor_id })
        };
        let mut cards: Vec<_> = std::fs::read_dir(self.bus())
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(card)
            .collect();
        cards.sort_by(|a, b| a.address.cmp(&b.address));
        cards
    }

    /// In bytes; `u64::MAX` if there is no limit.
    pub fn locked_memory_limit(&self) -> Option<u64> {
        let limits = read(&self.0, "proc/self/limits")?;
        match limits
            .lines()
            .find_map(|line| line.strip_prefix("Max locked memory"))?
            .split_whitespace()
            .next()?
        {
            "unlimited" => Some(u64::MAX),
            bytes => bytes.parse().ok(),
        }
    }
}
