//! Child processes that cannot outlive their test or make it wait for ever.

use coverb::ServerBuilder;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

/// Enough for an emulated CPU on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const COVERB: &str = env!("CARGO_BIN_EXE_coverb");
pub const TCP: &str = "tcp://127.0.0.1:0";

/// An shm address that nothing else uses.
pub fn shm() -> String {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    format!("shm://command-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// Somewhere to listen on each transport that needs no device.
pub fn places() -> [String; 2] {
    [shm(), TCP.into()]
}

/// The command with `line`, split at spaces, as its arguments.
pub fn command(line: &str) -> Command {
    let mut command = Command::new(COVERB);
    command.args(line.split_whitespace());
    command
}

/// Runs a shell line in which `$COVERB` is the command.
pub fn shell(line: &str) -> Process {
    Process::spawn(Command::new("sh").args(["-c", line]).env("COVERB", COVERB))
}

pub fn start(line: &str) -> Process {
    Process::spawn(&mut command(line))
}

pub fn run(line: &str) -> Ended {
    start(line).end()
}

/// Starts `coverb serve`, and gives the first address that it listens on.
pub fn serve(line: &str) -> (Process, String) {
    let mut server = start(&format!("serve {line}"));
    let address = server.address();
    (server, address)
}

/// A server in this process, for answers that the standard service never gives.
pub fn mock(builder: ServerBuilder) -> (coverb::Server, String) {
    let address = shm();
    (builder.listen(&address).unwrap(), address)
}

/// One output of a process, read as it comes.
pub struct Stream {
    lines: Receiver<Vec<u8>>,
    seen: Vec<u8>,
}

impl Stream {
    pub fn new(from: Option<impl Read + Send + 'static>) -> Stream {
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            let (mut from, mut line) = (BufReader::new(from?), Vec::new());
            while from.read_until(b'\n', &mut line).ok()? > 0 {
                sender.send(std::mem::take(&mut line)).ok()?;
            }
            Some(())
        });
        Stream { lines, seen: Vec::new() }
    }

    fn next(&mut self, deadline: Instant) -> Option<String> {
        match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) if Instant::now() < deadline => {
                self.seen.extend(&line);
                Some(String::from_utf8_lossy(&line).trim_end().to_owned())
            }
            Err(RecvTimeoutError::Disconnected) => None,
            _ => panic!("still waiting, after: {}", String::from_utf8_lossy(&self.seen)),
        }
    }

    /// Waits for the next line that holds `text`.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        let line = std::iter::from_fn(|| self.next(deadline)).find(|line| line.contains(text));
        line.unwrap_or_else(|| panic!("no {text:?} in: {}", String::from_utf8_lossy(&self.seen)))
    }

    pub fn all(&mut self) -> Vec<u8> {
        let deadline = Instant::now() + PATIENCE;
        while self.next(deadline).is_some() {}
        std::mem::take(&mut self.seen)
    }
}

/// Dropping it kills the process, and shows its log if the test has failed.
pub struct Process {
    child: Child,
    pub stdout: Stream,
    pub stderr: Stream,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Process {
        Process::writing_to(command, Stdio::piped())
    }

    pub fn writing_to(command: &mut Command, stdout: impl Into<Stdio>) -> Process {
        let mut child =
            command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped()).spawn().unwrap();
        let (stdout, stderr) = (Stream::new(child.stdout.take()), Stream::new(child.stderr.take()));
        Process { child, stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn address(&mut self) -> String {
        self.stdout.until("listening on ").strip_prefix("listening on ").unwrap().to_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(self, signal: Signal) -> Ended {
        self.signal(signal);
        self.end()
    }

    pub fn end(mut self) -> Ended {
        let (stdout, stderr) = (self.stdout.all(), self.stderr.all());
        let stderr = String::from_utf8(stderr).unwrap();
        assert!(!stderr.contains("panicked"), "{stderr}");
        Ended { status: self.child.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let status = self.child.wait();
        if std::thread::panicking() {
            let lines = std::iter::from_fn(|| self.stderr.lines.recv_timeout(PATIENCE).ok());
            let log = String::from_utf8_lossy(&lines.flatten().collect::<Vec<_>>()).into_owned();
            eprintln!("process {} ended with {status:?}, and had logged:\n{log}", self.id());
        }
    }
}

pub struct Ended {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into_owned()
    }

    /// Expects success, and gives standard output.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert!(self.status.success(), "{}: {}{}", self.status, self.text(), self.stderr);
        self.text()
    }

    /// Expects this exit code, and `cause` on standard error.
    #[track_caller]
    pub fn fails(&self, code: i32, cause: &str) -> &Ended {
        assert_eq!(self.status.code(), Some(code), "{}{}", self.text(), self.stderr);
        holds(&self.stderr, cause);
        self
    }

    /// The JSON object on each line of standard output.
    pub fn json(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[track_caller]
pub fn holds(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
}
