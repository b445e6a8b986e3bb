//! Streams, events and commands. A command runs only when something behind it is asked after.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use crate::kernels::Launch;
use crate::memory::Kind;
use crate::{State, direction_is};

#[derive(Clone, Copy)]
struct Copy {
    /// Each an address, and whether it is a device's.
    ends: [(usize, bool); 2],
    len: usize,
    /// The two GPUs, if they differ.
    between: Option<(i32, i32)>,
}

#[derive(Clone)]
enum Work {
    Copy(Copy),
    Kernel(Launch),
    /// For that many commands of that stream.
    Wait(usize, usize),
}

#[derive(Clone)]
struct Command {
    work: Work,
    fails: bool,
    held: bool,
}

#[derive(Default)]
struct Stream {
    context: usize,
    /// Nobody made it, and nobody destroys it.
    is_default: bool,
    waiting: VecDeque<Command>,
    done: usize,
    /// How many commands were done before one failed.
    failed_after: Option<usize>,
}

#[derive(Default)]
pub struct Streams {
    /// A context's default stream goes by the context's handle, and a thread's by that and its number.
    streams: BTreeMap<usize, Stream>,
    /// Each event's context, its stream, and how many of that stream's commands precede it.
    events: BTreeMap<usize, (usize, usize, usize)>,
}

impl Streams {
    fn made(&self) -> impl Iterator<Item = usize> {
        let streams = self.streams.iter().filter(|(_, stream)| !stream.is_default);
        streams.map(|(_, stream)| stream.context).chain(self.events.values().map(|event| event.0))
    }

    pub fn live(&self) -> usize {
        self.made().count()
    }

    pub fn mend(&mut self) {
        for stream in self.streams.values_mut() {
            stream.failed_after = None;
            stream.waiting.iter_mut().for_each(|command| command.held = false);
        }
    }

    pub fn any_in(&self, context: usize) -> bool {
        self.made().any(|owner| owner == context)
    }

    pub fn any_uses(&self, addresses: Range<usize>) -> bool {
        let mut commands = self.streams.values().flat_map(|stream| &stream.waiting);
        commands.any(|command| match &command.work {
            Work::Copy(copy) => copy.ends.iter().any(|end| addresses.contains(&end.0)),
            Work::Kernel(launch) => launch.pointers().any(|pointer| addresses.contains(&pointer)),
            Work::Wait(..) => false,
        })
    }

    fn has_failed_before(&self, stream: usize, count: usize) -> bool {
        let failed_after = self.streams.get(&stream).and_then(|stream| stream.failed_after);
        failed_after.is_some_and(|done| done < count)
    }
}

impl State {
    /// A stream of the current context.
    fn stream(&mut self, handle: usize) -> (usize, &mut Stream) {
        let context = self.contexts.current();
        let (is_default, handle) = match handle {
            0 => (true, context),
            2 => (true, context | (unsafe { libc::gettid() } as usize) << 32),
            _ => (false, handle),
        };
        if is_default {
            let stream = Stream { context, is_default, ..Stream::default() };
            self.streams.streams.entry(handle).or_insert(stream);
        }
        let stream = self.streams.streams.get_mut(&handle).expect("the stream is alive");
        assert_eq!(stream.context, context, "the stream's context is current");
        (handle, stream)
    }

    pub fn enqueue(
        &mut self,
        stream: usize,
        ends: [(usize, bool); 2],
        len: usize,
        between: Option<(i32, i32)>,
    ) {
        if ends.iter().any(|&(address, device)| !device && self.memory.find(address).is_none()) {
            self.count("unpinned");
        }
        self.push(stream, Work::Copy(Copy { ends, len, between }));
    }

    pub fn launch(&mut self, stream: usize, launch: Launch) {
        self.push(stream, Work::Kernel(launch));
    }

    fn push(&mut self, stream: usize, work: Work) {
        let [fails, held] = ["late", "hold"].map(|kind| self.is_due(kind));
        if fails || held {
            self.count("fired");
        }
        self.stream(stream).1.waiting.push_back(Command { work, fails, held });
    }

    fn create_stream(&mut self) -> usize {
        let (handle, context) = (self.handle(), self.contexts.current());
        self.streams.streams.insert(handle, Stream { context, ..Stream::default() });
        handle
    }

    /// Runs a stream's commands until `count` are done, and says whether it got there.
    fn run(&mut self, handle: usize, count: usize) -> bool {
        while let Some(stream) =
            self.streams.streams.get(&handle).filter(|stream| stream.done < count)
        {
            let Some(Command { work, mut fails, held }) = stream.waiting.front().cloned() else {
                break;
            };
            let gpu = self.contexts.gpu(stream.context);
            let has_run = match work {
                _ if held => false,
                _ if fails => true,
                Work::Copy(copy) => self.copy(copy, gpu),
                Work::Kernel(launch) => {
                    launch.run(&self.memory, gpu);
                    true
                }
                Work::Wait(other, count) => {
                    let has_passed = self.run(other, count);
                    fails = self.streams.has_failed_before(other, count);
                    has_passed
                }
            };
            if !has_run {
                return false;
            }
            let stream = self.streams.streams.get_mut(&handle).unwrap();
            stream.waiting.pop_front();
            stream.failed_after = stream.failed_after.or(fails.then_some(stream.done));
            stream.done += 1;
        }
        true
    }

    /// Says whether the copy has ended.
    fn copy(&mut self, Copy { ends, len, between }: Copy, gpu: i32) -> bool {
        let faulty = |fault| between.is_some_and(|(from, to)| direction_is(fault, from, to));
        if ["hangs", "drops", "slow"].into_iter().any(faulty) {
            self.count("fired");
        }
        if faulty("hangs") {
            return false;
        }
        let [from, to] =
            ends.map(
                |(address, device)| {
                    if device { self.memory.resolve(address, len, gpu) } else { address }
                },
            );
        if faulty("slow") {
            std::thread::sleep(Duration::from_millis(1 + 20 * (len as u64 >> 20)));
        }
        if !(ends[0].1 && ends[1].1) && crate::is_set("slow-link") {
            std::thread::sleep(Duration::from_millis(5 * (len as u64 >> 20)));
        }
        if ends[0].1 && ends[1].1 && len >= 1 << 20 && crate::is_set("slow-copies") {
            std::thread::sleep(Duration::from_millis(150));
        }
        if !faulty("drops") {
            unsafe { (to as *mut u8).copy_from(from as *const u8, len) };
        }
        true
    }
}

driver! {
    fn cuStreamCreate(state, stream: *mut usize, _flags: u32) { *stream = state.create_stream() }
    fn cuStreamCreateWithPriority(state, stream: *mut usize, _flags: u32, priority: i32) {
        assert_eq!(priority, -5, "a stream that packs must go ahead of the app's kernels");
        *stream = state.create_stream();
    }
    fn cuCtxGetStreamPriorityRange(_state, least: *mut i32, greatest: *mut i32) { (*least, *greatest) = (0, -5) }
    fn cuStreamWaitEvent(state, stream: usize, event: usize, _flags: u32) {
        let (_, other, count) = state.streams.events[&event];
        state.stream(stream).1.waiting.push_back(Command { work: Work::Wait(other, count), fails: false, held: false });
    }
    fn cuStreamDestroy_v2(state, stream: usize) {
        let is_wait = |command: &Command| matches!(command.work, Work::Wait(..));
        assert!(state.stream(stream).1.waiting.iter().all(is_wait), "its commands have ended");
        state.streams.streams.remove(&stream);
    }
    fn cuStreamGetCtx(state, stream: usize, context: *mut usize) { *context = state.streams.streams[&stream].context }
    fn cuStreamSynchronize(state, stream: usize) {
        let stream = state.stream(stream).0;
        assert!(state.run(stream, usize::MAX), "this would block for ever");
    }
    fn cuCtxSynchronize(state) {
        let (context, streams) = (state.contexts.current(), state.streams.streams.iter());
        let own: Vec<_> = streams.filter(|(_, stream)| stream.context == context).map(|(&handle, _)| handle).collect();
        assert!(own.into_iter().all(|stream| state.run(stream, usize::MAX)), "this would block for ever");
    }
    fn cuEventCreate(state, event: *mut usize, _flags: u32) {
        *event = state.handle();
        state.streams.events.insert(*event, (state.contexts.current(), 0, 0));
    }
    fn cuEventDestroy_v2(state, event: usize) { state.streams.events.remove(&event).expect("the event is alive"); }
    fn cuEventRecord(state, event: usize, stream: usize) {
        let (handle, stream) = state.stream(stream);
        let recorded = (stream.context, handle, stream.done + stream.waiting.len());
        assert_eq!(state.streams.events.insert(event, recorded).unwrap().0, recorded.0, "one context has both");
    }
    fn cuEventQuery(state, event: usize) {
        let (_, stream, count) = state.streams.events[&event];
        if !state.run(stream, count) {
            return 600;
        }
        if state.streams.has_failed_before(stream, count) {
            return crate::OUT_OF_MEMORY;
        }
    }

    fn cuMemcpyHtoDAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        state.enqueue(stream, [(from, false), (to, true)], len, None);
    }
    fn cuMemcpyDtoHAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        state.enqueue(stream, [(from, true), (to, false)], len, None);
    }
    fn cuMemcpyDtoDAsync_v2(state, to: usize, from: usize, len: usize, stream: usize) {
        let (own, [src, dst]) = (state.contexts.current(), [from, to].map(|end| state.memory.find(end).unwrap().1));
        // Mapped memory of another context needs only `cuMemSetAccess`, which the copy checks when it runs.
        assert!(src.context == own && (dst.context == own || matches!(dst.kind, Kind::Shared(_))));
        let gpus = (state.contexts.gpu(own), state.contexts.gpu(dst.context));
        if gpus.0 != gpus.1 {
            state.count(if state.contexts.is_primary(own) { "direct" } else { "probing" });
        }
        state.enqueue(stream, [(from, true), (to, true)], len, (gpus.0 != gpus.1).then_some(gpus));
    }
    fn cuMemcpyPeerAsync(state, to: usize, to_context: usize, from: usize, from_context: usize, len: usize, stream: usize) {
        assert_eq!([from, to].map(|end| state.memory.find(end).unwrap().1.context), [from_context, to_context]);
        let gpus = (state.contexts.gpu(from_context), state.contexts.gpu(to_context));
        if gpus.0 != gpus.1 {
            // The real driver would stage it, silently and slowly.
            assert!(state.contexts.access.contains(&(from_context, to_context)), "access is enabled this way");
            state.count(if state.contexts.is_primary(from_context) { "direct" } else { "probing" });
        }
        state.enqueue(stream, [(from, true), (to, true)], len, (gpus.0 != gpus.1).then_some(gpus));
    }
    fn cuMemPrefetchAsync(state, address: usize, _len: usize, _gpu: i32, stream: usize) {
        state.stream(stream);
        assert!(state.memory.find(address).unwrap().1.kind == Kind::Managed);
    }
}
