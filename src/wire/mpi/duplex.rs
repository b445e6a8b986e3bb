//! Keeps both directions of an exchange's step on the network at once.
//!
//! MPI asks the receiver before it sends a long message. Over TCP that answer waits behind whatever the
//! receiver is sending itself, so two directions that start apart take turns, at half the link's speed.
//! Here a rank posts the send of its next chunk only together with the receive of its neighbour's next.
//! Both answers are then on their way before either chunk is.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::mailbox::{Mailbox, Posted};
use crate::base::direction::Direction;
use crate::base::sync::lock;

pub struct Duplex {
    mailbox: Arc<Mailbox>,
    /// The sends and the receives that wait for a partner. It is `None` once a direction has ended.
    held: Mutex<Option<[VecDeque<Posted>; 2]>>,
}

impl Duplex {
    pub fn new(mailbox: &Arc<Mailbox>) -> Self {
        Self { mailbox: mailbox.clone(), held: Mutex::new(Some(Default::default())) }
    }

    /// A send reads its slot, and a receive writes it.
    pub fn post(&self, direction: Direction, call: Posted) {
        let Some(held) = &mut *lock(&self.held) else { return self.mailbox.post_all([call]) };
        held[direction.index()].push_back(call);
        if held.iter().all(|calls| !calls.is_empty()) {
            self.mailbox.post_all(held.iter_mut().filter_map(VecDeque::pop_front));
        }
    }

    /// Lets the remaining direction go on by itself.
    pub fn end_pairing(&self) {
        let held = lock(&self.held).take();
        self.mailbox.post_all(held.into_iter().flatten().flatten());
    }
}
