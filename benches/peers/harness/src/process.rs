//! Child processes. None outlives its `Process` or the harness.
//!
//! The harness shares the cores that are being measured, so it sleeps while a child runs, and children
//! write to files, which need no draining.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{ChildStdin, Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{
    Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal,
};

/// The longest that a child may take to get ready, or to end by itself.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long a child has between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);

/// A command line, kept as words so that it can also be handed to a shell on another host.
#[derive(Clone)]
pub struct Invocation {
    name: String,
    words: Vec<String>,
}

impl Invocation {
    pub fn new(program: &Path) -> Self {
        let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { name, words: vec![program.to_string_lossy().into_owned()] }
    }

    pub fn arg(mut self, word: impl ToString) -> Self {
        self.words.push(word.to_string());
        self
    }

    pub fn flag(self, name: &str, value: impl ToString) -> Self {
        self.arg(name).arg(value)
    }

    pub fn flag_if(self, name: &str, value: Option<impl ToString>) -> Self {
        value.into_iter().fold(self, |invocation, value| invocation.flag(name, value))
    }

    pub fn arg_if(self, word: &str, is_wanted: bool) -> Self {
        if is_wanted { self.arg(word) } else { self }
    }

    /// Keeps every thread of the program on `core`.
    pub fn on_core(self, core: usize) -> Self {
        self.under(["taskset", "-c", &core.to_string()])
    }

    /// Runs it through another command, such as `env` or `taskset`.
    pub fn under(mut self, prefix: impl IntoIterator<Item = impl ToString>) -> Self {
        self.words.splice(..0, prefix.into_iter().map(|word| word.to_string()));
        self
    }

    pub fn for_shell(&self) -> Result<String> {
        Ok(shlex::try_join(self.words.iter().map(String::as_str))?)
    }
}

pub struct Process {
    name: String,
    pid: Pid,
    pidfd: OwnedFd,
    stdout: File,
    stderr: File,
    /// Closing this ends a child on another host.
    lifeline: Option<ChildStdin>,
    reaped: bool,
}

pub struct Ended {
    name: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
    pub peak_bytes: u64,
}

impl Ended {
    /// An error that says how it ended, with its last words.
    pub fn error(&self) -> anyhow::Error {
        let output = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        let lines: Vec<_> = output.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        anyhow!(
            "{} ended with {}: {}",
            self.name,
            self.status,
            lines[lines.len().saturating_sub(4)..].join("; ")
        )
    }

    pub fn success(self) -> Result<Self> {
        if self.status.success() { Ok(self) } else { Err(self.error()) }
    }
}

impl Process {
    /// Runs it to a successful end.
    pub fn run(invocation: &Invocation) -> Result<Ended> {
        Self::start(invocation)?.finish()?.success()
    }

    pub fn start(invocation: &Invocation) -> Result<Self> {
        Self::spawn(&invocation.name, &invocation.words, Stdio::null())
    }

    /// Starts it through a prefix such as `ssh host`, which need not pass on signals or keep words apart.
    /// So the prefix runs a shell that reads the command from its input, and ends it when that input closes.
    pub fn start_via(prefix: &str, invocation: &Invocation) -> Result<Self> {
        let mut words = shlex::split(prefix).context("--server-via has an unclosed quote")?;
        words.push("sh".to_owned());
        let mut process = Self::spawn(&invocation.name, &words, Stdio::piped())?;
        let script = format!(
            "exec 3<&0; {} </dev/null & child=$!; {{ read _ <&3; kill $child; }} >/dev/null 2>&1 & watcher=$!; \
             wait $child; status=$?; kill $watcher 2>/dev/null; exit $status\n",
            invocation.for_shell()?
        );
        process.lifeline.as_mut().expect("the input is a pipe").write_all(script.as_bytes())?;
        Ok(process)
    }

    #[allow(unsafe_code)]
    fn spawn(name: &str, words: &[String], stdin: Stdio) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .stdin(stdin)
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?);
        // An error's last lines should be its message, not a stack trace.
        command.env("RUST_BACKTRACE", "0");
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
        let mut child = command.spawn().with_context(|| format!("cannot start {}", words[0]))?;
        let pid = Pid::from_child(&child);
        let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self {
            name: name.to_owned(),
            pid,
            pidfd,
            stdout,
            stderr,
            lifeline: child.stdin.take(),
            reaped: false,
        })
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> Result<String> {
        contents(&self.stdout)
    }

    /// Sleeps until it has ended or the time is up, and says which.
    pub fn ends_within(&self, time: Duration) -> Result<bool> {
        let mut files = [PollFd::new(&self.pidfd, PollFlags::IN)];
        let time = time.try_into()?;
        Ok(rustix::io::retry_on_intr(|| poll(&mut files, Some(&time)))? > 0)
    }

    /// Waits for it to end by itself.
    pub fn finish(mut self) -> Result<Ended> {
        ensure!(self.ends_within(PATIENCE)?, "{} did not end within {PATIENCE:?}", self.name);
        self.reap()
    }

    /// Ends it, unless it has ended already.
    pub fn stop(&mut self) -> Result<Ended> {
        if self.lifeline.take().is_none() {
            pidfd_send_signal(&self.pidfd, Signal::TERM)?;
        }
        if !self.ends_within(GRACE)? {
            pidfd_send_signal(&self.pidfd, Signal::KILL)?;
        }
        self.reap()
    }

    /// The CPU time of all its threads so far, to the nanosecond.
    #[allow(unsafe_code)]
    pub fn cpu_time(&self) -> Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only through the one pointer it is given, which is valid.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.pid.as_raw_pid(), &mut clock) != 0
                || libc::clock_gettime(clock, &mut time) != 0
        };
        ensure!(!failed, "cannot read the CPU time of {}", self.name);
        Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    /// Its peak resident memory so far, if it still runs, and on this host.
    pub fn peak_bytes(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_pid())).ok()?;
        crate::parse::peak_resident_bytes(&status).filter(|_| self.lifeline.is_none())
    }

    /// Uses `wait4`, because the standard library does not give a child's peak memory.
    #[allow(unsafe_code)]
    fn reap(&mut self) -> Result<Ended> {
        self.reaped = true;
        // SAFETY: the struct holds only integers, for which zero is valid.
        let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
        // SAFETY: both pointers are valid for writes.
        if unsafe { libc::wait4(self.pid.as_raw_pid(), &mut status, 0, &mut usage) } < 0 {
            return Err(io::Error::last_os_error()).context("wait4");
        }
        Ok(Ended {
            name: self.name.clone(),
            status: ExitStatus::from_raw(status),
            stdout: self.stdout()?,
            stderr: contents(&self.stderr)?,
            peak_bytes: usage.ru_maxrss as u64 * 1024,
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.reaped {
            // The trial has its result or its error by now, and nothing more can be done about this child.
            let _ = self.stop();
        }
    }
}

/// Reads without moving the file's offset, which the child shares.
fn contents(file: &File) -> Result<String> {
    let mut bytes = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Invocation {
        Invocation::new(Path::new("sh")).flag("-c", script)
    }

    #[test]
    fn failure_carries_the_last_words() {
        let error = Process::run(&shell("echo 'no device' >&2; exit 3")).err().unwrap();
        assert_eq!(error.to_string(), "sh ended with exit status: 3: no device");
    }

    #[test]
    fn prefix_keeps_words_and_status() {
        let ended =
            Process::start_via("env", &shell("echo 'a  b'; exit 4")).unwrap().finish().unwrap();
        assert_eq!((ended.stdout.as_str(), ended.status.code()), ("a  b\n", Some(4)));
    }

    #[test]
    fn child_behind_a_prefix_ends_when_its_input_closes() {
        let mut process = Process::start_via("env", &shell("echo up; exec sleep 60")).unwrap();
        while process.stdout().unwrap().is_empty() {
            assert!(!process.ends_within(Duration::from_millis(5)).unwrap());
        }
        assert_eq!(process.stop().unwrap().status.code(), Some(128 + libc::SIGTERM));
    }
}
