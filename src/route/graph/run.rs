//! One run of a graph. It enqueues each node as soon as that may run, and asks the drivers about a node
//! only when something depends on the answer.

use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Instant;

use smallvec::SmallVec;

use super::staging::StagingSet;
use super::{CommandGraph, is_opening};
use crate::base::error::{Error, Result};
use crate::base::sync::poll_again;
use crate::driver::Pending;
use crate::driver::opencl::{Commands, Event, Queue, QueueRole};
use crate::memory::lock::{BufferLock, LockMode};
use crate::planner::graph::{Command, Node, Stage};
use crate::route::app_queues::{AppQueues, Commitment, Standing};
use crate::route::task::{CountGuard, Task};

/// The engine's queues that a run has taken for one side, for reading and for writing.
type OwnQueues = [OnceLock<Arc<Queue>>; 2];

#[expect(
    clippy::large_enum_variant,
    reason = "a box would be allocated for each node of each step"
)]
enum State<'a> {
    /// It may have asked for its locks, for the queue with this ID.
    Waiting(Option<(BufferLock<'a>, u64)>),
    Enqueued(Enqueued<'a>),
    Ended,
}

struct Enqueued<'a> {
    // Fields drop in this order, and dropping the commands waits for them.
    commands: Commands<'a>,
    _lock: Option<BufferLock<'a>>,
    _writing: Option<CountGuard<'a>>,
    /// Whether it may be behind the app's work, which can take any time.
    follows_app: bool,
    /// Whether a waiting node needs it to end.
    is_awaited: bool,
    began: Option<Instant>,
}

struct Run<'a> {
    graph: &'a CommandGraph,
    task: &'a Task,
    /// It is `None` if the job has waited for the app's work before it began.
    app: Option<&'a AppQueues>,
    own_queues: &'a [OwnQueues],
    // Fields drop in this order, so the commands end before their staging memory is given back.
    states: SmallVec<[State<'a>; 4]>,
    staging: Option<StagingSet<'a>>,
    /// The enqueued nodes that have not been seen to end, in the order enqueued.
    in_flight: SmallVec<[usize; 8]>,
    waiting_count: usize,
    is_first_poll: bool,
    has_passed_app: bool,
    outcome: Result<()>,
}

impl CommandGraph {
    pub async fn run(&self, task: &Task) -> Result<()> {
        let own_queues: SmallVec<[OwnQueues; 2]> =
            self.bindings.sides.iter().map(|_| OwnQueues::default()).collect();
        let mut run = Run {
            graph: self,
            task,
            app: task.app_queues.as_ref(),
            own_queues: &own_queues,
            states: self.graph.nodes.iter().map(|_| State::Waiting(None)).collect(),
            staging: None,
            in_flight: SmallVec::new(),
            waiting_count: self.graph.nodes.len(),
            is_first_poll: true,
            has_passed_app: task.app_queues.is_none(),
            outcome: Ok(()),
        };
        poll_fn(|context| if run.advance() { Poll::Ready(()) } else { poll_again(context) }).await;
        run.outcome
    }
}

impl<'a> Run<'a> {
    fn node(&self, index: usize) -> &'a Node {
        &self.graph.graph.nodes[index]
    }

    /// Says whether the run has ended.
    fn advance(&mut self) -> bool {
        loop {
            if self.waiting_count > 0 {
                let enqueued = self.task.check_cancelled().and_then(|()| self.enqueue_ready());
                self.note(enqueued);
            }
            // The caller of `start` is not kept waiting for answers that would all be no.
            let has_just_started = std::mem::take(&mut self.is_first_poll) && self.app.is_some();
            if self.in_flight.is_empty() {
                return self.waiting_count == 0;
            }
            if self.try_detach() || has_just_started || !self.poll_nodes() {
                return false;
            }
        }
    }

    /// After a failure, nothing more is enqueued.
    fn note(&mut self, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        if matches!(self.outcome, Ok(()) | Err(Error::Cancelled)) {
            self.outcome = Err(error);
        }
        self.task.note_failure();
        self.waiting_count = 0;
        for state in self.states.iter_mut().filter(|state| matches!(state, State::Waiting(_))) {
            *state = State::Ended;
        }
    }

    fn enqueue_ready(&mut self) -> Result<()> {
        let mut standing = self.app.map(AppQueues::standing);
        for index in 0..self.states.len() {
            if matches!(self.states[index], State::Waiting(_))
                && let Some((queue, follows_app)) =
                    self.queue_for(index, standing.as_deref_mut())?
                && self.may_enqueue(index, queue)?
            {
                self.enqueue(index, queue, follows_app)?;
            }
        }
        Ok(())
    }

    /// The node's queue, and whether the node may wait there for the app's work. It is `None` if the host
    /// has to wait for that work first.
    fn queue_for(
        &mut self,
        index: usize,
        standing: Option<&mut Standing>,
    ) -> Result<Option<(&'a Queue, bool)>> {
        let &Node { side, stage, .. } = self.node(index);
        let buffer = self.graph.bindings.sides[side].0.opencl().expect("a side is in a context");
        let required = buffer.required_queue().map(|queue| &**queue);
        if let Some((app, standing)) = self.app.zip(standing) {
            let is_quick = !self.graph.is_long() || required.is_some();
            match stage {
                _ if standing.is_closed => {}
                Stage::LongSend if required.is_none() => {
                    return Ok(Some((self.own_queue(side, QueueRole::Gated)?, true)));
                }
                Stage::Receive if standing.commitment == Commitment::None || !is_quick => {}
                _ => return Ok(Some((&app.homes.queues[side], true))),
            }
            if !self.check_app(app, standing)? {
                return Ok(None);
            }
        }
        let role = if stage == Stage::Receive { QueueRole::Write } else { QueueRole::Read };
        Ok(Some(match required {
            Some(queue) => (queue, true),
            None => (self.own_queue(side, role)?, false),
        }))
    }

    fn own_queue(&self, side: usize, role: QueueRole) -> Result<&'a Queue> {
        let taken = &self.own_queues[side][usize::from(role == QueueRole::Write)];
        if let Some(queue) = taken.get() {
            return Ok(queue);
        }
        let context = self.graph.context(side);
        let queue = match role {
            QueueRole::Gated => context.queue(role),
            _ => self.task.queue_in(context, role),
        }?;
        Ok(taken.get_or_init(|| queue))
    }

    /// Whether the app's earlier work is known to have ended in all its queues.
    fn check_app(&mut self, app: &AppQueues, standing: &mut Standing) -> Result<bool> {
        // A join usually follows the start at once, and needs no markers.
        if self.has_passed_app || self.is_first_poll {
            return Ok(self.has_passed_app);
        }
        self.has_passed_app = if standing.is_closed || self.graph.needs_markers {
            app.have_markers_passed(standing)?
        } else {
            let nodes = self.graph.graph.nodes.iter().enumerate();
            let opening = nodes.filter(|(_, node)| is_opening(node.stage));
            self.have_ended(opening.map(|(index, _)| index), None)
        };
        Ok(self.has_passed_app)
    }

    /// Whether the nodes have ended, or are ahead in `queue`. The others are polled from now on.
    fn have_ended(&mut self, nodes: impl Iterator<Item = usize>, queue: Option<&Queue>) -> bool {
        let mut have_ended = true;
        for index in nodes {
            match &mut self.states[index] {
                State::Ended => {}
                State::Enqueued(node)
                    if queue.is_some_and(|q| q.id == node.commands.queue().id) => {}
                State::Enqueued(node) => (node.is_awaited, have_ended) = (true, false),
                State::Waiting(_) => have_ended = false,
            }
        }
        have_ended
    }

    /// Whether the node has all that it waits for: other nodes, staging memory, and locks.
    fn may_enqueue(&mut self, index: usize, queue: &Queue) -> Result<bool> {
        let (graph, node) = (self.graph, self.node(index));
        let is_waiting = |&other: &usize| matches!(self.states[other], State::Waiting(_));
        if node.behind.iter().any(is_waiting)
            || !self.have_ended(node.fed_by.iter().copied(), None)
            || !self.have_ended(node.after.iter().copied(), Some(queue))
        {
            return Ok(false);
        }
        if self.staging.is_none()
            && node.commands.iter().any(|one| matches!(one, Command::Host(..)))
        {
            self.staging = graph.staging.as_ref().and_then(|staging| staging.take());
            if self.staging.is_none() {
                return Ok(false);
            }
        }
        let State::Waiting(request) = &mut self.states[index] else { return Ok(false) };
        if !graph.needs_locks {
            return Ok(true);
        }
        let mode = match node.stage {
            Stage::Receive => LockMode::Write(queue.id),
            _ => LockMode::ReadIn(queue.id),
        };
        let buffers = graph.nodes[index].locked.iter().map(|&at| &graph.bindings.buffers[at]);
        request.take_if(|(_, queue_id)| *queue_id != queue.id);
        let ask = || (BufferLock::request(buffers.map(|one| one.lock_request(mode))), queue.id);
        request.get_or_insert_with(ask).0.is_granted()
    }

    fn enqueue(&mut self, index: usize, queue: &'a Queue, follows_app: bool) -> Result<()> {
        let node = self.node(index);
        let _writing = (node.stage == Stage::Receive).then(|| self.task.writing()).transpose()?;
        if !node.behind.is_empty() {
            queue
                .follow(node.behind.iter().filter_map(|&other| self.event_beside(other, queue)))?;
        }
        let (mut commands, began) = (Commands::new(queue), self.task.now());
        let staging = self.staging.as_ref().map(|set| set.span);
        let outcome = self.graph.enqueue(index, &mut commands, staging);
        // The app flushes its own queue soon, and so does the first poll.
        let is_last = node.stage == Stage::Receive && queue.is_app_owned;
        if !(is_last && queue.info().quirks.starts_unflushed && self.graph.is_alone(node.side)) {
            commands.flush();
        }
        let _lock = match &mut self.states[index] {
            State::Waiting(request) => request.take().map(|(lock, _)| lock),
            _ => None,
        };
        // Other work may be waiting for the locks.
        let is_awaited = self.graph.needs_locks;
        self.states[index] =
            State::Enqueued(Enqueued { commands, _lock, _writing, follows_app, is_awaited, began });
        self.in_flight.push(index);
        self.waiting_count -= 1;
        self.task.step();
        outcome
    }

    /// The event of a node that is under way in another queue than `queue`.
    fn event_beside(&self, index: usize, queue: &Queue) -> Option<&Event> {
        let State::Enqueued(Enqueued { commands, .. }) = &self.states[index] else { return None };
        commands.last_event().filter(|_| commands.queue().id != queue.id)
    }

    /// Polls the first node of each queue that something waits for, and says whether any has ended.
    fn poll_nodes(&mut self) -> bool {
        // Locks must be released as soon as they can be, which a thread that blocks could not do.
        let may_block = self.app.is_some_and(AppQueues::may_block) && !self.graph.needs_locks;
        let is_ending = self.waiting_count == 0;
        let is_tail = self.app.is_some_and(|app| app.detachment().is_some());
        let (mut busy_queues, mut position) = (SmallVec::<[u64; 4]>::new(), 0);
        while let Some(&index) = self.in_flight.get(position) {
            position += 1;
            let State::Enqueued(node) = &mut self.states[index] else { continue };
            let queue = node.commands.queue();
            if !(node.is_awaited || is_ending) || busy_queues.contains(&queue.id) {
                continue;
            }
            let blocks =
                may_block && node.follows_app && (is_ending || self.graph.blocks_for_reads);
            let polled = if is_tail && node.commands.are_known_to_have_succeeded() {
                Some(Ok(()))
            } else if blocks {
                Some(node.commands.finish())
            } else {
                node.commands.poll()
            };
            let Some(outcome) = polled else {
                if !node.follows_app {
                    self.task.note_awaited_device(queue.info());
                }
                busy_queues.push(queue.id);
                continue;
            };
            self.task.trace(node.began, Some(queue.info()), || node.commands.step());
            self.states[index] = State::Ended;
            self.in_flight.remove(position - 1);
            self.task.add_bytes(outcome.as_ref().map_or(0, |()| self.node(index).bytes()));
            self.task.step();
            self.note(outcome);
            return true;
        }
        false
    }

    /// Leaves the rest of the run to the app's queues, if the caller need not wait for it.
    fn try_detach(&mut self) -> bool {
        let Some(app) =
            self.app.filter(|app| self.waiting_count == 0 && app.detachment().is_none())
        else {
            return false;
        };
        let standing = app.standing();
        let may_detach = match self.outcome {
            Ok(()) if standing.commitment == Commitment::Joins && !standing.is_closed => {
                let tied = self.tie_to_app(app);
                self.note(tied);
                self.outcome.is_ok()
            }
            // Its reads cannot be recalled, and may be behind work that waits for the caller.
            Err(Error::Cancelled) => !self.task.has_written(),
            _ => false,
        };
        if may_detach {
            app.detach(self.outcome.clone());
        }
        may_detach
    }

    /// Puts the later work of each of the app's queues behind the writes in the other queues of its group.
    fn tie_to_app(&self, app: &AppQueues) -> Result<()> {
        let sides = &self.graph.bindings.sides;
        for (home, (_, group)) in app.homes.queues.iter().zip(sides) {
            let mut last_writes = SmallVec::<[(u64, &Event); 4]>::new();
            for &index in self.in_flight.iter().rev() {
                let (node, State::Enqueued(enqueued)) = (self.node(index), &self.states[index])
                else {
                    continue;
                };
                let queue = enqueued.commands.queue().id;
                if node.stage == Stage::Receive
                    && sides[node.side].1 == *group
                    && last_writes.iter().all(|&(known, _)| known != queue)
                {
                    last_writes.extend(self.event_beside(index, home).map(|event| (queue, event)));
                }
            }
            home.follow(last_writes.iter().map(|&(_, event)| event))?;
        }
        Ok(())
    }
}
