//! The machine that the figures come from, and the two cores to use on it.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use crate::options::Options;
use crate::runner::Runner;

#[derive(Serialize, Deserialize)]
pub struct Machine {
    pub cpu: String,
    pub kernel: String,
    pub cores: Cores,
    pub ucx: Option<String>,
    pub verbs: String,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cores {
    pub server: usize,
    pub client: usize,
}

impl Machine {
    pub fn describe(runner: &Runner) -> Self {
        let cpus = read("/proc/cpuinfo");
        let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let verbs = match (runner.options.rdma, &runner.options.server_via) {
            (None, _) => {
                "Soft-RoCE in an emulated guest, whose times say nothing about a NIC".to_owned()
            }
            (Some(_), None) => format!("both sides on this host ({})", rdma_devices()),
            (Some(_), Some(_)) => format!("from this host ({}) to another", rdma_devices()),
        };
        Self {
            cpu: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            kernel: read("/proc/sys/kernel/osrelease"),
            cores: runner.cores,
            ucx: runner.programs.ucx_version(),
            verbs,
        }
    }
}

impl Cores {
    pub fn choose(options: &Options) -> Result<Self> {
        let set = sched_getaffinity(None)?;
        let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect();
        let server = options
            .server_core
            .or_else(|| allowed.iter().copied().find(|&core| Some(core) != options.client_core));
        let server = server.context("the comparison needs two cores")?;
        // Two threads of one core share their caches, which would flatter every shared-memory figure.
        let siblings = |core| {
            read(&format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"))
        };
        let others = || allowed.iter().copied().filter(|&core| core != server);
        let client = options
            .client_core
            .or_else(|| others().min_by_key(|&core| siblings(core) == siblings(server)));
        let client = client.context("the comparison needs two cores")?;
        ensure!(server != client, "the server and the client need different cores");
        ensure!(
            allowed.contains(&server) && allowed.contains(&client),
            "the cores allowed here are {allowed:?}"
        );
        Ok(Self { server, client })
    }
}

fn rdma_devices() -> String {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let names: Vec<_> =
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    format!("devices: {}", if names.is_empty() { "none".to_owned() } else { names.join(", ") })
}

/// Empty where the kernel does not offer the file.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}
