//! Like LLVM, the compiler makes statics in its first build. An exit destroys those before it runs any
//! older handler, and a build that is still running then crashes.

use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

static RUNNING: AtomicUsize = AtomicUsize::new(0);

pub struct Build(());

impl Build {
    pub fn begin() -> Self {
        extern "C" fn destroy_statics() {
            assert_eq!(RUNNING.load(SeqCst), 0, "the compiler was torn down under a build");
        }
        static STATICS: Once = Once::new();
        STATICS.call_once(|| _ = unsafe { libc::atexit(destroy_statics) });
        RUNNING.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for Build {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, SeqCst);
    }
}
