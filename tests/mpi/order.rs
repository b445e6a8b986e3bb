//! Every pair of kinds of work on the same bytes, through the C API. The later waits for the earlier, or is
//! refused if the earlier depends on another rank. Both ranks make the same calls on the same data.

use std::ptr::{null, null_mut};
use std::time::Duration;

use cl_sys::{CL_COMPLETE, CL_INVALID_OPERATION};
use clferry::untyped::header::{CLFERRY_MAX, CLFERRY_UINT32};
use itertools::iproduct;

use crate::c_api::*;
use crate::launch::*;
use crate::support::app::*;
#[cfg(feature = "cuda")]
use crate::support::cuda::{CudaApp, Style, cuda_tell, on_stand_in};
use crate::support::places::*;
use crate::support::*;

const LEN: usize = 40 * KIB;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Work {
    Copy,
    ReadOrWrite,
    Batch,
    EnqueuedCopy,
    Exchange,
    JoinedExchange,
    Collective,
    Message,
    RankExchange,
    JoinedRankExchange,
    RankCollective,
}

use Work::*;

const ALL_WORK: [Work; 11] = [
    Copy,
    ReadOrWrite,
    Batch,
    EnqueuedCopy,
    Exchange,
    JoinedExchange,
    Collective,
    Message,
    RankExchange,
    JoinedRankExchange,
    RankCollective,
];

/// What some work does to the shared bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Use {
    Reads,
    Writes,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    OpenCl,
    Host,
    #[cfg(feature = "cuda")]
    Cuda,
}

enum Memory {
    OpenCl(Owned),
    Host(*mut [u8]),
    /// The memory with the stream of the earlier work, and the stream of the later.
    #[cfg(feature = "cuda")]
    Cuda([CudaApp; 2]),
}

/// The earlier work has queues and streams of its own, so only clferry orders the later behind it.
struct App {
    comm: CComm,
    ferry: Ferry,
    queues: [AppContext; 2],
    scratch: Owned,
}

/// Waits for work that has been started, and gives its code.
type Wait<'a> = Box<dyn FnOnce() -> i32 + 'a>;

impl App {
    fn new() -> Self {
        let (ferry, device) = (Ferry::new(&[]), raw_devices()[0]);
        let earlier = AppContext::new(&[device], 0);
        let (later, scratch) = (earlier.sibling(device), earlier.buffer(0, &[0]));
        Self { comm: CComm::new(&ferry, &world()), ferry, queues: [earlier, later], scratch }
    }

    fn memory(&self, kind: Kind, data: &[u8]) -> Memory {
        match kind {
            Kind::OpenCl => Memory::OpenCl(self.queues[0].buffer(0, data)),
            Kind::Host => Memory::Host(Box::into_raw(data.into())),
            #[cfg(feature = "cuda")]
            Kind::Cuda => {
                let gpu = &clferry::devices().unwrap()[0];
                let apps = [LEN + 1, 1].map(|len| CudaApp::new(gpu, Style::Primary, len));
                apps[0].begin_upload(data);
                apps[0].download();
                Memory::Cuda(apps)
            }
        }
    }

    fn place(&self, memory: &Memory, turn: usize) -> Place {
        let queue = self.queues[turn].queue.0;
        match memory {
            Memory::OpenCl(mem) => Place(queue, mem.0, null(), 0),
            Memory::Host(bytes) => Place(queue, null_mut(), bytes.cast(), 0),
            #[cfg(feature = "cuda")]
            Memory::Cuda(apps) => Place(
                apps[turn].stream,
                clferry::untyped::header::CLFERRY_CUDA as Raw,
                apps[0].address as _,
                0,
            ),
        }
    }

    fn take(&self, memory: Memory) -> Vec<u8> {
        match memory {
            Memory::OpenCl(mem) => self.queues[0].read(&mem, LEN),
            Memory::Host(bytes) => unsafe { Box::from_raw(bytes) }.into(),
            #[cfg(feature = "cuda")]
            Memory::Cuda(apps) => apps[0].download()[..LEN].into(),
        }
    }

    /// Makes the earlier work's queue busy, and its stream too if that is the stand-in's. The result lets
    /// them go on.
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    fn hold(&self, shared: &Memory) -> impl FnOnce() + Send + use<> {
        let (queue, gate) = (&self.queues[0], self.queues[0].user_event());
        queue.fill(&self.scratch, 1, 0, Some(&gate));
        #[cfg(feature = "cuda")]
        if let (Memory::Cuda(apps), true) = (shared, on_stand_in()) {
            apps[0].begin_held_upload(LEN, &[0]);
        }
        move || {
            std::thread::sleep(Duration::from_millis(3));
            gate.set(CL_COMPLETE);
            #[cfg(feature = "cuda")]
            on_stand_in().then(|| cuda_tell("clear"));
        }
    }

    /// Starts moving `src` to `dst`, or gives the code of the refusal.
    fn start(&self, work: Work, [src, dst]: [Place; 2], shared: Use) -> Result<Wait<'_>, i32> {
        let (engine, comm, peer) = (self.ferry.0, self.comm.raw, self.comm.peer);
        let [from, to] = [src, dst].map(|place| Rect(place, [0; 3], 0, 0));
        let succeeded = |code| if code == 0 { Ok(()) } else { Err(code) };
        let is_buffer = |place: Place| place.2.is_null();
        let code = unsafe {
            match work {
                Copy if is_buffer(src) && is_buffer(dst) => {
                    clferry_copy(engine, src.0, src.1, 0, dst.0, dst.1, 0, LEN)
                }
                Copy => clferry_copy_rect(engine, &from, &to, &[LEN, 1, 1]),
                ReadOrWrite if is_buffer(src) => {
                    clferry_read(engine, src.0, src.1, 0, dst.2.cast_mut(), LEN)
                }
                ReadOrWrite if is_buffer(dst) => clferry_write(engine, src.2, dst.0, dst.1, 0, LEN),
                ReadOrWrite => {
                    let stream = if shared == Use::Reads { src.0 } else { dst.0 };
                    clferry_copy_cuda(engine, stream, src.2 as u64, stream, dst.2 as u64, LEN)
                }
                Batch => {
                    let half = |at| Piece(Place { 3: at, ..src }, Place { 3: at, ..dst }, LEN / 2);
                    clferry_copy_batch(engine, [LEN / 2, 0].map(half).as_ptr(), 2)
                }
                Collective => clferry_broadcast(engine, &src, &dst, 1, LEN),
                RankCollective => {
                    clferry_comm_all_reduce(comm, &src, &dst, LEN / 4, CLFERRY_UINT32, CLFERRY_MAX)
                }
                EnqueuedCopy => {
                    let (list, event) = (null(), null_mut());
                    succeeded(clferry_enqueue_copy(
                        engine, src.0, src.1, 0, dst.0, dst.1, 0, LEN, 0, list, event,
                    ))?;
                    return Ok(Box::new(|| self.ferry.finish()));
                }
                Exchange | JoinedExchange | RankExchange | JoinedRankExchange => {
                    let exchange = CExchange::of(&self.ferry, &[]);
                    let region = &[LEN, 1, 1];
                    let added = match work {
                        Exchange | JoinedExchange => exchange.add(&[Piece(src, dst, LEN)]),
                        _ => {
                            clferry_exchange_add_send(exchange.0, comm, &from, region, peer, 0)
                                | clferry_exchange_add_recv(exchange.0, comm, &to, region, peer, 0)
                        }
                    };
                    assert_eq!(added, 0, "{}", last_error());
                    succeeded(exchange.start())?;
                    if matches!(work, JoinedExchange | JoinedRankExchange) {
                        succeeded(exchange.join())?;
                    }
                    return Ok(Box::new(move || exchange.wait()));
                }
                Message => {
                    let mut requests = [null_mut(); 2];
                    // The end on the shared bytes comes first, so that a refusal leaves nothing started.
                    for is_send in [shared == Use::Reads, shared != Use::Reads] {
                        succeeded(match is_send {
                            true => clferry_isend(comm, &src, LEN, peer, 0, &raw mut requests[0]),
                            false => clferry_irecv(comm, &dst, LEN, peer, 0, &raw mut requests[1]),
                        })?;
                    }
                    let wait = |request| clferry_request_wait(request, null_mut());
                    return Ok(Box::new(move || wait(requests[0]) | wait(requests[1])));
                }
            }
        };
        succeeded(code).map(|()| Box::new(|| 0) as Wait<'_>)
    }

    fn check(&self, kind: Kind, pair: [(Work, Use); 2], is_busy: bool) {
        let case = format!("{kind:?}: {pair:?}, busy {is_busy}");
        let mut expected = noise(2, LEN);
        let shared = self.memory(kind, &expected);
        // Each piece of work moves the shared bytes to or from memory of its own.
        let partners = [0, 1].map(|turn| {
            let on_host = pair[turn].0 == ReadOrWrite && kind != Kind::Host;
            self.memory(if on_host { Kind::Host } else { Kind::OpenCl }, &noise(turn as u64, LEN))
        });
        let start = |turn: usize| {
            let ((work, used), mut ends) =
                (pair[turn], [&shared, &partners[turn]].map(|memory| self.place(memory, turn)));
            if used == Use::Writes {
                ends.reverse();
            }
            self.start(work, ends, used)
        };
        let depends_on_rank = matches!(pair[0].0, Message | RankExchange);
        let is_refused = depends_on_rank && pair.iter().any(|&(_, used)| used == Use::Writes);
        let mut release = is_busy.then(|| self.hold(&shared));
        std::thread::scope(|scope| {
            if !depends_on_rank && !matches!(pair[0].0, EnqueuedCopy | Exchange) {
                release.take().map(|release| scope.spawn(release));
            }
            let earlier = start(0).unwrap_or_else(|_| panic!("{case}: {}", last_error()));
            release.map(|release| scope.spawn(release));
            match start(1) {
                Ok(later) => assert!(!is_refused && later() == 0, "{case}: {}", last_error()),
                Err(code) => assert!(
                    is_refused && code == CL_INVALID_OPERATION && last_error().contains("in use"),
                    "{case}: {}",
                    last_error()
                ),
            }
            assert_eq!(earlier(), 0, "{case}: {}", last_error());
        });
        for (turn, partner) in partners.into_iter().enumerate() {
            let mut in_partner = noise(turn as u64, LEN);
            match pair[turn].1 {
                _ if turn == 1 && is_refused => {}
                Use::Reads => in_partner.clone_from(&expected),
                Use::Writes => expected.clone_from(&in_partner),
            }
            assert!(self.take(partner) == in_partner, "{case}: work {turn} has moved wrong bytes");
        }
        assert!(self.take(shared) == expected, "{case}: the shared bytes are wrong");
    }
}

fn check_every_pair(kind: Kind) {
    let app = App::new();
    let works = ALL_WORK.into_iter().filter(|&work| work != EnqueuedCopy || kind == Kind::OpenCl);
    let uses = iproduct!(works, [Use::Reads, Use::Writes]);
    for (earlier, later, is_busy) in iproduct!(uses.clone(), uses, [false, true]) {
        app.check(kind, [earlier, later], is_busy);
    }
}

mpi_test!(
    [TWO],
    fn every_pair_on_an_opencl_buffer_is_ordered_or_refused() {
        check_every_pair(Kind::OpenCl);
    }
);

mpi_test!(
    [TWO],
    fn every_pair_on_host_memory_is_ordered_or_refused() {
        check_every_pair(Kind::Host);
    }
);

#[cfg(feature = "cuda")]
mpi_test!(
    [Job { layer: Some("set gpus 2; set platform NVIDIA CUDA"), cuda: Some("gpus=2"), ..TWO }],
    fn every_pair_on_cuda_memory_is_ordered_or_refused() {
        check_every_pair(Kind::Cuda);
    }
);

mpi_test!(
    PAIRS,
    fn a_count_of_zero_needs_no_memory() {
        let (app, nowhere) = (App::new(), host(null(), 0));
        let (engine, CComm { raw: comm, peer }) = (app.ferry.0, &app.comm);
        let (exchange, empty) = (CExchange::of(&app.ferry, &[]), Rect(nowhere, [0; 3], 0, 0));
        let mut requests = [null_mut(); 2];
        let codes = unsafe {
            [
                clferry_copy_batch(engine, &Piece(nowhere, nowhere, 0), 1),
                clferry_broadcast(engine, &nowhere, &nowhere, 1, 0),
                clferry_isend(*comm, &nowhere, 0, *peer, 0, &raw mut requests[0]),
                clferry_irecv(*comm, &nowhere, 0, *peer, 0, &raw mut requests[1]),
                clferry_request_wait(requests[0], null_mut()),
                clferry_request_wait(requests[1], null_mut()),
                clferry_comm_all_reduce(*comm, &nowhere, &nowhere, 0, CLFERRY_UINT32, CLFERRY_MAX),
                clferry_exchange_add_send(exchange.0, *comm, &empty, &[0, 1, 1], *peer, 0),
                clferry_exchange_add_recv(exchange.0, *comm, &empty, &[0, 1, 1], *peer, 0),
                exchange.run(),
            ]
        };
        assert_eq!(codes, [0; 10], "{}", last_error());
    }
);
