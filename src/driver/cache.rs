//! Short-lived driver objects, kept for reuse because making one can cost more than a copy.

use std::ops::Deref;
use std::sync::Mutex;

use crate::base::error::Result;
use crate::base::sync::lock;

pub struct Cache<T> {
    /// The idle objects and their sizes, from the least to the most recently used.
    idle: Mutex<Vec<(usize, T)>>,
    max: usize,
}

/// An object that returns to its cache on drop. Its commands must have ended by then.
pub struct Cached<'a, T> {
    item: Option<(usize, T)>,
    cache: &'a Cache<T>,
}

impl<T> Cache<T> {
    /// Keeps idle objects up to this total size.
    pub fn keeping(max: usize) -> Self {
        Self { idle: Mutex::default(), max }
    }

    /// An object of at least `size`. Sizes are rounded up to powers of two, so that few differ.
    pub fn take(
        &self,
        size: usize,
        make: impl FnOnce(usize) -> Result<T>,
    ) -> Result<Cached<'_, T>> {
        let size = size.next_power_of_two();
        let mut idle = lock(&self.idle);
        let entry = idle.iter().rposition(|entry| entry.0 == size).map(|at| idle.remove(at).1);
        drop(idle);
        Ok(Cached { item: Some((size, entry.map_or_else(|| make(size), Ok)?)), cache: self })
    }

    /// Adds an idle object, whose size is a power of two.
    pub fn put(&self, size: usize, item: T) {
        let mut idle = lock(&self.idle);
        idle.push((size, item));
        while idle.iter().map(|entry| entry.0).sum::<usize>() > self.max {
            idle.remove(0);
        }
    }
}

impl<T> Cached<'_, T> {
    /// Destroys an object that a failure has left in an unknown state.
    pub fn discard(mut self) {
        self.item = None;
    }

    /// Ends the loan without returning the object.
    pub fn keep(mut self) -> T {
        self.item.take().expect("it is taken only when the loan ends").1
    }
}

impl<T> Deref for Cached<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item.as_ref().expect("it is taken only when the loan ends").1
    }
}

impl<T> Drop for Cached<'_, T> {
    fn drop(&mut self) {
        if let Some((size, item)) = self.item.take() {
            self.cache.put(size, item);
        }
    }
}
