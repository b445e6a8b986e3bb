//! Makes the nodes of a graph, and the dependencies between them.

use std::collections::BTreeMap;
use std::ops::Range;

use itertools::Itertools;

use super::legs::{self, Leg, Legs};
use super::{ALIGNMENT, Buffer, Command, Graph, Node, Place, Request, Stage, tiles};
use crate::base::direction::Direction;
use crate::base::units::MIB;
use crate::driver::rect::Rect;
use crate::planner::chunks::Chunking;

/// From this many bytes to or from one side, a step gains more by overlap than its second queues cost.
const LONG_STEP: usize = 2 * MIB;

/// A CPU device keeps the commands of one queue on one core, whose cache is worth more up to here.
const LONG_STEP_ON_CPUS: usize = 16 * MIB;

/// A discrete GPU copies this many bytes within its memory in the time that a link takes for `LONG_STEP`.
const LONG_ON_DEVICE: usize = 32 * MIB;

/// A move within a device gets its own command from this length on.
const LONG_COPY: usize = 4 * MIB;

/// A step is cut as a single copy of this many times its busiest side would be. Its chunks cost more,
/// since several sides share the host's thread.
const CHUNK_WEIGHT: usize = 4;

/// How many chunks one side of a swap may read before the others have read their first.
const READS_AHEAD: usize = 1;

impl Graph {
    /// It is `None` if some move suits neither a command nor a kernel.
    pub fn plan(mut request: Request<'_>) -> Option<Self> {
        let (offsets, staging_len) = legs::lay_out(&mut request.staged, request.buffers);
        let busiest = request.busiest_side(&request.staged);
        let local = request.busiest_side(&request.local);
        let are_cpus = request.sides.iter().all(|side| side.is_cpu);
        let is_long = match are_cpus {
            true => busiest.max(local) >= LONG_STEP_ON_CPUS,
            false => busiest >= LONG_STEP || local >= LONG_ON_DEVICE,
        };
        // CPU devices have no link whose two directions could overlap.
        let chunk = match is_long && !are_cpus {
            true => Chunking::STAGED.overlapped(CHUNK_WEIGHT * busiest, usize::MAX).chunk,
            false => usize::MAX,
        };
        let graph = Self { staging_len, is_long, ..Self::default() };
        let mut builder = Builder { request: &request, graph, chunk, reads: Vec::new() };
        let sent = builder.legs(&offsets, Direction::Read);
        let received = builder.legs(&offsets, Direction::Write);
        let (gathers, scatters) = builder.local_nodes()?;
        if request.in_app_queues {
            let may_overlap = busiest >= LONG_STEP || local >= LONG_COPY;
            builder.add_marks(&sent, &gathers, &scatters, may_overlap);
        }
        builder.add_sends(sent)?;
        builder.add_local(gathers, scatters);
        builder.add_receives(received)?;
        builder.follow_marks();
        builder.follow_readers();
        Some(builder.graph)
    }
}

impl Request<'_> {
    /// The most bytes that one side sends or receives.
    fn busiest_side(&self, moves: &[[Place; 2]]) -> usize {
        let mut loads = vec![[0; 2]; self.sides.len()];
        for ends in moves {
            for (end, place) in ends.iter().enumerate() {
                loads[self.buffers[place.buffer].side][end] += place.rect.bytes();
            }
        }
        loads.as_flattened().iter().copied().max().unwrap_or(0)
    }

    fn is_overwritten(&self, place: &Place) -> bool {
        self.overwritten.contains(&self.buffers[place.buffer].space)
    }
}

struct Builder<'a> {
    request: &'a Request<'a>,
    graph: Graph,
    chunk: usize,
    /// The staging memory that each read fills, and the read's node.
    reads: Vec<(Range<usize>, usize)>,
}

impl Builder<'_> {
    fn next_scratch(&self) -> usize {
        self.request.buffers.len() + self.graph.scratch.len()
    }

    fn send_stage(&self) -> Stage {
        if self.graph.is_long { Stage::LongSend } else { Stage::Send }
    }

    fn push(&mut self, node: Node) -> usize {
        self.graph.nodes.push(node);
        self.graph.nodes.len() - 1
    }

    /// How each side reads what it sends, or writes what it receives.
    fn legs(&mut self, offsets: &[usize], direction: Direction) -> Vec<Legs> {
        let Request { sides, buffers, staged, .. } = self.request;
        let mut by_side = vec![Vec::new(); sides.len()];
        for (ends, &staged_at) in staged.iter().zip(offsets) {
            let place = ends[direction.index()];
            by_side[buffers[place.buffer].side].push(Leg { place, staged_at });
        }
        let plan_side = |(side, legs)| {
            let legs = Legs::plan(self.request, side, legs, direction, self.next_scratch());
            self.graph.scratch.extend((legs.scratch_len > 0).then_some((side, legs.scratch_len)));
            legs.cut(self.chunk)
        };
        by_side.into_iter().enumerate().map(plan_side).collect()
    }

    /// A node that makes moves within one device, by one kernel unless a copy does as well.
    fn on_device(&self, side: usize, stage: Stage, moves: Vec<[Place; 2]>) -> Option<Node> {
        let mut node = Node::new(side, stage);
        for (end, places) in node.places.iter_mut().enumerate() {
            let given = moves.iter().map(|ends| ends[end]);
            places.extend(given.filter(|place| place.buffer < self.request.buffers.len()));
        }
        let is_contiguous = |ends: &[Place; 2]| ends.iter().all(|end| end.rect.is_contiguous());
        let is_alone = moves.len() == 1;
        let (copies, rest): (Vec<_>, Vec<_>) = moves.into_iter().partition(|ends| {
            let is_long = ends[0].rect.bytes() >= LONG_COPY;
            is_contiguous(ends) && (is_alone || is_long || !tiles::can_move(self.request, ends))
        });
        node.commands.extend(copies.into_iter().map(Command::Copy));
        let launches = tiles::launches(self.request, side, rest)?;
        node.commands.extend(launches.into_iter().map(Command::Kernel));
        Some(node)
    }

    /// The nodes that only read the sources of local moves, and the nodes that write their destinations.
    /// Local moves that overwrite each other's sources go through scratch memory.
    fn local_nodes(&mut self) -> Option<(Vec<Node>, Vec<Node>)> {
        let Request { sides, buffers, local, .. } = self.request;
        let is_at_risk = |end: usize| local.iter().any(|mv| self.request.is_overwritten(&mv[end]));
        let needs_scratch = is_at_risk(0) && is_at_risk(1);
        let mut by_location = BTreeMap::<u64, (usize, Vec<[Place; 2]>)>::new();
        for &ends in local {
            let side = buffers[ends[1].buffer].side;
            by_location.entry(sides[side].location).or_insert((side, Vec::new())).1.push(ends);
        }
        let (mut gathers, mut scatters) = (Vec::new(), Vec::new());
        for (side, mut moves) in by_location.into_values() {
            if needs_scratch {
                let (buffer, mut len, mut gathered) = (self.next_scratch(), 0, Vec::new());
                for [src, _] in &mut moves {
                    let copy = Place { buffer, rect: Rect::packed(src.rect.size, len) };
                    gathered.push([std::mem::replace(src, copy), copy]);
                    len += copy.rect.bytes().next_multiple_of(ALIGNMENT);
                }
                self.graph.scratch.push((side, len));
                gathers.push(self.on_device(side, self.send_stage(), gathered)?);
            }
            scatters.push(self.on_device(side, Stage::Receive, moves)?);
        }
        Some((gathers, scatters))
    }

    /// Marks each queue that a node in another queue has to follow. If the step `may_overlap` the app's
    /// next kernels, every queue gets a node ahead of them, which shows when the writes can begin.
    fn add_marks(&mut self, sent: &[Legs], gathers: &[Node], scatters: &[Node], may_overlap: bool) {
        let Request { sides, buffers, staged, .. } = self.request;
        let mut is_active = vec![false; sides.len()];
        let staging_sides = staged.as_flattened().iter().map(|place| buffers[place.buffer].side);
        for side in staging_sides.chain(scatters.iter().map(|node| node.side)) {
            is_active[side] = true;
        }
        for (index, side) in sides.iter().enumerate() {
            let follows = |other: usize| other != index && sides[other].group == side.group;
            let has_follower = (0..sides.len()).any(|other| is_active[other] && follows(other));
            let is_gathering = gathers.iter().any(|node| node.side == index);
            let needs_own = match self.graph.is_long {
                // A pack kernel serves as the mark for its own reads.
                true => sent[index].packed.is_empty() || is_gathering,
                false if is_gathering || !sent[index].copies.is_empty() => false,
                // A write that shares the app's queue must not wait for a later marker there.
                false => may_overlap || !side.has_own_queues && !staged.is_empty(),
            };
            if has_follower || needs_own {
                self.push(Node::new(index, Stage::Mark));
            }
        }
    }

    fn host_node(&self, side: usize, stage: Stage, legs: &[Leg], direction: Direction) -> Node {
        let mut node = Node::new(side, stage);
        for &Leg { place, staged_at } in legs {
            node.commands.push(Command::Host(direction, place, staged_at));
            let is_given = place.buffer < self.request.buffers.len();
            node.places[direction.index()].extend(is_given.then_some(place));
        }
        node
    }

    fn add_reads(&mut self, node: Node, legs: &[Leg]) {
        let index = self.push(node);
        self.reads.extend(legs.iter().map(|leg| (leg.staged(), index)));
    }

    fn add_sends(&mut self, sent: Vec<Legs>) -> Option<()> {
        let mut long_reads = Vec::new();
        for (side, Legs { packed, copies, .. }) in sent.into_iter().enumerate() {
            let mut node = self.on_device(side, Stage::Send, packed)?;
            if self.graph.is_long {
                // The pack kernel stays in the app's queue, where no later kernel can take the device first.
                let pack = (!node.commands.is_empty()).then(|| self.push(node));
                long_reads.extend(copies.into_iter().zip(0..).map(|leg| (side, pack, leg)));
            } else if !copies.is_empty() {
                node.append(self.host_node(side, Stage::Send, &copies, Direction::Read));
                self.add_reads(node, &copies);
            }
        }
        // The sides take turns, so that every first chunk is soon under way.
        long_reads.sort_by_key(|&(.., (_, number))| number);
        let mut turns = Vec::<Vec<usize>>::new();
        for (side, pack, (leg, turn)) in long_reads {
            let mut node = self.host_node(side, Stage::LongSend, &[leg], Direction::Read);
            node.behind.extend(pack);
            // In a swap, a write needs a read of each side, so no side may take a shared link for itself.
            if !self.request.overwritten.is_empty() && turn >= READS_AHEAD {
                node.after.clone_from(&turns[turn - READS_AHEAD]);
            }
            turns.resize(turn + 1, Vec::new());
            turns[turn].push(self.graph.nodes.len());
            self.add_reads(node, &[leg]);
        }
        self.reads.sort_by_key(|(staged, _)| staged.start);
        Some(())
    }

    /// There is a gather for each scatter, or none at all.
    fn add_local(&mut self, gathers: Vec<Node>, scatters: Vec<Node>) {
        let gathers = gathers.into_iter().map(|node| self.push(node)).collect_vec();
        for (number, node) in scatters.into_iter().enumerate() {
            self.push(Node { after: gathers.get(number).copied().into_iter().collect(), ..node });
        }
    }

    /// The nodes that fill the staging memory of a write.
    fn reads_for(&self, write: &Leg) -> Vec<usize> {
        let wanted = write.staged();
        let first = self.reads.partition_point(|(staged, _)| staged.end <= wanted.start);
        let reads = self.reads[first..].iter().take_while(|(staged, _)| staged.start < wanted.end);
        reads.map(|&(_, node)| node).sorted().dedup().collect()
    }

    fn add_receives(&mut self, received: Vec<Legs>) -> Option<()> {
        // The sides write in the order in which their bytes are read.
        let first_byte = |(_, legs): &(usize, Legs)| legs.copies.first().map(|leg| leg.staged_at);
        let sides = received.into_iter().enumerate().sorted_by_key(first_byte);
        for (side, Legs { packed, copies, .. }) in sides {
            let mut writes = Vec::new();
            for legs in copies.chunk_by(|a, b| self.reads_for(a) == self.reads_for(b)).collect_vec()
            {
                let node = self.host_node(side, Stage::Receive, legs, Direction::Write);
                writes.push(self.push(Node { fed_by: self.reads_for(&legs[0]), ..node }));
            }
            let unpack = self.on_device(side, Stage::Receive, packed)?;
            match writes[..] {
                _ if unpack.commands.is_empty() => {}
                [only] => self.graph.nodes[only].append(unpack),
                _ => _ = self.push(Node { after: writes, ..unpack }),
            }
        }
        Some(())
    }

    /// Puts each side's first node in each queue behind the marks of its group.
    fn follow_marks(&mut self) {
        let (sides, nodes) = (self.request.sides, &mut self.graph.nodes);
        let marks = nodes.iter().take_while(|node| node.stage == Stage::Mark).count();
        let (marks, others) = nodes.split_at_mut(marks);
        let mut has_sent = vec![false; sides.len()];
        for node in others {
            let group = sides[node.side].group;
            let is_covered = match node.stage {
                Stage::LongSend => !node.behind.is_empty(),
                _ => has_sent[node.side],
            };
            if !is_covered {
                node.behind.extend(marks.iter().positions(|mark| sides[mark.side].group == group));
            }
            has_sent[node.side] |= node.stage == Stage::Send;
        }
    }

    /// Makes each node wait for the earlier nodes that read what it overwrites.
    fn follow_readers(&mut self) {
        let (request, nodes) = (self.request, &mut self.graph.nodes);
        if request.overwritten.is_empty() {
            return;
        }
        let bounds_by_space = |places: &Vec<Place>| {
            let mut spaces = BTreeMap::<u64, Range<usize>>::new();
            for place in places.iter().filter(|place| request.is_overwritten(place)) {
                let Buffer { space, base, .. } = request.buffers[place.buffer];
                let bytes = Rect { offset: base + place.rect.offset, ..place.rect }.bounds();
                let known = spaces.entry(space).or_insert(bytes.clone());
                *known = known.start.min(bytes.start)..known.end.max(bytes.end);
            }
            spaces
        };
        let bounds = nodes.iter().map(|node| node.places.each_ref().map(bounds_by_space));
        let bounds = bounds.collect_vec();
        for (index, [_, written]) in bounds.iter().enumerate() {
            let overlaps = |(space, read): (&u64, &Range<usize>)| {
                written
                    .get(space)
                    .is_some_and(|bytes| bytes.start < read.end && read.start < bytes.end)
            };
            let readers = bounds[..index].iter().positions(|[read, _]| read.iter().any(overlaps));
            let after = readers.chain(nodes[index].after.iter().copied());
            nodes[index].after = after.sorted().dedup().collect();
        }
    }
}
