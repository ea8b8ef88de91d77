//! Says so when a fiber overflows its stack. Any other `SIGSEGV` goes where it went before.
#![allow(unsafe_code)]

use super::stack::Bounds;
use corosensei::stack::DefaultStack;
use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV, c_int, c_void, siginfo_t};
use std::cell::OnceCell;
use std::io::{self, Write};
use std::mem::{transmute, zeroed};
use std::ptr::{null, null_mut};
use std::sync::{Once, OnceLock};

const SIGNAL_STACK_BYTES: usize = 64 << 10;

type Handler = extern "C" fn(c_int, *mut siginfo_t, *mut c_void);

/// What the signal handler needs. It is set before that is installed.
struct Installed {
    previous: libc::sigaction,
    running: fn() -> Option<Bounds>,
    guard_bytes: usize,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

thread_local! {
    static SIGNAL_STACK: OnceCell<Option<SignalStack>> = const { OnceCell::new() };
}

/// From now on, an overflow on this thread of the stack that `running` gives is reported.
pub(super) fn report_on_this_thread(running: fn() -> Option<Bounds>) -> io::Result<()> {
    static INSTALL: Once = Once::new();
    crate::fork::between_forks(|| INSTALL.call_once(|| install(running)));
    SIGNAL_STACK.with(|cell| {
        if cell.get().is_none() {
            let _ = cell.set(SignalStack::unless_there_is_one()?);
        }
        Ok(())
    })
}

fn install(running: fn() -> Option<Bounds>) {
    // SAFETY: zeroes are a valid action, and `on_fault` does only what a signal handler may.
    unsafe {
        let mut previous = zeroed();
        libc::sigaction(SIGSEGV, null(), &mut previous);
        INSTALLED.get_or_init(|| Installed {
            previous,
            running,
            guard_bytes: rustix::param::page_size(),
        });
        // The previous handler keeps its mask and flags.
        let mut action = previous;
        action.sa_sigaction = on_fault as Handler as usize;
        action.sa_flags |= SA_SIGINFO | SA_ONSTACK;
        libc::sigaction(SIGSEGV, &action, null_mut());
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(Installed { previous, running, guard_bytes }) = INSTALLED.get() else { return };
    // SAFETY: the kernel filled `info` in. It has an address unless a process sent the signal.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr().addr()) };
    if let (Some(address), Some(stack)) = (address, running())
        && (stack.floor - guard_bytes..stack.floor).contains(&address)
    {
        report(stack);
    }
    // SAFETY: the previous action is restored as it was, or called as its flags say.
    unsafe {
        match previous.sa_sigaction {
            SIG_IGN if address.is_none() => {}
            SIG_DFL | SIG_IGN => {
                // A fault happens again on return. A signal that was sent must be sent again.
                libc::sigaction(signal, previous, null_mut());
                if address.is_none() {
                    libc::raise(signal);
                }
            }
            handler if previous.sa_flags & SA_SIGINFO != 0 => {
                transmute::<usize, Handler>(handler)(signal, info, context)
            }
            handler => transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// Neither allocates nor locks, since the overflow may have interrupted either.
fn report(stack: Bounds) -> ! {
    let mut line = io::Cursor::new([0; 160]);
    let _ = writeln!(
        line,
        "\ncoverb: a handler or hook has overflowed its stack of {} KiB; raise `stack_size`",
        (stack.top - stack.floor) >> 10
    );
    // SAFETY: that many bytes of the line are filled.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), line.position() as usize)
    };
    std::process::abort()
}

/// Where the signal handler runs. Rust gives its threads one only if `main` is Rust's and found no
/// handler for `SIGSEGV`.
struct SignalStack {
    _memory: DefaultStack,
}

impl SignalStack {
    fn unless_there_is_one() -> io::Result<Option<SignalStack>> {
        let mut current = libc::stack_t { ss_sp: null_mut(), ss_flags: 0, ss_size: 0 };
        // SAFETY: this only asks.
        unsafe { libc::sigaltstack(null(), &mut current) };
        if current.ss_flags & libc::SS_DISABLE == 0 {
            return Ok(None);
        }
        let memory = DefaultStack::new(SIGNAL_STACK_BYTES)?;
        let Bounds { floor, top } = Bounds::of(&memory);
        let own = libc::stack_t { ss_sp: floor as *mut c_void, ss_flags: 0, ss_size: top - floor };
        // SAFETY: the memory stays mapped until `drop` has withdrawn it.
        match unsafe { libc::sigaltstack(&own, null_mut()) } {
            0 => Ok(Some(SignalStack { _memory: memory })),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        let none = libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        // SAFETY: the thread is ending, and no signal handler is running on it.
        unsafe { libc::sigaltstack(&none, null_mut()) };
    }
}
