//! Applies the rules to commands, and to the calls that ask after them.

use std::collections::BTreeSet;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::host_memory::Owners;
use crate::rules::{Action, consult, count, fails, setting};
use crate::{Raw, answer, host_memory, persona, pins, put};

/// Events that report failure. They are never freed, so that their addresses stay theirs.
static FAILED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// User events that keep commands back: until `release` if there is no queue, else until its flush.
static GATES: Mutex<Vec<(Option<usize>, usize)>> = Mutex::new(Vec::new());

/// Commands that may be unfinished: buffer, queue, whether it writes, event.
static USES: Mutex<Vec<(usize, usize, bool, usize)>> = Mutex::new(Vec::new());

fn open_gates(queue: Option<Raw>) {
    let queue = queue.map(|queue| queue as usize);
    let due: Vec<_> = GATES.lock().unwrap().extract_if(.., |gate| gate.0 == queue).collect();
    for (_, gate) in due {
        next!(clSetUserEventStatus(gate as Raw, CL_COMPLETE));
        next!(clReleaseEvent(gate as Raw));
    }
}

pub fn release() {
    open_gates(None);
}

pub fn queue_info(queue: Raw, what: u32) -> Raw {
    let mut value: Raw = null_mut();
    next!(clGetCommandQueueInfo(
        queue,
        what,
        size_of::<Raw>(),
        (&raw mut value).cast(),
        null_mut()
    ));
    value
}

pub fn event_info<T: Default>(event: Raw, what: u32) -> T {
    let mut value = T::default();
    next!(clGetEventInfo(event, what, size_of::<T>(), (&raw mut value).cast(), null_mut()));
    value
}

/// Counts a violation if a write meets another queue's unfinished command on the same buffer.
fn note_uses(queue: Raw, uses: &[(Raw, bool)], event: Raw) {
    let mut all = USES.lock().unwrap();
    let ended = |event| event_info::<i32>(event, CL_EVENT_COMMAND_EXECUTION_STATUS) <= 0;
    for (.., event) in all.extract_if(.., |old| ended(old.3 as Raw)) {
        next!(clReleaseEvent(event as Raw));
    }
    for &(mem, writes) in uses {
        let (mem, queue) = (mem as usize, queue as usize);
        if all.iter().any(|old| old.0 == mem && old.1 != queue && (old.2 || writes)) {
            count("violations", 1);
        }
        next!(clRetainEvent(event));
        all.push((mem, queue, writes, event as usize));
    }
}

pub struct Command<'a> {
    pub call: &'static str,
    pub queue: Raw,
    pub size: usize,
    /// Each buffer, and whether it is written.
    pub uses: &'a [(Raw, bool)],
    pub blocking: bool,
}

impl Command<'_> {
    /// `enqueue` is the real command, not blocking, for a wait list and an event.
    pub fn run(
        self,
        waits: u32,
        list: *const Raw,
        out: *mut Raw,
        enqueue: impl FnOnce(u32, *const Raw, *mut Raw) -> i32,
    ) -> i32 {
        let Self { call, queue, size, uses, blocking } = self;
        let action =
            consult(call, Some((persona::index_of(queue_info(queue, CL_QUEUE_DEVICE)), size)));
        if action == Some(Action::Fail) {
            return CL_OUT_OF_RESOURCES;
        }
        if call.ends_with("Rect") && setting("fussy").is_some() {
            count("fired", 1);
            return CL_INVALID_VALUE;
        }
        uses.iter().for_each(|used| crate::peers::check_acquired(used.0));
        let mut waits: Vec<_> = (0..waits as usize).map(|i| unsafe { *list.add(i) }).collect();
        let held = action == Some(Action::Hold);
        let gate = (held || setting("lazy").is_some()).then(|| {
            let gate = next!(clCreateUserEvent(queue_info(queue, CL_QUEUE_CONTEXT), null_mut()));
            waits.push(gate);
            count("deferred", (!held).into());
            gate
        });
        let (mut event, list) =
            (null_mut(), if waits.is_empty() { null() } else { waits.as_ptr() });
        let skipped = matches!(action, Some(Action::Late | Action::Drop))
            && !call.to_lowercase().contains("map");
        let code = match skipped {
            true => {
                next!(clEnqueueMarkerWithWaitList(queue, waits.len() as u32, list, &raw mut event))
            }
            false => enqueue(waits.len() as u32, list, &raw mut event),
        };
        GATES
            .lock()
            .unwrap()
            .extend(gate.map(|gate| ((!held).then_some(queue as usize), gate as usize)));
        if code != 0 {
            return code;
        }
        if setting("watch").is_some() {
            note_uses(queue, uses, event);
        }
        if action == Some(Action::Late) {
            next!(clRetainEvent(event));
            FAILED.lock().unwrap().insert(event as usize);
        }
        let code = if blocking { wait_unfailing(&[event]) } else { 0 };
        if out.is_null() {
            next!(clReleaseEvent(event));
        } else {
            count("events", 1);
            put(out, event);
        }
        code
    }
}

/// Defines and installs the commands that need nothing but the rules.
macro_rules! plain_commands {
    ($($name:ident($($arg:ident: $kind:ty),*) $(blocks $block:ident)? $(host $host:ident)? $(origin $origin:ident)? $(offset $offset:ident)? $(spans $($pointer:ident)+ = $span:expr,)? moves $size:expr, uses $uses:expr;)*) => {
        $(extern "C" fn $name(queue: Raw, $($arg: $kind,)* waits: u32, list: *const Raw, out: *mut Raw) -> i32 {
            let blocking = false $(|| $block != 0)?;
            $(let $block = 0;)?
            $(host_memory::touch(queue, $host as usize, $size);)?
            $(persona::note_level($origin);)?
            $(let $offset = persona::image_copy_offset(queue, $offset);)?
            let command = Command { call: stringify!($name), queue, size: $size, uses: &$uses, blocking };
            let used_pins: [Option<usize>; _] = [];
            $(
                // A driver checks the call's size before it looks at the pointer.
                let fits = |&(mem, _): &(Raw, bool)| command.size as u64 <= host_memory::mem_info(mem, CL_MEM_SIZE);
                let (owners, span) = (Owners::of_queue(queue), if command.uses.iter().all(fits) { $span } else { 0 });
                let has_rows = ["Rect", "Image"].iter().any(|end| stringify!($name).ends_with(end));
                if has_rows && ($(pins::refuses_rows(owners, $pointer as usize, span))||+) {
                    return CL_INVALID_VALUE;
                }
                $(let $pointer = pins::look_up(owners, $pointer as usize, span);)+
                let used_pins = [used_pins.as_slice(), &[$($pointer.1),+]].concat();
                $(let $pointer = $pointer.0 as _;)+
            )?
            command.run(waits, list, out, |waits, list, out| {
                let code = next!($name(queue, $($arg,)* waits, list, out));
                for &mem in used_pins.iter().flatten().filter(|_| code == 0) {
                    pins::note_command(mem, Owners::of_queue(queue), unsafe { *out });
                }
                code
            })
        })*

        fn install_plain(table: &mut cl_icd_dispatch) {
            $(table.$name = Some($name);)*
        }
    };
}

type Triple = *const usize;
type Bytes = *const std::ffi::c_void;

fn volume(region: Triple) -> usize {
    unsafe { *region.cast::<[usize; 3]>() }.iter().product()
}

/// The bytes from a host pointer to the end of a box. Its first axis counts pixels of `pixel` bytes.
fn span(origin: Triple, region: Triple, pixel: usize, row: usize, slice: usize) -> usize {
    let [[x, y, z], [width, height, depth]] =
        [origin, region].map(|at| unsafe { *at.cast::<[usize; 3]>() });
    let row = if row == 0 { width * pixel } else { row };
    let slice = if slice == 0 { row * height } else { slice };
    ((z + depth) * slice + (y + height) * row + (x + width) * pixel).saturating_sub(slice + row)
}

fn image_span(image: Raw, region: Triple, row: usize, slice: usize) -> usize {
    let mut pixel = 0usize;
    next!(clGetImageInfo(image, CL_IMAGE_ELEMENT_SIZE, 8, (&raw mut pixel).cast(), null_mut()));
    span([0; 3].as_ptr(), region, pixel, row, slice)
}

plain_commands! {
    clEnqueueReadBuffer(mem: Raw, block: u32, at: usize, len: usize, to: Raw)
        blocks block host to spans to = len, moves len, uses [(mem, false)];
    clEnqueueWriteBuffer(mem: Raw, block: u32, at: usize, len: usize, from: Bytes)
        blocks block host from spans from = len, moves len, uses [(mem, true)];
    clEnqueueCopyBuffer(src: Raw, dst: Raw, from: usize, to: usize, len: usize)
        moves len, uses [(src, false), (dst, true)];
    clEnqueueFillBuffer(mem: Raw, pattern: Bytes, width: usize, at: usize, len: usize)
        moves len, uses [(mem, true)];
    clEnqueueReadBufferRect(mem: Raw, block: u32, at: Triple, host_at: Triple, region: Triple,
        row: usize, slice: usize, host_row: usize, host_slice: usize, to: Raw)
        blocks block spans to = span(host_at, region, 1, host_row, host_slice),
        moves volume(region), uses [(mem, false)];
    clEnqueueWriteBufferRect(mem: Raw, block: u32, at: Triple, host_at: Triple, region: Triple,
        row: usize, slice: usize, host_row: usize, host_slice: usize, from: Bytes)
        blocks block spans from = span(host_at, region, 1, host_row, host_slice),
        moves volume(region), uses [(mem, true)];
    clEnqueueCopyBufferRect(src: Raw, dst: Raw, from: Triple, to: Triple, region: Triple,
        src_row: usize, src_slice: usize, dst_row: usize, dst_slice: usize)
        moves volume(region), uses [(src, false), (dst, true)];
    clEnqueueReadImage(mem: Raw, block: u32, at: Triple, region: Triple, row: usize, slice: usize, to: Raw)
        blocks block origin at spans to = image_span(mem, region, row, slice),
        moves volume(region), uses [(mem, false)];
    clEnqueueWriteImage(mem: Raw, block: u32, at: Triple, region: Triple, row: usize, slice: usize, from: Bytes)
        blocks block origin at spans from = image_span(mem, region, row, slice),
        moves volume(region), uses [(mem, true)];
    clEnqueueCopyImageToBuffer(src: Raw, dst: Raw, from: Triple, region: Triple, to: usize)
        origin from offset to moves volume(region), uses [(src, false), (dst, true)];
    clEnqueueCopyBufferToImage(src: Raw, dst: Raw, from: usize, to: Triple, region: Triple)
        origin to offset from moves volume(region), uses [(src, false), (dst, true)];
    clEnqueueNDRangeKernel(kernel: Raw, dimensions: u32, at: Triple, global: Triple, local: Triple)
        moves 0, uses [];
    clEnqueueMigrateMemObjects(mems: u32, which: *const Raw, flags: u64) moves 0, uses [];
    clEnqueueSVMMemcpy(block: u32, to: Raw, from: Bytes, len: usize)
        blocks block spans to from = len, moves len, uses [];
    clEnqueueMarkerWithWaitList() moves 0, uses [];
    clEnqueueBarrierWithWaitList() moves 0, uses [];
}

extern "C" fn map(
    queue: Raw,
    mem: Raw,
    block: u32,
    flags: u64,
    at: usize,
    len: usize,
    waits: u32,
    list: *const Raw,
    out: *mut Raw,
    code: *mut i32,
) -> Raw {
    let (mut start, uses) = (null_mut(), &[(mem, flags != CL_MAP_READ)]);
    let command =
        Command { call: "clEnqueueMapBuffer", queue, size: len, uses, blocking: block != 0 };
    let outcome = command.run(waits, list, out, |waits, list, out| {
        let mut code = 0;
        if let Some(host) = persona::shadowed(mem) {
            start = host.wrapping_byte_add(at);
            persona::note_map(start, (flags != CL_MAP_READ).then_some((at, len)));
            code = next!(clEnqueueReadBuffer(queue, mem, 0, at, len, start, waits, list, out));
        } else {
            start = next!(clEnqueueMapBuffer(
                queue,
                mem,
                0,
                flags,
                at,
                len,
                waits,
                list,
                out,
                &raw mut code
            ));
        }
        count("maps", (code == 0).into());
        host_memory::note_mapped(queue, mem, start, len);
        pins::note_mapped(mem, true);
        code
    });
    put(code, outcome);
    start
}

extern "C" fn unmap(
    queue: Raw,
    mem: Raw,
    start: Raw,
    waits: u32,
    list: *const Raw,
    out: *mut Raw,
) -> i32 {
    let command =
        Command { call: "clEnqueueUnmapMemObject", queue, size: 0, uses: &[], blocking: false };
    command.run(waits, list, out, |waits, list, out| {
        count("maps", -1);
        host_memory::note_unmapped(queue, start);
        pins::note_mapped(mem, false);
        match persona::shadowed(mem).map(|_| persona::take_map(start)) {
            None => next!(clEnqueueUnmapMemObject(queue, mem, start, waits, list, out)),
            Some(None) => next!(clEnqueueMarkerWithWaitList(queue, waits, list, out)),
            Some(Some((at, len))) => {
                next!(clEnqueueWriteBuffer(queue, mem, 0, at, len, start, waits, list, out))
            }
        }
    })
}

extern "C" fn flush(queue: Raw) -> i32 {
    if fails("clFlush") {
        return CL_OUT_OF_RESOURCES;
    }
    open_gates(Some(queue));
    next!(clFlush(queue))
}

extern "C" fn finish(queue: Raw) -> i32 {
    if fails("clFinish") {
        return CL_OUT_OF_RESOURCES;
    }
    open_gates(Some(queue));
    next!(clFinish(queue))
}

fn wait_unfailing(events: &[Raw]) -> i32 {
    for &event in events {
        let queue = event_info::<usize>(event, CL_EVENT_COMMAND_QUEUE) as Raw;
        open_gates(Some(queue));
    }
    let code = next!(clWaitForEvents(events.len() as u32, events.as_ptr()));
    let failed = events.iter().any(|&event| FAILED.lock().unwrap().contains(&(event as usize)));
    if failed { CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST } else { code }
}

extern "C" fn wait(events: u32, list: *const Raw) -> i32 {
    if fails("clWaitForEvents") {
        return CL_OUT_OF_RESOURCES;
    }
    wait_unfailing(unsafe { std::slice::from_raw_parts(list, events as usize) })
}

extern "C" fn get_event_info(event: Raw, what: u32, room: usize, to: Raw, size: *mut usize) -> i32 {
    if what == CL_EVENT_COMMAND_EXECUTION_STATUS {
        // Polling calls this without end, so the rules see it only under the setting `status`.
        if setting("status").is_some() && fails("clGetEventInfo") {
            return CL_OUT_OF_RESOURCES;
        }
        if FAILED.lock().unwrap().contains(&(event as usize)) && event_info::<i32>(event, what) == 0
        {
            return answer(&CL_OUT_OF_RESOURCES.to_ne_bytes(), room, to, size);
        }
    }
    next!(clGetEventInfo(event, what, room, to, size))
}

pub fn install(table: &mut cl_icd_dispatch) {
    install_plain(table);
    table.clEnqueueMapBuffer = Some(map);
    table.clEnqueueUnmapMemObject = Some(unmap);
    table.clFlush = Some(flush);
    table.clFinish = Some(finish);
    table.clWaitForEvents = Some(wait);
    table.clGetEventInfo = Some(get_event_info);
}
