//! Runs a program so that whoever started us sees it, and not us: its signals and the way it ends.
#![allow(unsafe_code)]

use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::ptr::null_mut;
use std::{io, iter};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// Waits for the program, and sends it the signals that other processes send us.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: the sets are plain data, and the calls between fork and exec are safe there.
    let awaited = unsafe {
        let (mut awaited, mut before) = (zeroed(), zeroed());
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCHLD] {
            libc::sigaddset(&raw mut awaited, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const awaited, &raw mut before);
        // If our parent ignores this one, the program's exit status would be lost.
        libc::signal(SIGCHLD, libc::SIG_DFL);
        // The program's orphans become our children, which tells us whether any outlive it.
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
        command.pre_exec(move || {
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, null_mut());
            // We cannot pass on a SIGKILL, so the kernel does.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
        awaited
    };
    let child = command.spawn()?.id() as i32;
    loop {
        while let (ended @ 1.., status) = reap() {
            if ended == child {
                return Ok(status);
            }
        }
        // SAFETY: `info` is plain data, and the child has not been reaped, so its number is still its own.
        unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let signal = libc::sigwaitinfo(&raw const awaited, &raw mut info);
            // The terminal's signals come from the kernel, and have reached the program already.
            if signal > 0 && info.si_code <= libc::SI_USER && info.si_pid() != child {
                libc::kill(child, signal);
            }
        }
    }
}

/// Whether any process that the program has started is still running.
pub fn has_left_processes() -> bool {
    iter::repeat_with(|| reap().0).find(|&ended| ended <= 0) == Some(0)
}

/// The number and status of a child that has ended. The number is 0 if all still run, and -1 if there
/// are none.
fn reap() -> (i32, ExitStatus) {
    let mut status = 0;
    // SAFETY: it writes one integer.
    let ended = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    (ended, ExitStatus::from_raw(status))
}

/// Gives the program's exit code, or dies of the signal that it died of.
pub fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // SAFETY: these calls take plain data, and only end the process.
    unsafe {
        // A core dump of ours would replace the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        let mut only = zeroed();
        libc::sigaddset(&raw mut only, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const only, null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
