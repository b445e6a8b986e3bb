//! A random time loop on an app's own queues, compared with a model on the host.

use super::app::*;
use super::places::*;
use super::*;

/// The options of an engine that stages everything.
pub const STAGED: [u64; 2] = [3, 1];

/// A buffer has this many cells, and each cell is the destination of at most one move of an exchange.
const CELLS: usize = 6;

/// From and to a buffer and an offset in it. Its rows are a sixteenth of a cell apart, and its slices a quarter.
struct Move([(usize, usize); 2], [usize; 3]);

struct App {
    /// The first two are in one context. Buffer `n` is used in queue `n % 3`.
    queues: [AppContext; 3],
    buffers: Vec<Owned>,
    models: Vec<Vec<u8>>,
    cell: usize,
    random: Random,
}

impl App {
    fn below(&mut self, limit: usize) -> usize {
        self.random.below(limit)
    }

    fn any_moves(&mut self) -> Vec<Move> {
        let (cell, count, rarity) = (self.cell, self.buffers.len(), 1 + self.below(12));
        let mut moves = Vec::new();
        for place in 0..count * CELLS {
            let size = match self.below(4 * rarity) {
                0 => [cell, 1, 1],
                1 => [cell / 2, 1, 1],
                2 => [1 + self.below(cell), 1, 1],
                3 => [1 + self.below(cell / 16), 1 + self.below(4), 1 + self.below(4)],
                _ => continue,
            };
            let shift = self.below(2) * self.below(cell);
            let from = (self.below(count), self.below(CELLS - 1) * cell + shift);
            moves.push(Move([from, (place / CELLS, place % CELLS * cell)], size));
        }
        moves
    }

    fn exchange(&self, ferry: &Ferry, moves: &[Move]) -> CExchange {
        let exchange = CExchange::of(ferry, &[]);
        for Move(ends, size) in moves {
            let [src, dst] = ends.map(|(buffer, offset)| {
                let place = on(&self.queues[buffer % 3], &self.buffers[buffer], offset);
                let pitches =
                    if size[1] * size[2] > 1 { [16, 4].map(|n| self.cell / n) } else { [0; 2] };
                Rect(place, [0; 3], pitches[0], pitches[1])
            });
            assert_eq!(exchange.add_rect(&src, &dst, *size), 0, "{}", last_error());
        }
        exchange
    }

    fn update_models(&mut self, moves: &[Move]) {
        let before = self.models.clone();
        for &Move([(src, from), (dst, to)], [width, height, depth]) in moves {
            for (row, slice) in itertools::iproduct!(0..height, 0..depth) {
                let at = row * (self.cell / 16) + slice * (self.cell / 4);
                self.models[dst][to + at..][..width]
                    .copy_from_slice(&before[src][from + at..][..width]);
            }
        }
    }

    /// Enqueues a fill of the start of some buffer, which the next step must see and the last must not.
    fn compute(&mut self) {
        let (buffer, len, byte) =
            (self.below(self.buffers.len()), 1 + self.below(2 * self.cell), self.below(256));
        self.queues[buffer % 3].fill(&self.buffers[buffer], len, byte as u8, None);
        self.models[buffer][..len].fill(byte as u8);
    }
}

/// Two exchanges take turns on the same buffers, between the app's own commands. Most steps are joined, and
/// the app reads its buffers with no wait for the last.
pub fn check_time_loop(options: &[u64], properties: u64, cell: usize, seed: u8) {
    let (ferry, [a, c]) = (Ferry::new(options), app_contexts(properties));
    let queues = [a.sibling_with(raw_devices()[0], properties), a, c];
    let models: Vec<_> = (0..5).map(|buffer| noise(buffer, CELLS * cell)).collect();
    let buffers =
        models.iter().enumerate().map(|(at, data)| queues[at % 3].buffer(0, data)).collect();
    let random = Random(seed.into());
    let mut app = App { queues, buffers, models, cell, random };
    let moves = [app.any_moves(), app.any_moves()];
    let exchanges = moves.each_ref().map(|moves| app.exchange(&ferry, moves));
    for _ in 0..10 {
        app.compute();
        let which = app.below(2);
        let (exchange, ending) = (&exchanges[which], app.below(6));
        let codes = match ending {
            0 => [exchange.run(), 0],
            1 => [exchange.start(), exchange.wait()],
            _ => {
                let started = exchange.start();
                // This gives the engine's thread time to make some of the writes.
                std::thread::sleep(Duration::from_millis(if ending == 2 { 3 } else { 0 }));
                [started, exchange.join()]
            }
        };
        assert_eq!(codes, [0; 2], "seed {seed}: {}", last_error());
        app.update_models(&moves[which]);
    }
    for (at, (buffer, model)) in app.buffers.iter().zip(&app.models).enumerate() {
        assert!(app.queues[at % 3].read(buffer, model.len()) == *model, "seed {seed}, buffer {at}");
    }
    assert_eq!(exchanges.each_ref().map(CExchange::wait), [0; 2], "{}", last_error());
}
