//! What all the messages of one communicator share: the transport, the slots and the node's ranks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::fd_channel::{Address, FdChannel};
use super::operation::{Envelope, Operation};
use super::path::Path;
use super::protocol::ControlMessage;
use super::region::Region;
use super::staging::Staging;
use super::transport::Transport;
use crate::base::error::{Error, Result};
use crate::core::Core;

pub struct Resources {
    pub core: Arc<Core>,
    pub transport: Transport,
    pub fd_channel: FdChannel,
    /// The other ranks on this node.
    pub node_peers: FxHashMap<i32, Address>,
    pub node_rank: usize,
    /// The most direct path that this rank allows.
    pub best: Path,
    pub staging: Arc<Staging>,
    #[cfg(feature = "cuda")]
    pub device_slots: super::device_slots::DeviceSlots,
    /// Incremented whenever a message makes progress, so that a polling loop can tell when to
    /// sleep.
    pub steps: u64,
}

impl Resources {
    pub fn new(
        core: &Arc<Core>,
        transport: Transport,
        fd_channel: FdChannel,
        on_node: Vec<Address>,
        best: Path,
        staging: Arc<Staging>,
    ) -> Self {
        let others = on_node.into_iter().filter(|other| other.rank != transport.rank);
        let node_peers: FxHashMap<_, _> = others.map(|other| (other.rank, other)).collect();
        Self {
            core: core.clone(),
            node_rank: node_peers.keys().filter(|&&rank| rank < transport.rank).count(),
            node_peers,
            transport,
            fd_channel,
            best,
            staging,
            #[cfg(feature = "cuda")]
            device_slots: Default::default(),
            steps: 0,
        }
    }

    pub fn may_share_with(&self, peer: i32) -> bool {
        self.node_peers.contains_key(&peer) && self.best > Path::Network
    }

    /// The most direct path that this end allows for a long message.
    pub fn best_path(&self, peer: i32, #[allow(unused)] region: &Region) -> Path {
        if !self.node_peers.contains_key(&peer) {
            return Path::Network;
        }
        #[cfg(feature = "cuda")]
        if super::device_slots::can_carry(region) {
            return self.best;
        }
        self.best.min(Path::SharedRing)
    }

    /// Ends a receive, and reports the outcome to the sender.
    pub fn complete_receive(
        &mut self,
        envelope: Envelope,
        operation: Operation,
        outcome: Result<Path>,
    ) {
        let Envelope { peer, id, .. } = envelope;
        let (answer, reason) = match &outcome {
            Ok(_) => (ControlMessage::Done { id }, String::new()),
            &Err(Error::MessageLength { expected, .. }) => {
                (ControlMessage::Mismatch { id, expected }, String::new())
            }
            Err(error) => (ControlMessage::RecvFailed { id }, error.to_string()),
        };
        self.transport.send_control_with(peer, answer, reason.as_bytes());
        self.steps += 1;
        operation.end(envelope, outcome);
    }
}
