//! How two ranks agree on the way that a long cargo takes.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{Packet, ProbeSample, SharedSlots, Signature, Terms};
use crate::wire::mpi::NetworkWire;
use crate::wire::path::Path;
use crate::wire::shm::SharedWire;
use crate::wire::slots::SlotSet;
use crate::wire::{Wire, unexpected_packet};

/// Tells the receiver that the source is ready, and returns what the receiver can take.
pub async fn request_terms(
    task: &Task,
    lane: &Lane,
    signature: Option<Signature>,
) -> Result<Terms> {
    lane.send(Packet::Ready(signature.map(Box::new)))?;
    match task.await_rank(lane.receive()).await? {
        Packet::Accept(terms) if terms.max_chunk > 0 => {
            Ok(Terms { path: terms.path.min(lane.endpoint.best_path_to(lane.peer())), ..*terms })
        }
        _ => Err(unexpected_packet(lane.peer())),
    }
}

/// The wire through the sender's host slots. `is_mapped` keeps the receiver's answer for later messages.
pub async fn host_wire(
    task: &Task,
    lane: &Lane,
    terms: &Terms,
    slots: &Arc<SlotSet>,
    is_mapped: &OnceLock<bool>,
) -> Result<Box<dyn Wire>> {
    if terms.path > Path::Network && is_mapped.get().is_none() {
        let answer = share(task, lane, slots, None).await?;
        is_mapped.get_or_init(|| answer);
    }
    if terms.path > Path::Network && is_mapped.get() == Some(&true) {
        return Ok(Box::new(SharedWire(slots.clone())));
    }
    Ok(Box::new(NetworkWire(slots.clone())))
}

/// Offers slots to the receiver, and says whether it has mapped them.
pub async fn share(
    task: &Task,
    lane: &Lane,
    slots: &SlotSet,
    sample: Option<ProbeSample>,
) -> Result<bool> {
    let (peer, path) = (lane.peer(), slots.path.max(Path::SharedRing));
    let passed = match &*lock(&slots.descriptor) {
        Some(descriptor) => lane.endpoint.pass_descriptor(peer, descriptor),
        None => Err(std::io::Error::other("the system gave no shared memory")),
    };
    let Ok(descriptor) = passed
        .inspect_err(|error| log::warn!("messages to rank {peer} do not go by {path}: {error}"))
    else {
        return Ok(false);
    };
    let shared = SharedSlots {
        path,
        descriptor,
        id: slots.id,
        count: slots.count(),
        len: slots.len,
        sample,
    };
    lane.send(Packet::Share(Box::new(shared)))?;
    match task.await_rank(lane.receive()).await? {
        Packet::Mapped { is_usable } => Ok(is_usable),
        _ => Err(unexpected_packet(peer)),
    }
}

/// Waits for the sender's first packet, and takes it if it asks for terms.
pub async fn next_request(task: &Task, lane: &Lane) -> Result<Option<TermsRequest>> {
    match task.await_rank(lane.receive_if(|packet| matches!(packet, Packet::Ready(_)))).await? {
        Some(Packet::Ready(signature)) => Ok(Some(TermsRequest { signature })),
        _ => Ok(None),
    }
}

pub struct TermsRequest {
    pub signature: Option<Box<Signature>>,
}

/// The next slots that the sender offers, or `None` once its chunks begin.
pub async fn next_offer(task: &Task, lane: &Lane) -> Result<Option<Box<SharedSlots>>> {
    match task.await_rank(lane.receive_if(|packet| matches!(packet, Packet::Share(_)))).await? {
        Some(Packet::Share(offer)) => Ok(Some(offer)),
        _ => Ok(None),
    }
}

/// Maps the host slots that a sender offers.
pub fn map_ring(lane: &Lane, offer: &SharedSlots) -> std::io::Result<SlotSet> {
    let descriptor = lane.endpoint.take_descriptor(lane.peer(), offer.descriptor)?;
    SlotSet::map(&descriptor, offer.count, offer.len)
}

/// The slots, if they could be mapped. Otherwise it warns.
pub fn usable(
    lane: &Lane,
    path: Path,
    mapped: Result<Arc<SlotSet>, impl Display>,
) -> Option<Arc<SlotSet>> {
    let warn =
        |error: &_| log::warn!("messages from rank {} do not come by {path}: {error}", lane.peer());
    mapped.inspect_err(warn).ok()
}

/// Tells the sender whether its slots have been mapped, and keeps them if so.
pub fn answer_offer(
    lane: &Lane,
    mapped: Option<Arc<SlotSet>>,
    kept: &OnceLock<SharedWire>,
) -> Result<()> {
    let is_usable = mapped.is_some();
    mapped.into_iter().for_each(|slots| _ = kept.set(SharedWire(slots)));
    lane.send(Packet::Mapped { is_usable }).map(drop)
}
