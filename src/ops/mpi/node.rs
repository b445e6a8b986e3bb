//! Sets up the shared memory through which the ranks of one node send their frames.

use std::io;

use bytemuck::{Pod, Zeroable};

use super::vote::Voter;
use crate::base::error::Result;
use crate::wire::endpoint::Node;
use crate::wire::mpi::backend::Membership;
use crate::wire::shm::rings::Rings;
use crate::wire::shm::{Address, FdChannel, Mapping};

/// The name under which the memory's descriptor is passed. No other descriptor has it.
const RINGS: u64 = 0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Member {
    address: Address,
    may_share: u32,
}

/// Also returns this rank's place among the node's ranks. This is collective. The first rank that may
/// share makes the memory, and a rank that cannot map it reaches the others through MPI.
pub fn connect(
    voter: &Voter<'_>,
    membership: &Membership,
    may_share: bool,
) -> Result<(Node, usize)> {
    let mut fd_channel = FdChannel::open(membership.rank);
    let count = membership.node_size as usize;
    let members = voter.gather_on_node(
        Member { address: fd_channel.address, may_share: may_share.into() },
        count,
    )?;
    let place = members.iter().filter(|member| member.address.rank < membership.rank).count();
    let sharing: Vec<_> = members
        .iter()
        .filter(|member| member.may_share != 0)
        .map(|member| member.address)
        .collect();
    let takes_part = may_share && sharing.len() > 1;
    let len = Rings::memory_len(count);

    let made = (takes_part && sharing[0].rank == membership.rank).then(|| {
        let (mapping, descriptor) = Mapping::shareable("clferry-frames", len)?;
        // A rank that gets no descriptor finds that out for itself.
        sharing[1..].iter().for_each(|other| _ = fd_channel.send(other, RINGS, &descriptor));
        io::Result::Ok(mapping)
    });
    // After this, the descriptor has been sent.
    voter.gather_on_node(0u8, count)?;
    let mut map = || Mapping::of(&fd_channel.take(sharing[0].rank, RINGS)?, len);
    let mapping = made.or_else(|| takes_part.then(&mut map)).and_then(|mapped| {
        let rank = membership.rank;
        mapped
            .inspect_err(|error| {
                log::warn!("rank {rank} reaches the ranks of its node by network: {error}")
            })
            .ok()
    });

    let have_mapped = voter.gather_on_node(u8::from(mapping.is_some()), count)?;
    let mapped = || {
        members.iter().zip(&have_mapped).map(|(member, &has)| (has != 0).then_some(member.address))
    };
    let others =
        mapped().flatten().filter(|other| mapping.is_some() && other.rank != membership.rank);
    let peers = others.map(|other| (other.rank, other)).collect();
    let ranks: Vec<_> = mapped().map(|address| Some(address?.rank)).collect();
    let rings = mapping.map(|mapping| Rings::new(mapping, &ranks, place));
    Ok((Node { peers, rings, fd_channel }, place))
}
