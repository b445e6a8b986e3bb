//! Whole streams in plain Rust, one bit at a time, for the tests of the kernels.

use super::*;

fn checksum(block: &[u8], index: usize, plain_len: usize, element: Element) -> u32 {
    let seed =
        (index as u32).wrapping_mul(0x85eb_ca6b).wrapping_add(plain_len as u32 + element.bits());
    (0u32..).zip(words(block)).fold(seed, |sum, (at, word)| {
        sum.wrapping_add((word ^ word >> 15).wrapping_mul(2 * at + 1).wrapping_mul(0x9e37_79b1))
    })
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}

fn encode_row(row: &[u8], element: Element) -> Vec<u8> {
    let values = element.values(row);
    let (len, code) = element.shortest(&values);
    if len % ROW_LEN == 0 {
        return row[..len].to_vec();
    }
    let (mut bytes, mut at) = (vec![0; len], 0);
    element.fields(&values, code, |value, bits| {
        for bit in 0..bits {
            bytes[at / 8] |= (value >> bit & 1) as u8 * (1 << (at % 8));
            at += 1;
        }
    });
    bytes
}

/// `damage` may change each block before its checksum is taken.
pub fn encode(plain: &[u8], element: Element, mut damage: impl FnMut(&mut [u8])) -> Vec<u8> {
    let (mut table, mut payload) = (Vec::new(), Vec::new());
    for (index, block) in plain.chunks(BLOCK_LEN).enumerate() {
        let mut padded = block.to_vec();
        padded.resize(BLOCK_LEN, 0);
        let rows: Vec<_> = padded.chunks(ROW_LEN).map(|row| encode_row(row, element)).collect();
        let mut bytes: Vec<_> =
            rows.iter().map(|row| row.len() as u8).chain(rows.concat()).collect();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        damage(&mut bytes);
        let start = stream_len(plain.len(), payload.len() as u32 / 4) / 4;
        table.extend([start as u32, checksum(&bytes, index, plain.len(), element)]);
        payload.extend(bytes);
    }
    let header = [payload.len() as u32 / 4, 0];
    header.into_iter().chain(table).flat_map(u32::to_le_bytes).chain(payload).collect()
}

fn decode_row(bytes: &[u8], element: Element) -> Option<Vec<u8>> {
    match bytes.len() {
        0 => return Some(vec![0; ROW_LEN]),
        ROW_LEN => return Some(bytes.to_vec()),
        1..ROW_LEN => {}
        _ => return None,
    }
    let mut at = 0usize;
    let mut get = |bits: u32| {
        (0..bits).try_fold(0, |value, bit| {
            at += 1;
            Some(value | u64::from(bytes.get((at - 1) / 8)? >> ((at - 1) % 8) & 1) << bit)
        })
    };
    let code = get(CODE_BITS).filter(|code| element.codes().contains(code))?;
    let top = if code == EXPONENT { get(element.exponent_bits())? } else { 0 };
    let (mut values, mut width) = (Vec::<u64>::new(), 0);
    for index in 0..ROW_LEN / element.bytes {
        if code <= MAX_STRIDE && index % GROUP == 0 {
            width = (get(element.width_bits())? as u32).min(element.bits());
        }
        let value = match (code, index.checked_sub(code as usize)) {
            (..=MAX_STRIDE, None) => get(element.bits())?,
            (..=MAX_STRIDE, Some(earlier)) => {
                let sign = width.checked_sub(1).map_or(0, |bit| 1 << bit);
                values[earlier].wrapping_add((get(width)? ^ sign).wrapping_sub(sign))
            }
            (SPARSE, _) => get(1).and_then(|follows| get(follows as u32 * element.bits()))?,
            _ => {
                let rotated = match get(CODE_BITS)? {
                    ESCAPE => get(element.bits())?,
                    distance => {
                        get(element.rest_bits())?
                            | top.wrapping_sub(distance) << element.rest_bits()
                    }
                } & element.mask();
                rotated >> 1 | rotated << (element.bits() - 1)
            }
        };
        values.push(value);
    }
    let plain = values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(element.bytes));
    (at.div_ceil(8) == bytes.len()).then(|| plain.collect())
}

/// `None` if the stream is damaged.
pub fn decode(stream: &[u8], plain_len: usize, element: Element) -> Option<Vec<u8>> {
    let table_end = stream_len(plain_len, 0);
    let header: Vec<_> = words(stream.get(..table_end)?).collect();
    if stream_len(plain_len, header[0]) != stream.len() || header[1] != 0 {
        return None;
    }
    let mut plain = Vec::new();
    for (index, entry) in header[2..].chunks(2).enumerate() {
        let block =
            stream.get(4 * entry[0] as usize..).filter(|_| 4 * entry[0] as usize >= table_end)?;
        let mut end = ROWS_PER_BLOCK;
        for &len in block.get(..ROWS_PER_BLOCK)? {
            plain.extend(decode_row(block.get(end..end + usize::from(len))?, element)?);
            end += usize::from(len);
        }
        if checksum(&block[..end.next_multiple_of(4)], index, plain_len, element) != entry[1] {
            return None;
        }
    }
    plain.truncate(plain_len);
    Some(plain)
}
