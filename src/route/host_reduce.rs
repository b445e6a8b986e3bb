//! A reduction on the host's threads, for ends that are all in host memory. It combines elements in the
//! same order and precision as `kernels/reduce.cl`.
#![allow(unsafe_code)]

use std::convert::identity;
use std::ops::Range;

use bytemuck::Pod;
use half::{bf16, f16};

use super::task::Task;
use super::threads::PART;
use crate::driver::span::Span;
use crate::planner::arithmetic::{DataType, ReduceLaunch, Reduction};

/// A number as it is combined. Halves are combined as `f32`.
trait Value: Copy + PartialOrd {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn divided(self, parts: usize) -> Self;

    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! values {
    ($sum:path, $product:path, $($number:ty),*) => {$(
        impl Value for $number {
            fn sum(self, other: Self) -> Self {
                $sum(self, other)
            }

            fn product(self, other: Self) -> Self {
                $product(self, other)
            }

            fn divided(self, parts: usize) -> Self {
                self / parts as Self
            }
        }
    )*};
}

values!(Self::wrapping_add, Self::wrapping_mul, i32, u32, i64, u64);
values!(std::ops::Add::add, std::ops::Mul::mul, f32, f64);

/// Combines the parts that lie in `scratch`, which is aligned for them, into the first.
pub async fn reduce(task: &Task, data_type: DataType, scratch: Span<'_>, launch: ReduceLaunch) {
    let share = PART / data_type.size();
    let reduce_share = |index: usize| {
        let elements = index * share..launch.count.min((index + 1) * share);
        let parts = Parts { scratch, launch, elements };
        match data_type {
            DataType::I32 => parts.fold::<i32, _>(identity, identity),
            DataType::U32 => parts.fold::<u32, _>(identity, identity),
            DataType::I64 => parts.fold::<i64, _>(identity, identity),
            DataType::U64 => parts.fold::<u64, _>(identity, identity),
            DataType::F32 => parts.fold::<f32, _>(identity, identity),
            DataType::F64 => parts.fold::<f64, _>(identity, identity),
            DataType::F16 => parts.fold(f16::to_f32, f16::from_f32),
            DataType::Bf16 => parts.fold(bf16::to_f32, bf16::from_f32),
        }
    };
    task.run_on_host(launch.count.div_ceil(share), &reduce_share).await;
}

/// One thread's elements of each part.
struct Parts<'a> {
    scratch: Span<'a>,
    launch: ReduceLaunch,
    elements: Range<usize>,
}

impl Parts<'_> {
    fn fold<Stored: Pod, V: Value>(&self, load: impl Fn(Stored) -> V, store: impl Fn(V) -> Stored) {
        let ReduceLaunch { reduction, parts, stride, .. } = self.launch;
        let part = |number: usize| -> &mut [Stored] {
            let first = number * stride + self.elements.start;
            let size = size_of::<Stored>();
            let bytes = self.scratch.part(first * size, self.elements.len() * size);
            // SAFETY: the sources have been copied there, no other thread has these elements, and each
            // slice has been dropped before the same part is taken again.
            bytemuck::cast_slice_mut(unsafe {
                std::slice::from_raw_parts_mut(bytes.start(), bytes.len())
            })
        };
        let mut results: Vec<V> = part(0).iter().map(|&stored| load(stored)).collect();
        for number in 1..parts {
            for (result, &stored) in results.iter_mut().zip(&*part(number)) {
                *result = combine(reduction, *result, load(stored));
            }
        }
        for (stored, result) in part(0).iter_mut().zip(results) {
            *stored =
                store(if reduction == Reduction::Mean { result.divided(parts) } else { result });
        }
    }
}

fn combine<V: Value>(reduction: Reduction, result: V, next: V) -> V {
    match reduction {
        Reduction::Sum | Reduction::Mean => result.sum(next),
        Reduction::Product => result.product(next),
        Reduction::Min if next < result || result.is_nan() => next,
        Reduction::Max if next > result || result.is_nan() => next,
        Reduction::Min | Reduction::Max => result,
    }
}
