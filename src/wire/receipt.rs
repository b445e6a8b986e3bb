//! Tells when something that was posted has ended.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

/// The default receipt is done from the start.
#[derive(Default)]
pub struct Receipt(Weak<()>);

/// Its receipt is done once it has been dropped.
pub struct Outstanding(#[expect(dead_code, reason = "it is only dropped")] Arc<()>);

impl Receipt {
    pub fn new() -> (Self, Outstanding) {
        let outstanding = Arc::new(());
        (Self(Arc::downgrade(&outstanding)), Outstanding(outstanding))
    }

    pub fn is_done(&self) -> bool {
        let is_done = self.0.strong_count() == 0;
        // The caller may now read what the other thread wrote before its drop.
        fence(Ordering::Acquire);
        is_done
    }
}
