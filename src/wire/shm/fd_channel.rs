//! Passes file descriptors between the ranks on one node, over abstract Unix sockets.
//!
//! Nothing has a name in any file system, so a killed job leaves nothing behind. A descriptor
//! cannot be requested. Its owner sends it, after checking with the kernel that the socket belongs
//! to the process that MPI named. The receiver accepts only descriptors that come with its secret.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHashMap;
use rustix::net::{self, *};
use rustix::process::{geteuid, getpid};

/// The socket address of one rank. Ranks exchange it only through MPI.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    pub rank: i32,
    /// The process ID, or 0 if the rank has no socket.
    pub process: i32,
    name: [u8; 16],
    secret: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    /// The name by which the receiver asks for the descriptor.
    name: u64,
    from: i64,
    secret: [u8; 16],
}

pub struct FdChannel {
    pub address: Address,
    listener: Option<OwnedFd>,
    /// Accepted connections whose descriptor has not arrived yet.
    connections: Vec<OwnedFd>,
    /// Received descriptors, by the sender's rank.
    arrived: FxHashMap<(i64, u64), OwnedFd>,
}

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn new_socket() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

impl Address {
    fn socket(&self) -> io::Result<SocketAddrUnix> {
        let name = format!("clferry-{:032x}", u128::from_le_bytes(self.name));
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }
}

impl FdChannel {
    /// Starts to listen. If the system refuses a socket, this rank cannot receive descriptors, and
    /// messages to it take the network path.
    pub fn open(rank: i32) -> Self {
        let mut address = Address { rank, ..Address::zeroed() };
        let mut open = || -> io::Result<OwnedFd> {
            for random in [&mut address.name, &mut address.secret] {
                rustix::rand::getrandom(random, rustix::rand::GetRandomFlags::empty())?;
            }
            let listener = new_socket()?;
            bind(&listener, &address.socket()?).and_then(|()| net::listen(&listener, 1024))?;
            address.process = getpid().as_raw_nonzero().get();
            Ok(listener)
        };
        let listener = open().inspect_err(|error| log::debug!("no socket: {error}")).ok();
        Self { address, listener, connections: Vec::new(), arrived: FxHashMap::default() }
    }

    pub fn send(&self, to: &Address, name: u64, descriptor: &OwnedFd) -> io::Result<()> {
        let socket = new_socket()?;
        connect(&socket, &to.socket()?)?;
        let owner = sockopt::socket_peercred(&socket)?;
        if owner.uid != geteuid() || owner.pid.as_raw_nonzero().get() != to.process {
            return Err(io::Error::other("the socket is not that rank's"));
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, passed) = (SendAncillaryBuffer::new(&mut space), [descriptor.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&passed));
        let header = Header { name, from: self.address.rank.into(), secret: to.secret };
        sendmsg(
            &socket,
            &[IoSlice::new(bytemuck::bytes_of(&header))],
            &mut control,
            SendFlags::NOSIGNAL,
        )?;
        Ok(())
    }

    /// Returns the descriptor from rank `from`, which has already reported sending it.
    pub fn take(&mut self, from: i32, name: u64) -> io::Result<OwnedFd> {
        while let Some(Ok(socket)) = self.listener.as_ref().map(|own| accept_with(own, FLAGS)) {
            let ours = sockopt::socket_peercred(&socket).is_ok_and(|peer| peer.uid == geteuid());
            self.connections.extend(ours.then_some(socket));
        }
        self.connections.retain(|socket| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let (mut control, mut header) =
                (RecvAncillaryBuffer::new(&mut space), Header::zeroed());
            let into = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut header))];
            let received = recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC);
            if let Some(RecvAncillaryMessage::ScmRights(passed)) = control.drain().next()
                && header.secret == self.address.secret
            {
                self.arrived
                    .extend(passed.map(|descriptor| ((header.from, header.name), descriptor)));
            }
            matches!(received, Err(rustix::io::Errno::AGAIN))
        });
        self.arrived
            .remove(&(from.into(), name))
            .ok_or_else(|| io::Error::other("its descriptor did not arrive"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_goes_only_to_the_named_process_and_is_taken_only_with_the_secret() {
        let (sender, mut receiver) = (FdChannel::open(3), FdChannel::open(4));
        let (to, descriptor) = (receiver.address, new_socket().unwrap());
        assert!(sender.send(&Address { process: to.process + 1, ..to }, 7, &descriptor).is_err());
        sender.send(&Address { secret: [0; 16], ..to }, 7, &descriptor).unwrap();
        assert!(receiver.take(3, 7).is_err());
        sender.send(&to, 7, &descriptor).unwrap();
        assert!(
            receiver.take(2, 7).is_err()
                && receiver.take(3, 8).is_err()
                && receiver.take(3, 7).is_ok()
        );
        assert!(receiver.connections.is_empty());
    }
}
