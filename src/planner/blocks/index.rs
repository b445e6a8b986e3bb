//! Finds the boxes that meet a box, in logarithmic time.

use std::array;
use std::ops::Range;

/// Cells along each axis, in numbers wide enough that no sum of an origin and a size overflows.
pub type Bounds = [Range<i128>; 3];

pub fn intersection(a: &Bounds, b: &Bounds) -> Option<Bounds> {
    let common: Bounds =
        array::from_fn(|axis| a[axis].start.max(b[axis].start)..a[axis].end.min(b[axis].end));
    common.iter().all(|cells| !cells.is_empty()).then_some(common)
}

/// A tree of bounding boxes. The middle entry of each subtree's part of the list is its root.
pub struct BoxIndex<T>(Vec<Node<T>>);

struct Node<T> {
    bounds: Bounds,
    value: T,
    /// The bounds of this box and of all below it.
    subtree: Bounds,
}

impl<T> BoxIndex<T> {
    pub fn new(boxes: impl Iterator<Item = (Bounds, T)>) -> Self {
        let node = |(bounds, value): (Bounds, T)| Node { subtree: bounds.clone(), bounds, value };
        let mut nodes: Vec<_> = boxes.map(node).collect();
        build(&mut nodes);
        Self(nodes)
    }

    /// Each box that meets `query`, with the cells that they share.
    pub fn meeting<'a>(&'a self, query: &'a Bounds) -> impl Iterator<Item = (Bounds, &'a T)> {
        let mut subtrees = smallvec::SmallVec::<[_; 32]>::from_slice(&[&self.0[..]]);
        std::iter::from_fn(move || {
            while let Some(nodes) = subtrees.pop() {
                let middle = nodes.len() / 2;
                let meets = |root: &&Node<T>| intersection(&root.subtree, query).is_some();
                let Some(root) = nodes.get(middle).filter(meets) else { continue };
                subtrees.extend([&nodes[middle + 1..], &nodes[..middle]]);
                if let Some(common) = intersection(&root.bounds, query) {
                    return Some((common, &root.value));
                }
            }
            None
        })
    }
}

/// Splits the boxes in half along the axis on which most of them would fit side by side.
fn build<T>(nodes: &mut [Node<T>]) {
    let Some(first) = nodes.first() else { return };
    let (mut all, mut widths) = (first.bounds.clone(), [0; 3]);
    for node in nodes.iter() {
        for (axis, cells) in node.bounds.iter().enumerate() {
            all[axis] = all[axis].start.min(cells.start)..all[axis].end.max(cells.end);
            widths[axis] += cells.end - cells.start;
        }
    }
    let fitting = |axis: usize| (all[axis].end - all[axis].start) as f64 / widths[axis] as f64;
    let axis = (0..3).max_by(|&a, &b| fitting(a).total_cmp(&fitting(b))).unwrap_or(0);
    // Boxes that start alike are ordered by the other axes, so that each half stays compact.
    let position = |node: &Node<T>| [0, 1, 2].map(|turn| node.bounds[(axis + turn) % 3].start);
    let (before, root, after) = nodes.select_nth_unstable_by_key(nodes.len() / 2, position);
    root.subtree = all;
    build(before);
    build(after);
}
