//! The timeline: Chrome trace JSON, written as the work ends, so that little stays in memory.
//!
//! A "process" is a context, and its "threads" are its reads, writes, copies, kernels and maps.
//! Process 0 is the host, with its copies and a span for each transfer.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write as _};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once};
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::Step;
use crate::driver::info::DeviceInfo;
use crate::planner::route::Route;

const BUFFERED: usize = 64 << 10;

/// Apps that make contexts without end must not grow the record of tracks with them.
const MAX_TRACKS: usize = 4096;

const OPENING: &str = r#"{"traceEvents":[
{"ph":"M","pid":0,"name":"process_name","args":{"name":"host"}}"#;
const CLOSING: &str = "\n]}\n";

/// All engines that name one file share it, until the process ends.
static OPEN: Mutex<Vec<&'static Trace>> = Mutex::new(Vec::new());

pub struct Trace {
    path: PathBuf,
    epoch: Instant,
    state: Mutex<State>,
}

struct State {
    /// `None` after a write has failed.
    file: Option<File>,
    text: String,
    /// When each track's last span ended.
    tracks: FxHashMap<(u64, Step), Instant>,
}

/// A transfer, from its submission to its end.
pub struct TransferSpan<'a> {
    pub id: u64,
    pub operation: &'static str,
    pub route: Route,
    pub bytes: usize,
    pub submitted: Instant,
    pub began: Option<Instant>,
    pub error: Option<&'a Error>,
}

/// Shows as a JSON string.
struct Quoted<T>(T);

impl<T: fmt::Display> fmt::Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.to_string().chars().try_for_each(|letter| match letter {
            '"' | '\\' | '\0'..' ' => write!(f, "\\u{:04x}", letter as u32),
            _ => f.write_char(letter),
        })?;
        f.write_char('"')
    }
}

extern "C" fn flush_all() {
    // A forked child would write its parent's events a second time.
    if !crate::base::process::is_forked() {
        // A thread that the system has killed never releases its lock.
        let is_stuck = |trace: &Trace| {
            crate::base::process::threads_are_gone() && trace.state.try_lock().is_err()
        };
        lock(&OPEN).iter().filter(|trace| !is_stuck(trace)).for_each(|trace| trace.flush());
    }
}

impl Trace {
    pub fn open(path: &Path) -> Result<&'static Self> {
        let numbered =
            path.to_str().map(|text| text.replace("%p", &std::process::id().to_string()));
        let path = numbered.map_or_else(|| path.to_owned(), PathBuf::from);
        let (mut open, real) = (lock(&OPEN), path.canonicalize());
        if let Some(known) =
            open.iter().rfind(|known| real.as_ref().is_ok_and(|real| known.path == *real))
        {
            return Ok(known);
        }
        let create = || -> io::Result<Self> {
            let mut state = State {
                file: Some(File::create(&path)?),
                text: OPENING.into(),
                tracks: FxHashMap::default(),
            };
            state.write()?;
            Ok(Self { path: path.canonicalize()?, epoch: Instant::now(), state: Mutex::new(state) })
        };
        let refused =
            |error| Error::Invalid(format!("cannot write a trace to {}: {error}", path.display()));
        let trace = Box::leak(Box::new(create().map_err(refused)?));
        static HOOK: Once = Once::new();
        // SAFETY: `flush_all` takes no arguments, and uses only statics.
        #[allow(unsafe_code)]
        HOOK.call_once(|| _ = unsafe { libc::atexit(flush_all) });
        open.push(trace);
        Ok(trace)
    }

    fn micros(&self, time: Instant) -> f64 {
        time.saturating_duration_since(self.epoch).as_nanos() as f64 / 1e3
    }

    /// A step of a transfer that has just ended: on a device, or with `None` on the host.
    ///
    /// Spans of one track may not overlap, so one that was enqueued behind another starts where
    /// that ended, as it does on an in-order queue.
    pub fn step(
        &self,
        transfer: u64,
        device: Option<&DeviceInfo>,
        track: (u64, Step),
        enqueued: Instant,
    ) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let ((pid, step), State { text, tracks, .. }) = (track, &mut *state);
        let (tid, name) =
            (step as u8 + 1, ["read", "write", "copy", "kernel", "map"][step as usize]);
        let name = if device.is_some() { name } else { "host copy" };
        if tracks.len() == MAX_TRACKS {
            tracks.clear();
        }
        let last = tracks.insert(track, now).unwrap_or_else(|| {
            let head = format_args!(r#",{}{{"ph":"M","pid":{pid},"tid":{tid},"name":"#, '\n');
            let _ = write!(text, r#"{head}"thread_name","args":{{"name":"{name}"}}}}"#);
            if let Some(device) = device {
                let device = Quoted(device);
                let _ = write!(text, r#"{head}"process_name","args":{{"name":{device}}}}}"#);
            }
            enqueued
        });
        let (start, end, enqueued) =
            (self.micros(last.max(enqueued)), self.micros(now), self.micros(enqueued));
        let _ = write!(
            text,
            r#",{}{{"ph":"X","pid":{pid},"tid":{tid},"name":"{name}","ts":{start:.3},"dur":{:.3},"args":{{"transfer":{transfer},"enqueued":{enqueued:.3}}}}}"#,
            '\n',
            end - start
        );
        state.write_if_full();
    }

    pub fn transfer(
        &self,
        TransferSpan { id, operation, route, bytes, submitted, began, error }: TransferSpan<'_>,
    ) {
        let (mut state, now) = (lock(&self.state), Instant::now());
        let error = error.map_or("null".into(), |error| Quoted(error).to_string());
        let args = format!(r#""transfer":{id},"route":"{route}","bytes":{bytes},"error":{error}"#);
        let began = began.unwrap_or(now);
        for (phase, name, time, args) in [
            ('b', operation, submitted, &*args),
            ('b', "waiting", submitted, ""),
            ('e', "waiting", began, ""),
            ('e', operation, now, ""),
        ] {
            let _ = write!(
                state.text,
                r#",{}{{"ph":"{phase}","pid":0,"tid":0,"cat":"transfer","id":{id},"name":"{name}","ts":{:.3},"args":{{{args}}}}}"#,
                '\n',
                self.micros(time)
            );
        }
        state.write_if_full();
    }

    pub fn flush(&self) {
        lock(&self.state).write_or_give_up();
    }
}

impl State {
    /// Leaves the file whole, with its closing brackets where the next write begins.
    fn write(&mut self) -> io::Result<()> {
        let text = std::mem::take(&mut self.text) + CLOSING;
        let Some(file) = &mut self.file else { return Ok(()) };
        file.write_all(text.as_bytes())?;
        file.seek(SeekFrom::Current(-(CLOSING.len() as i64))).map(drop)
    }

    fn write_or_give_up(&mut self) {
        if let Err(error) = self.write() {
            log::warn!("the trace ends here: {error}");
            self.file = None;
        }
    }

    fn write_if_full(&mut self) {
        if self.text.len() > BUFFERED {
            self.write_or_give_up();
        }
    }
}
