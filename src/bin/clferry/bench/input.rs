//! The data that the case `compress` copies: a user's file, or data that is made up.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use npyz::{DType, Endianness, NpyHeader, TypeChar};

use crate::pattern::mix;

#[derive(Clone, Copy, ValueEnum)]
pub enum ElementType {
    U8,
    I8,
    U16,
    I16,
    F16,
    Bf16,
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

impl ElementType {
    fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::Bf16 => 2,
            Self::U32 | Self::I32 | Self::F32 => 4,
            Self::U64 | Self::I64 | Self::F64 => 8,
        }
    }
}

pub struct Data {
    /// For the field `shape`.
    pub kind: &'static str,
    pub element_size: usize,
    /// At least one element, and no part of one.
    bytes: Vec<u8>,
}

impl Data {
    /// Reads at most `most` bytes of a raw array or of a `.npy` file.
    pub fn read(path: &Path, named: Option<ElementType>, most: usize) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        ensure!(!path.is_dir(), "it is a folder");
        ensure!(
            !file.fill_buf()?.starts_with(b"PK\x03\x04"),
            "it is a zip archive, as .npz files are. Unzip it, and name one array's file"
        );
        let mut stored = u64::MAX;
        let suffix = path.extension().unwrap_or_default().to_string_lossy();
        let element_size = match (suffix.eq_ignore_ascii_case("npy"), named) {
            (true, _) => {
                let header =
                    NpyHeader::from_reader(&mut file).context("it has no valid .npy header")?;
                let size = named.map_or_else(|| size_in(&header), |named| Ok(named.size()))?;
                stored = checked_length(&header, &mut file)?;
                size
            }
            (false, Some(named)) => named.size(),
            (false, None) => ElementType::from_str(&suffix, true)
                .ok()
                .context("its suffix names no element type, as .f32 would. Give one with --type")?
                .size(),
        };
        let mut bytes = Vec::new();
        file.take(stored.min(most.next_multiple_of(element_size) as u64))
            .read_to_end(&mut bytes)?;
        ensure!(!bytes.is_empty(), "it holds no data");
        ensure!(
            bytes.len().is_multiple_of(element_size),
            "its {} bytes are no whole number of elements of {element_size} bytes",
            bytes.len()
        );
        Ok(Self { kind: "file", element_size, bytes })
    }

    /// Three arrays of `f32`.
    pub fn made_up() -> Vec<Self> {
        let array = |kind, value: fn(u64) -> f32| {
            let bytes = (0..1_000_003).flat_map(|at| value(at).to_le_bytes()).collect();
            Self { kind, element_size: 4, bytes }
        };
        vec![
            array("sparse", |at| if mix(at).is_multiple_of(4) { mix(!at) as f32 } else { 0.0 }),
            array("smooth", |at| 280.0 + 20.0 * (at as f32 / 500.0).sin()),
            array("random", |at| f32::from_bits(mix(at) as u32)),
        ]
    }

    pub fn repeated_to(&self, len: usize) -> Vec<u8> {
        let mut all = self.bytes.repeat(len.div_ceil(self.bytes.len()));
        all.truncate(len);
        all
    }
}

/// The bytes of a `.npy` file's array, which must all follow the header that has just been read.
fn checked_length(header: &NpyHeader, file: &mut BufReader<File>) -> Result<u64> {
    let element = header.dtype().num_bytes().context("it holds Python objects")? as u64;
    let declared = header.shape().iter().fold(element, |len, &axis| len.saturating_mul(axis));
    let present = file.get_ref().metadata()?.len().saturating_sub(file.stream_position()?);
    ensure!(
        present >= declared,
        "it is cut short: its header promises {declared} bytes of data, and {present} follow"
    );
    Ok(declared)
}

/// The size of the numbers in a `.npy` file.
fn size_in(header: &NpyHeader) -> Result<usize> {
    let DType::Plain(own) = header.dtype() else {
        bail!("it holds records. Name the type of their numbers with --type")
    };
    let size = match own.type_char() {
        TypeChar::Bool | TypeChar::Int | TypeChar::Uint | TypeChar::Float => own.size_field(),
        TypeChar::Complex => own.size_field() / 2,
        _ => 0,
    };
    ensure!(matches!(size, 1 | 2 | 4 | 8), "its type {own} is no number of 1, 2, 4 or 8 bytes");
    ensure!(own.endianness() != Endianness::Big, "its numbers are big-endian, and no device's are");
    Ok(size as usize)
}
