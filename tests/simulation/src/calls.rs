//! The functions of the C library by which a thread waits, wakes another, or learns the time.
//!
//! This program defines them itself, so every crate and library in it calls these. For a thread that
//! is not simulated, each passes the call on to the C library.

use crate::scheduler::{self, Gate, NEVER, Time, Timer, Turn, Wait};
use libc::{
    c_int, c_long, c_uint, c_void, clockid_t, cpu_set_t, epoll_event, itimerspec, nfds_t, pid_t,
    pollfd, pthread_attr_t, pthread_key_t, pthread_t, sigset_t, timespec,
};
use std::slice;
use std::time::Duration;

/// The step of the coarse clock.
const TICK: Time = 4_000_000;
/// The time of day when the virtual clock reads zero.
const EPOCH: Time = 1_800_000_000_000_000_000;
/// How often the C library runs the destructor of a key that is set again each time.
const DESTRUCTOR_ROUNDS: usize = 4;

/// Defines functions of the C library. Each body gets the [`Turn`], and runs with the promises that the
/// function's caller makes. Calling the function again from there reaches the C library.
macro_rules! replace {
    ($(fn $name:ident($turn:pat_param, $($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unsafe_op_in_unsafe_fn)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $output {
            use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
            static NEXT: AtomicPtr<libc::c_void> = AtomicPtr::new(std::ptr::null_mut());
            if let Some(output) = $crate::scheduler::with(|$turn| $body) {
                return output;
            }
            if NEXT.load(Relaxed).is_null() {
                let name = concat!(stringify!($name), "\0");
                NEXT.store(libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()), Relaxed);
            }
            type Function = unsafe extern "C" fn($($type),*) -> $output;
            std::mem::transmute::<*mut libc::c_void, Function>(NEXT.load(Relaxed))($($argument),*)
        }
    )*};
}

pub(crate) use replace;

fn failure(code: c_int) -> c_long {
    // SAFETY: the address is that of this thread's own variable.
    unsafe { *libc::__errno_location() = code };
    -1
}

fn nanos(time: &timespec) -> Time {
    (time.tv_sec as Time).saturating_mul(1_000_000_000).saturating_add(time.tv_nsec as Time)
}

fn end_of(turn: &Turn, time: Option<&timespec>, is_absolute: bool) -> Time {
    time.map_or(NEVER, |it| nanos(it).saturating_add(if is_absolute { 0 } else { turn.now() }))
}

fn end_of_millis(turn: &Turn, millis: c_int) -> Time {
    Time::try_from(millis).map_or(NEVER, |millis| turn.now() + millis * 1_000_000)
}

/// Repeats `look`, which does not block, until it finds something or `until` has come.
pub fn look_until(
    turn: &mut Turn,
    watched: &[(c_int, i16)],
    until: Time,
    mut look: impl FnMut() -> c_int,
) -> c_int {
    loop {
        let found = look();
        if found != 0 || turn.now() >= until {
            return found;
        }
        turn.wait(Wait::Descriptors(watched.to_vec()), until);
    }
}

pub fn poll_until(turn: &mut Turn, all: &mut [pollfd], until: Time) -> c_int {
    turn.step();
    let watched = Vec::from_iter(all.iter().map(|it| (it.fd, it.events)));
    // SAFETY: the pointer and the length describe `all`.
    look_until(turn, &watched, until, || unsafe { poll(all.as_mut_ptr(), all.len() as _, 0) })
}

/// # Safety
/// The arguments are those of the system call.
unsafe fn futex(turn: &mut Turn, [word, operation, value, timeout]: [usize; 4]) -> c_long {
    turn.step();
    match operation as c_int & !libc::FUTEX_PRIVATE_FLAG {
        operation @ (libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET) => {
            // SAFETY: the caller vouches for both.
            let (found, timeout) =
                unsafe { (*(word as *const u32), (timeout as *const timespec).as_ref()) };
            let until = end_of(turn, timeout, operation == libc::FUTEX_WAIT_BITSET);
            match found == value as u32 {
                false => failure(libc::EAGAIN),
                true if turn.wait(Wait::Futex(word), until) => 0,
                true => failure(libc::ETIMEDOUT),
            }
        }
        libc::FUTEX_WAKE => {
            let woken = turn.wake(&Wait::Futex(word), value as u32 as usize);
            turn.step();
            woken as c_long
        }
        operation => panic!("the simulation lacks the futex operation {operation}"),
    }
}

type Routine = extern "C" fn(*mut c_void) -> *mut c_void;

struct NewThread {
    turn: Turn,
    gate: &'static Gate,
    routine: Routine,
    argument: *mut c_void,
}

extern "C" fn run_thread(new: *mut c_void) -> *mut c_void {
    // SAFETY: `pthread_create` has leaked this box for this thread.
    let NewThread { turn, gate, routine, argument } = unsafe { new.cast::<NewThread>().read() };
    turn.take(gate);
    let mut key = 0;
    // SAFETY: the key is writable, and its value is the box that the destructor expects.
    unsafe {
        assert_eq!(libc::pthread_key_create(&mut key, Some(end_thread)), 0, "too many threads");
        libc::pthread_setspecific(key, Box::into_raw(Box::new((key, 0usize))).cast());
    }
    routine(argument)
}

/// Ends the thread in the last round of destructors, so that those of its thread-locals are simulated.
unsafe extern "C" fn end_thread(value: *mut c_void) {
    // SAFETY: `run_thread` has leaked this box.
    let (key, rounds) = unsafe { &mut *value.cast::<(pthread_key_t, usize)>() };
    *rounds += 1;
    if *rounds == DESTRUCTOR_ROUNDS {
        scheduler::with(Turn::end_thread);
    }
    // SAFETY: the value stays what the destructor expects.
    unsafe { libc::pthread_setspecific(*key, value) };
}

replace! {
    fn pthread_create(
        turn,
        id: *mut pthread_t,
        attributes: *const pthread_attr_t,
        routine: Routine,
        argument: *mut c_void
    ) -> c_int {
        let gate = &*Box::leak(Box::default());
        let new = Box::new(NewThread { turn: turn.for_new_thread(), gate, routine, argument });
        let status = pthread_create(id, attributes, run_thread, Box::into_raw(new).cast());
        assert_eq!(status, 0, "cannot start a thread");
        turn.add_thread(*id, gate);
        turn.step();
        0
    }

    fn pthread_join(turn, id: pthread_t, output: *mut *mut c_void) -> c_int {
        assert!(output.is_null(), "the simulation keeps no thread's output");
        if turn.is_running(id) {
            turn.wait(Wait::Exit(id), NEVER);
        }
        0
    }

    fn sched_yield(turn,) -> c_int {
        turn.wait(Wait::Nothing, NEVER);
        0
    }

    // All threads stay on one core, where a change of turn is cheapest.
    fn sched_setaffinity(_, thread: pid_t, bytes: usize, cores: *const cpu_set_t) -> c_int {
        0
    }

    // Linux passes the integers of a variadic call like those of any other.
    fn syscall(
        turn, number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize
    ) -> c_long {
        match number {
            libc::SYS_futex => futex(turn, [a, b, c, d]),
            libc::SYS_getrandom => {
                turn.random.fill(slice::from_raw_parts_mut(a as *mut u8, b));
                b as c_long
            }
            _ => syscall(number, a, b, c, d, e, f),
        }
    }

    fn getrandom(turn, bytes: *mut u8, len: usize, flags: c_uint) -> isize {
        if len > 0 {
            turn.random.fill(slice::from_raw_parts_mut(bytes, len));
        }
        len as isize
    }

    fn clock_gettime(turn, clock: clockid_t, time: *mut timespec) -> c_int {
        // A thread can lose its turn between reading the clock and using what it has read.
        let now = turn.now();
        turn.step();
        let now = Duration::from_nanos(match clock {
            libc::CLOCK_MONOTONIC_COARSE => now - now % TICK,
            libc::CLOCK_REALTIME => EPOCH + now,
            _ => now,
        });
        *time = timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() };
        0
    }

    fn nanosleep(turn, time: *const timespec, left: *mut timespec) -> c_int {
        turn.wait(Wait::Time, end_of(turn, time.as_ref(), false));
        0
    }

    fn clock_nanosleep(
        turn, clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec
    ) -> c_int {
        turn.wait(Wait::Time, end_of(turn, time.as_ref(), flags & libc::TIMER_ABSTIME != 0));
        0
    }

    fn timerfd_create(_, clock: clockid_t, flags: c_int) -> c_int {
        libc::eventfd(0, flags | libc::EFD_NONBLOCK)
    }

    fn timerfd_settime(
        turn, fd: c_int, flags: c_int, new: *const itimerspec, old: *mut itimerspec
    ) -> c_int {
        let itimerspec { it_value, it_interval } = &*new;
        let first = Some(it_value).filter(|it| nanos(it) > 0);
        let at = end_of(turn, first, flags & libc::TFD_TIMER_ABSTIME != 0);
        libc::eventfd_read(fd, &mut 0);
        turn.timers.insert(fd, Timer { at, period: nanos(it_interval) });
        // Nobody looks at the earlier setting.
        old.as_mut().into_iter().for_each(|old| *old = std::mem::zeroed());
        0
    }

    fn close(turn, fd: c_int) -> c_int {
        turn.timers.remove(&fd);
        close(fd)
    }

    fn poll(turn, all: *mut pollfd, count: nfds_t, millis: c_int) -> c_int {
        poll_until(turn, slice::from_raw_parts_mut(all, count as _), end_of_millis(turn, millis))
    }

    fn ppoll(
        turn, all: *mut pollfd, count: nfds_t, time: *const timespec, mask: *const sigset_t
    ) -> c_int {
        let until = end_of(turn, time.as_ref(), false);
        poll_until(turn, slice::from_raw_parts_mut(all, count as _), until)
    }

    fn epoll_wait(turn, fd: c_int, events: *mut epoll_event, most: c_int, millis: c_int) -> c_int {
        let until = end_of_millis(turn, millis);
        turn.step();
        look_until(turn, &[(fd, libc::POLLIN)], until, || epoll_wait(fd, events, most, 0))
    }

    // It rings the doorbell of a thread that sleeps on descriptors. A line of the log takes no step.
    fn write(turn, fd: c_int, bytes: *const c_void, len: usize) -> isize {
        if fd > libc::STDERR_FILENO {
            turn.step();
        }
        write(fd, bytes, len)
    }
}
