//! Looks at the messages that no receive has met.

use super::Endpoint;
use super::closing::no_sender_is_left;
use super::lane::{Envelope, Pattern};
use crate::base::error::Result;
use crate::wire::Tag;

/// The endpoint is polled for as long as this lives, even if it has no lane.
pub struct Probing<'a> {
    endpoint: &'a Endpoint,
    pattern: Pattern,
}

impl Endpoint {
    pub fn begin_probing(&self, pattern: Pattern) -> Probing<'_> {
        self.with_state(|state| {
            state.is_probing = true;
            pattern.rank.into_iter().for_each(|rank| state.watch(rank));
        });
        Probing { endpoint: self, pattern }
    }
}

impl Probing<'_> {
    /// The oldest message that a receive with the pattern would meet.
    pub fn find(&self) -> Option<Envelope> {
        let Pattern { rank, tag } = self.pattern;
        self.endpoint.with_state(|state| {
            state.lanes.get(state.matcher.peek_message((rank.map(Tag::from), tag))?)?.envelope
        })
    }

    /// Fails if no such message can come while this rank only waits.
    pub fn check_can_come(&self) -> Result<()> {
        let Pattern { rank, tag } = self.pattern;
        self.endpoint.with_state(|state| match state.why_nothing_comes(rank, tag) {
            Some(error) => Err(error),
            None if state.has_no_sender_left(rank) => Err(no_sender_is_left()),
            None => Ok(()),
        })
    }
}

impl Drop for Probing<'_> {
    fn drop(&mut self) {
        self.endpoint.with_state(|state| state.is_probing = false);
    }
}
