//! Random mixtures of messages, exchanges, collectives and copies, against a model of every rank's bytes.

use std::ops::Range;

use clferry::mpi::Request;
use clferry::{Buffer, Compression, Engine, Exchange};
use mpi::traits::Communicator as _;

use crate::launch::*;
use crate::support::*;

/// Each piece of work gets cells of its own, so that none is refused.
const CELL: usize = 600 * KIB;
const CELLS_IN_A_BUFFER: usize = 8;
const BUFFERS: usize = 3;

/// The same bytes of one buffer, on whichever rank.
#[derive(Clone)]
struct Span(usize, Range<usize>);

/// All ranks draw the same numbers, and so make the same calls.
struct Round<'a> {
    own: &'a Rank,
    buffers: &'a [Buffer<u8>],
    random: &'a mut Random,
    /// The bytes of each rank's buffers.
    model: &'a mut [Vec<Vec<u8>>],
    free_cells: Vec<usize>,
    requests: Vec<Request<'a>>,
    exchanges: Vec<Exchange>,
}

impl Round<'_> {
    fn ranks(&self) -> usize {
        self.model.len()
    }

    fn random_len(&mut self) -> usize {
        let most = [1, 100, 40 * KIB, CELL, CELL][self.random.below(5)];
        self.random.below(most)
    }

    fn span(&mut self, len: usize) -> Span {
        let cell = self.free_cells.swap_remove(self.random.below(self.free_cells.len()));
        let start = cell % CELLS_IN_A_BUFFER * CELL + self.random.below(CELL - len + 1);
        Span(cell / CELLS_IN_A_BUFFER, start..start + len)
    }

    fn slice(&self, Span(buffer, range): &Span) -> Buffer<u8> {
        self.buffers[*buffer].slice(range.clone()).unwrap()
    }

    /// Records that each rank's `dst` gets `src` of the rank that `from` gives for it.
    fn expect(&mut self, src: &Span, dst: &Span, from: impl Fn(usize) -> usize) {
        let sent: Vec<_> =
            self.model.iter().map(|rank| rank[src.0][src.1.clone()].to_vec()).collect();
        for (rank, buffers) in self.model.iter_mut().enumerate() {
            buffers[dst.0][dst.1.clone()].copy_from_slice(&sent[from(rank)]);
        }
    }

    /// Picks a shift round the ring, and returns the ranks that this rank sends to and receives from.
    fn shift(&mut self, src: &Span, dst: &Span) -> [i32; 2] {
        let (ranks, own) = (self.ranks(), self.own.rank as usize);
        let by = self.random.below(ranks);
        self.expect(src, dst, |rank| (rank + ranks - by) % ranks);
        [own + by, own + ranks - by].map(|rank| (rank % ranks) as i32)
    }

    /// A source that a copy may still be writing.
    fn source(&mut self, len: usize) -> Span {
        let src = self.span(len);
        if self.random.below(2) == 0 {
            let origin = self.span(len);
            self.own.engine.copy(&self.slice(&origin), &self.slice(&src)).unwrap();
            self.expect(&origin, &src, |rank| rank);
        }
        src
    }

    fn start_message(&mut self) {
        let (len, tag, comm) = (self.random_len(), self.random.below(2) as i32, &self.own.comm);
        let (src, dst) = (self.source(len), self.span(len));
        let [to, from] = self.shift(&src, &dst);
        self.requests.push(comm.isend(&self.slice(&src), to, tag).unwrap());
        self.requests.push(comm.irecv(&self.slice(&dst), from, tag).unwrap());
    }

    fn start_exchange(&mut self) {
        let (comm, mut exchange) = (&self.own.comm, self.own.engine.exchange());
        let mut is_repeatable = true;
        for _ in 0..=self.random.below(3) {
            let (len, tag) = (self.random_len(), self.random.below(2) as i32);
            let (src, is_in_place) = (self.source(len), self.random.below(4) == 0);
            let dst = if is_in_place { src.clone() } else { self.span(len) };
            is_repeatable &= !is_in_place;
            if !is_in_place && self.random.below(4) == 0 {
                self.expect(&src, &dst, |rank| rank);
                exchange.add(&self.slice(&src), &self.slice(&dst)).unwrap();
                continue;
            }
            let [to, from] = self.shift(&src, &dst);
            exchange.add_send(comm, &self.slice(&src), to, tag).unwrap();
            exchange.add_recv(comm, &self.slice(&dst), from, tag).unwrap();
        }
        if is_repeatable && self.random.below(2) == 0 {
            exchange.run().unwrap();
        }
        exchange.start().unwrap();
        self.exchanges.push(exchange);
    }

    fn run_collective(&mut self) {
        let (ranks, comm) = (self.ranks(), &self.own.comm);
        let len = self.random_len() / ranks;
        let (src, root) = (self.source(len), self.random.below(ranks));
        if self.random.below(2) == 0 {
            comm.broadcast(&self.slice(&src), root as i32).unwrap();
            return self.expect(&src, &src, |_| root);
        }
        let dst = self.span(ranks * len);
        comm.all_gather(&self.slice(&src), &self.slice(&dst)).unwrap();
        for from in 0..ranks {
            let start = dst.1.start + from * len;
            self.expect(&src, &Span(dst.0, start..start + len), |_| from);
        }
    }

    fn run(mut self) {
        // An exchange takes at most three cells for each of its three moves.
        while self.free_cells.len() >= 9 {
            match self.random.below(5) {
                0 | 1 => self.start_message(),
                2 | 3 => self.start_exchange(),
                _ => self.run_collective(),
            }
        }
        if self.own.first {
            self.requests.reverse();
            self.exchanges.iter_mut().for_each(|exchange| _ = exchange.wait().unwrap());
        }
        self.requests.iter().for_each(|request| _ = request.wait().unwrap());
        self.exchanges.iter_mut().rev().for_each(|exchange| _ = exchange.wait().unwrap());
    }
}

mpi_test!(
    [
        TWO,
        Job { ranks: 3, ..TWO },
        Job { ranks: 3, ..PAIRS[1] },
        Job { any_thread: true, ..PAIRS[1] }
    ],
    fn random_work_on_several_ranks_leaves_the_bytes_that_the_model_has() {
        let seeds = std::env::var("CLFERRY_TEST_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
        for seed in 0..seeds {
            let compression = [Compression::Always, Compression::Off][seed as usize % 2];
            // Ranks cut their chunks differently, and some have fewer slots than they would like.
            let budget = [128 * MIB, MIB, 16 * MIB][(world().rank() as usize + seed as usize) % 3];
            let own = &join_with(Engine::builder().compression(compression).pinned_budget(budget));
            let other = own.engine.open(&own.device.info().index.to_string()).unwrap();
            let buffers: [_; BUFFERS] = [&own.device, &own.device, &other]
                .map(|device| device.alloc::<u8>(CELLS_IN_A_BUFFER * CELL).unwrap());
            let random = &mut Random(seed);
            for _ in 0..6 {
                let mut fill = |buffer: usize| {
                    [compressible, noise][buffer % 2](random.word(), CELLS_IN_A_BUFFER * CELL)
                };
                let mut model: Vec<Vec<_>> =
                    (0..own.comm.size()).map(|_| (0..BUFFERS).map(&mut fill).collect()).collect();
                for (buffer, bytes) in buffers.iter().zip(&model[own.rank as usize]) {
                    buffer.write(bytes).unwrap();
                }
                let free_cells = (0..BUFFERS * CELLS_IN_A_BUFFER).collect();
                let (requests, exchanges, buffers) = (Vec::new(), Vec::new(), &buffers);
                Round { own, buffers, random, model: &mut model, free_cells, requests, exchanges }
                    .run();
                for (buffer, bytes) in buffers.iter().zip(&model[own.rank as usize]) {
                    assert_holds(buffer, bytes);
                }
            }
        }
    }
);
