//! Other processes: this program again in a role, or an example.

use super::Net;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, ExitCode, Stdio};

const ROLE: &str = "COVERB_TEST_ROLE";

/// What a child does. It gets its transport and an argument, and talks by printing lines.
pub type Role = fn(Net, &str);

pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// A role is known to the child by its distance from this function, which is the same in every
/// run of one executable.
fn origin() -> usize {
    (play_role as fn() -> Option<ExitCode>) as usize
}

#[allow(unsafe_code)]
pub fn play_role() -> Option<ExitCode> {
    let order = std::env::var(ROLE).ok()?;
    let mut words = order.splitn(3, ' ');
    let distance: usize = words.next()?.parse().ok()?;
    let transport = words.next()?;
    let net = Net::ALL.into_iter().find(|net| net.0.to_string() == transport)?;
    // SAFETY: `Process::command` took the distance from a `Role` in this same executable.
    let role: Role = unsafe { std::mem::transmute(origin().wrapping_add(distance)) };
    // The parent holds our standard input, so we end with it however it ends.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(1);
    });
    role(net, words.next()?);
    Some(ExitCode::SUCCESS)
}

/// A child in a role. Dropping it kills it.
pub struct Process {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub fn command(net: Net, role: Role, argument: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env(ROLE, format!("{} {} {argument}", (role as usize).wrapping_sub(origin()), net.0));
        command
    }

    /// Makes `wrapper`, a program that runs its last argument, start the role.
    pub fn under<'a>(
        wrapper: &'a mut Command,
        net: Net,
        role: Role,
        argument: &str,
    ) -> &'a mut Command {
        let command = Process::command(net, role, argument);
        let variables = command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        wrapper.arg(std::env::current_exe().unwrap()).envs(variables)
    }

    pub fn spawn(command: &mut Command) -> Process {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Process { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn start(net: Net, role: Role, argument: &str) -> Process {
        Process::spawn(&mut Process::command(net, role, argument))
    }

    /// The next line that the child prints.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(
            self.output.read_line(&mut line).unwrap() > 0,
            "the child ended: {:?}",
            self.child.wait()
        );
        line.trim_end().to_owned()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Stops the child, and waits until it has stopped.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        let threads = format!("/proc/{}/task", self.id());
        let is_stopped = |it: std::io::Result<std::fs::DirEntry>| {
            std::fs::read_to_string(it.unwrap().path().join("status"))
                .map_or(true, |it| it.contains("(stopped)"))
        };
        super::eventually("the child stops", || {
            std::fs::read_dir(&threads).unwrap().all(is_stopped)
        });
    }

    /// Waits for the child to finish its role, whose assertions must hold.
    #[track_caller]
    pub fn succeeds(mut self) {
        let _input = self.child.stdin.take();
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs an example, which `cargo test` has built, and returns what it prints. It must succeed.
#[track_caller]
pub fn example(name: &str, arguments: &[&str]) -> String {
    let output =
        example_command(name).args(arguments).output().expect("`cargo build --examples` has run");
    assert!(output.status.success(), "{name} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn example_command(name: &str) -> Command {
    Command::new(
        std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name),
    )
}

#[track_caller]
pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}
