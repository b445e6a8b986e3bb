//! A range of host memory that a driver or a copying thread may use.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;

/// Host bytes that stay valid for `'a`.
///
/// It is neither a shared nor an exclusive reference: the engine's order keeps a writer apart
/// from every other user of the same bytes.
#[derive(Debug, Clone, Copy)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

// SAFETY: the bytes are plain data, and whoever made the span answers for keeping writers apart.
unsafe impl Send for Span<'_> {}
// SAFETY: as above.
unsafe impl Sync for Span<'_> {}

impl Span<'_> {
    /// # Safety
    /// - The bytes stay allocated for as long as the span is used.
    /// - While one user writes some of them, no other touches those.
    /// - The span is written through only if `start` allows writing.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, life: PhantomData }
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "part outside its span");
        // A span may cover several of the caller's objects, so a part takes its own object's provenance.
        let start = ptr::with_exposed_provenance_mut(self.start.expose_provenance() + offset);
        Self { start, len, life: PhantomData }
    }

    pub fn copy_from(self, source: Span<'_>) {
        assert_eq!(self.len, source.len);
        // SAFETY: both spans are valid for `len` bytes, and this one has a single writer.
        unsafe { std::ptr::copy(source.start, self.start, self.len) };
    }

    /// Copies `count` rows of `width` bytes, which start `pitch` apart here, and the source's pitch apart there.
    pub fn copy_rows_from(
        self,
        pitch: usize,
        source: (Span<'_>, usize),
        width: usize,
        count: usize,
    ) {
        let (source, source_pitch) = source;
        macro_rules! copy {
            ($width:expr) => {
                for row in 0..count {
                    self.part(row * pitch, $width)
                        .copy_from(source.part(row * source_pitch, $width));
                }
            };
        }
        // A constant width turns each row's call into a single load and store.
        match width {
            1 => copy!(1),
            2 => copy!(2),
            4 => copy!(4),
            8 => copy!(8),
            16 => copy!(16),
            _ => copy!(width),
        }
    }

    /// Copies without drawing the destination into the cache, which saves reading it first.
    #[cfg(target_arch = "x86_64")]
    pub fn stream_from(self, source: Span<'_>) {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        const LINE: usize = 64;

        assert_eq!(self.len, source.len);
        let head = self.start.align_offset(LINE).min(self.len);
        let tail = head + (self.len - head) / LINE * LINE;
        self.part(0, head).copy_from(source.part(0, head));
        // SAFETY: every access lies in `head..tail` of both spans, the stores are aligned, SSE2
        // is part of x86-64, and the fence comes before any other use of the stored bytes.
        unsafe {
            for line in (head..tail).step_by(LINE) {
                let from = source.start.add(line).cast::<__m128i>();
                let to = self.start.add(line).cast::<__m128i>();
                for part in 0..LINE / size_of::<__m128i>() {
                    _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part)));
                }
            }
            _mm_sfence();
        }
        self.part(tail, self.len - tail).copy_from(source.part(tail, self.len - tail));
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub fn stream_from(self, source: Span<'_>) {
        self.copy_from(source);
    }

    /// The bytes must be initialised.
    pub fn to_vec(self) -> Vec<u8> {
        self.to_vec_with_room(0)
    }

    /// As `to_vec`, with capacity for `room` more bytes.
    pub fn to_vec_with_room(self, room: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len + room);
        // SAFETY: the span is valid for `len` bytes, and nobody writes them while they are read.
        bytes.extend_from_slice(unsafe { std::slice::from_raw_parts(self.start, self.len) });
        bytes
    }

    pub fn copy_from_slice(self, bytes: &[u8]) {
        // SAFETY: the slice is only read, during this call.
        self.copy_from(unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) });
    }

    pub fn zero(self) {
        // SAFETY: the span is valid for `len` bytes and has a single writer.
        unsafe { self.start.write_bytes(0, self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_exactly_its_bytes_at_every_alignment() {
        let mut source: Vec<u8> = (0..400).map(|i| (i % 251 + 1) as u8).collect();
        for (offset, len) in (0..70).flat_map(|at| [0, 1, 63, 64, 65, 300].map(|len| (at, len))) {
            let mut target = vec![0u8; 400];
            // SAFETY: both vectors outlive the spans, and nothing else uses them meanwhile.
            let (to, from) = unsafe {
                (Span::new(target.as_mut_ptr(), 400), Span::new(source.as_mut_ptr(), 400))
            };
            to.part(offset, len).stream_from(from.part(3, len));
            let mut expected = vec![0u8; 400];
            expected[offset..offset + len].copy_from_slice(&source[3..3 + len]);
            assert_eq!(target, expected);
        }
    }
}
